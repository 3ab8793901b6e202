"""Random generators at another size, and on accelerators. The accelerators here are a mock of `torch.cuda`."""

import random

import numpy as np
import pytest
import torch
from harness.nodes import ranks  # noqa: F401

from slurmflash import Checkpointer
from slurmflash.ckpt.state import generators

# ruff: noqa: F811


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def draw():
    return random.random(), np.random.rand(), torch.rand(1).item()


def sharing(values):
    return [values.index(value) for value in values]


@pytest.mark.parametrize(
    ("old", "late", "new", "expected"),
    [
        ([0, 0, 1, 1], None, [0, 0, 1, 1, 2, 2], [0, 0, 2, 2, 4, 4]),
        ([0, 1, 2, 3], None, [0, 0], [0, 0]),
        ([0, 0], None, [0, 1, 2], [0, 1, 2]),
        ([0], None, [0, 0, 1, 1], [0, 0, 2, 2]),
        ([0, 0], [1, 2], [0, 0, 0], [0, 1, 2]),
        ([0, 0, 0, 0], [1, 1, 2, 2], [0] * 6, [0, 0, 2, 2, 4, 4]),
        ([0, 0, 0, 0], [1, 2, 1, 2], [0] * 6, [0, 1, 0, 1, 0, 1]),
        ([0, 1], [7, 7], [0, 1, 2], [0, 0, 0]),
    ],
    ids=["pairs", "to a pair", "from a pair", "from one", "late", "late pairs", "late strides", "late, alike"],
)
def test_at_a_new_size_the_same_ranks_share_a_stream(old, late, new, expected):
    """The lists have each rank's seed: before `load`, after it on the first start only, and before the next `load`."""
    savers, drawn = [], []
    for rank, number in enumerate(old):
        seed(number)
        seeding = generators.seeding()
        seed(late[rank] if late else number)
        drawn += draw()
        savers.append(generators.capture() | {"seeding": seeding})
    draws = []
    for rank, number in enumerate(new):
        seed(number)
        drawn += draw()
        seed(number)
        generators.reseed(savers, generators.seeding(), 5, rank)
        draws.append(draw())
    for values in zip(*draws, strict=True):
        assert sharing(values) == expected
        assert not set(values) & set(drawn), "no stream starts over"


def test_a_load_on_fewer_ranks_goes_on_with_the_streams_of_the_pairs(ranks, monkeypatch):
    ranks.open()
    expected = []
    for rank in range(4):
        seed(rank // 2)
        ranks[rank].load({})
        draw()
        ranks[rank].save(1, {})
        expected.append(draw())
    for rank in range(4):
        ranks[rank].close()
    generation = ranks.restart(((0, 1), (2,)))
    for rank in range(3):
        variables = {"RANK": rank, "WORLD_SIZE": 3, "SLURMFLASH_GENERATION": generation}
        for name, value in (variables | {"SLURMFLASH_SOCKET": ranks.nodes[rank // 2]._home.socket}).items():
            monkeypatch.setenv(name, str(value))
        ranks[rank]  # this rank's globals
        seed(rank // 2)
        with Checkpointer(ranks.folder) as ckpt:
            assert ckpt.load({}) == 1 and draw() == expected[rank]


class Cuda:
    """Four devices. Reading the generator of one creates a context there."""

    def __init__(self, monkeypatch, current, used):
        self.contexts = set(used)
        self.generators = [torch.Generator().manual_seed(index) for index in range(4)]
        monkeypatch.setattr(torch, "get_device_module", lambda: torch.cuda)
        monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", self.contexts.__contains__, raising=False)

        def current_device():
            assert used, "this initialises CUDA"
            return current

        def get_rng_state(index=current):
            self.contexts.add(index)
            return self.generators[index].get_state()

        for name, stand_in in {
            "is_initialized": lambda: bool(used),
            "device_count": lambda: 4,
            "current_device": current_device,
            "get_rng_state": get_rng_state,
            "set_rng_state": lambda state, index=current: self.generators[index].set_state(state),
            "manual_seed_all": lambda number: [generator.manual_seed(number) for generator in self.generators],
        }.items():
            monkeypatch.setattr(torch.cuda, name, stand_in)

    def draw(self, index):
        return torch.rand(1, generator=self.generators[index]).item()


@pytest.mark.parametrize(
    ("saved_on", "loaded_on", "moves"),
    [
        ((0, []), (0, []), {}),
        ((0, [2]), (0, [2]), {2: 2}),
        ((0, [2]), (0, [1]), {2: 1}),
        ((3, [0, 3]), (0, [0]), {3: 0}),
        ((0, [0, 3]), (0, [3]), {3: 3}),
        ((0, [0, 1]), (0, [0, 1]), {0: 0, 1: 1}),
        ((2, [2]), (0, []), {2: 2}),
    ],
    ids=["unused", "no set_device", "moved", "moved, stray context", "stray context", "two", "used after load"],
)
def test_only_the_devices_in_use_are_touched(monkeypatch, saved_on, loaded_on, moves):
    """Each pair is the current device, and those that have a context."""
    before = Cuda(monkeypatch, *saved_on)
    for index in moves:
        before.draw(index)
    seeding, saved = generators.seeding(), generators.capture()
    assert before.contexts == set(saved_on[1])
    after = Cuda(monkeypatch, *loaded_on)
    generators.restore(saved)
    assert [after.draw(index) for index in moves.values()] == [before.draw(index) for index in moves]
    generators.reseed([saved | {"seeding": seeding}], generators.seeding(), 1, 1)
    assert after.contexts == set(loaded_on[1])
