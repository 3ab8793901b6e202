from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slurmflash import ElasticSampler, StateError, accumulate


def steps_at(sizes, samples, batch, **options):
    """The global batch of each step, with new samplers at a new world size for every step."""
    state, steps = None, []
    for size in sizes:
        samplers = [ElasticSampler(samples, batch, rank=rank, world_size=size, **options) for rank in range(size)]
        for sampler in samplers if state else ():
            sampler.load_state_dict(state)
        steps.append((samplers[0].epoch, [index for sampler in samplers for index in next(iter(sampler))]))
        samplers[0].advance()
        state = samplers[0].state_dict()
    return steps


@given(st.integers(9, 40), st.integers(5, 9), st.booleans(), st.lists(st.integers(1, 5), min_size=25, max_size=25))
def test_every_step_has_the_same_samples_at_any_size_and_every_epoch_has_all(samples, batch, drop_last, sizes):
    steps = steps_at(sizes, samples, batch, drop_last=drop_last)
    assert steps == steps_at([1] * len(sizes), samples, batch, drop_last=drop_last)
    padding = ElasticSampler(samples, batch, drop_last=drop_last).padding
    assert steps[-1][0] >= 2
    for epoch in range(steps[-1][0]):
        seen = Counter(index for at, indexes in steps if at == epoch for index in indexes)
        assert len(seen) == samples - (samples % batch if drop_last else 0)
        assert seen.total() - len(seen) == padding
    assert steps[0][1] != next(indexes for epoch, indexes in steps if epoch == 1)


def test_a_loader_that_reads_ahead_does_not_move_the_position():
    sampler = ElasticSampler(10, 2, shuffle=False)
    assert list(sampler) == [[0, 1], [2, 3], [4, 5], [6, 7], [8, 9]]
    sampler.advance()
    assert (len(sampler), next(iter(sampler))) == (4, [2, 3])
    with pytest.raises(StateError, match="saved for 10 samples, but the data now has 11"):
        ElasticSampler(11, 2).load_state_dict(sampler.state_dict())


@given(st.integers(1, 5), st.integers(5, 17), st.integers(1, 6))
def test_accumulated_gradients_are_those_of_the_global_batch(size, batch, micro_batch):
    data, weight = (
        torch.arange(batch, dtype=torch.float64) ** 2,
        torch.ones((), dtype=torch.float64, requires_grad=True),
    )
    passes = Counter()
    for rank in range(size):
        sampler = ElasticSampler(batch, batch, rank=rank, world_size=size)
        for piece, share in accumulate(None, {"x": data[next(iter(sampler))]}, sampler, micro_batch):
            assert 0 < len(piece["x"]) <= micro_batch
            ((piece["x"] * weight).mean() * share / size).backward()  # DDP divides by the size
            passes[rank] += 1
    assert len(set(passes.values())) == 1, "FSDP has collectives in every pass"
    torch.testing.assert_close(weight.grad, data.mean())
