"""`ckpt.overlap`. The background copy is held back until the script waits for it, which is the worst case."""

import copy
import threading
from concurrent import futures

import pytest
import torch
from harness.nodes import node  # noqa: F401
from torch import nn

from slurmflash import StateError
from slurmflash.ckpt import memory
from slurmflash.ckpt.save import writer
from slurmflash.errors import PeerError

# ruff: noqa: F811


@pytest.fixture
def held(monkeypatch):
    """The bytes of each copy that was held back."""
    sizes, asked = [], threading.Semaphore(0)
    copy_on, wait = memory.copy_on, futures.wait

    def late(streams, targets, sources):
        if threading.current_thread() is not threading.main_thread():
            assert asked.acquire(timeout=30), "nothing waited for the copy"
            sizes.append(sum(source.nbytes for source in sources))
        copy_on(streams, targets, sources)

    monkeypatch.setattr(memory, "copy_on", late)
    monkeypatch.setattr(futures, "wait", lambda *arguments: (asked.release(), wait(*arguments))[1])
    return sizes


def fresh():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(8, 4, max_norm=0.5), nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    return {"model": model, "optim": torch.optim.AdamW(model.parameters(), lr=0.1), "seen": torch.zeros(1), "log": []}


def passes(state):
    state["model"][1].bias.data.mul_(0.9)  # weight decay as old scripts do it, which no version counter shows
    state["model"](torch.randint(8, (6,))).sub(1).square().sum().backward()
    state["seen"] += 6
    state["log"].append(len(state["log"]))


def train(state):
    passes(state)
    state["optim"].step()
    state["optim"].zero_grad()


def plain(state):
    optim = state["optim"].state_dict()["state"]
    return copy.deepcopy([state["model"].state_dict(), optim, state["seen"], state["log"], torch.get_rng_state()])


def test_no_snapshot_is_torn(node, held):
    state, expected = fresh(), {}
    with node.open(overlap=True, keep=9) as ckpt:
        for step in range(1, 6):
            train(state)
            expected[step] = plain(state)
            ckpt.save(step, state, persist=True)
    model, optim = expected[5][:2]
    moments = sum(tensor.nbytes for entry in optim.values() for tensor in entry.values())
    untouched = sum(model[key].nbytes for key in ("1.weight", "2.weight", "2.bias"))
    assert held == [moments + untouched] * 4
    for step in expected:
        state = fresh()
        with node.reboot().open() as ckpt:
            assert ckpt.load(state, step=step) == step
        torch.testing.assert_close(plain(state), expected[step], rtol=0, atol=0)


def test_a_change_during_the_copy_is_named_and_the_step_before_stays(node, held):
    state = fresh()
    named = pytest.raises(StateError, match=r"model.1.weight was changed while step 3 .* ckpt.wait_for_copy")
    with named, node.open(overlap=True) as ckpt:
        for step in (1, 2, 3):
            train(state)
            ckpt.save(step, state)
            if step == 2:
                ckpt.wait_for_copy()
            if step >= 2:
                nn.init.constant_(state["model"][1].weight, step)
        train(state)
    with node.open() as ckpt:
        assert ckpt.load(state) == 2
    assert len(state["model"][1].weight.unique()) == 16


def test_a_save_blocks_where_no_optimizer_step_was_seen(node, held):
    state = fresh()
    with node.open(overlap=True) as ckpt:
        for step in (1, 2):
            train(state)
            ckpt.save(step, state)
        for step in (3, 4):
            ckpt.save(step, state)
    assert len(held) == 1


def test_a_worker_that_is_to_park_takes_no_further_step(node, held, monkeypatch):
    monkeypatch.setattr(writer, "_PARK_S", 0)
    state = fresh()
    with node.open(overlap=True) as ckpt:
        train(state)
        ckpt.save(1, state)
        train(state)
        node.server.parking = True
        ckpt.save(2, state)
        with pytest.raises(PeerError, match="parked at step 2"):
            train(state)
    assert {int(entry["step"]) for entry in state["optim"].state.values()} == {2}
