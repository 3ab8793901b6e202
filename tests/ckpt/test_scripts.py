"""What ordinary scripts do with a Checkpointer, beyond the plain loop."""

import collections

import pytest
import torch
from harness.nodes import node, numbered  # noqa: F401
from torch import nn
from torch.ao.quantization import PerChannelMinMaxObserver

from slurmflash import Checkpointer, CheckpointError, StateError
from slurmflash.net import wire

# ruff: noqa: F811


def round_trip(node, saved, state):
    with node.open() as ckpt:
        ckpt.save(1, saved)
        ckpt.load(state)
    return state


def test_best_weights_that_begin_as_the_models_own_do_not_overwrite_it(node):
    trained, best, model = (nn.Linear(2, 2) for _ in range(3))
    state = round_trip(
        node, {"model": trained, "best": best.state_dict()}, {"model": model, "best": model.state_dict()}
    )
    assert torch.equal(model.weight, trained.weight) and torch.equal(state["best"]["weight"], best.weight)


class Replay:
    def __init__(self, rows):
        self.seen, self.counts = torch.rand(rows), collections.defaultdict(list)

    def state_dict(self):
        return vars(self).copy()

    def load_state_dict(self, state):
        vars(self).update(state)


class Average(Replay):
    def load_state_dict(self, state):
        self.seen.copy_(state["seen"])


def test_state_that_has_grown_comes_back(node):
    def made(rows):
        return {"replay": Replay(rows), "observer": PerChannelMinMaxObserver(), "lazy": nn.LazyLinear(2)}

    saved, losses, shared = made(5), [], []
    saved["observer"](torch.rand(3, 4)), saved["lazy"](torch.rand(3))
    saved["replay"].counts["a"].append(1)
    log = {"loss": [0.5], "a": [1], "b": [2]}
    state = round_trip(node, saved | {"log": log}, made(2) | {"log": {"loss": losses, "a": shared, "b": shared}})
    assert torch.equal(state["replay"].seen, saved["replay"].seen)
    assert (state["replay"].counts["a"], state["replay"].counts["new"]) == ([1], [])
    assert torch.equal(state["observer"].min_val, saved["observer"].min_val)
    assert torch.equal(state["lazy"].weight, saved["lazy"].weight)
    assert (state["log"], losses) == (log, [0.5])


def test_an_object_that_refuses_another_shape_does_so_before_the_rest_is_overwritten(node):
    state = {"x": torch.zeros(1), "ema": Average(2)}
    with pytest.raises(StateError, match=r"ema\.seen has shape \[5\] in the checkpoint, but \[2\]"):
        round_trip(node, {"x": torch.ones(1), "ema": Average(5)}, state)
    assert not state["x"].any()


@pytest.mark.parametrize("call", ["LeaseSlot", "SealSlot"])
def test_an_emergency_save_after_an_interrupted_one_is_committed(node, monkeypatch, call):
    send = wire.send

    def interrupted(connection, message):
        send(connection, message)
        if type(message).__name__ == call:
            connection.recv(1)  # the server has acted
            raise KeyboardInterrupt

    with node.open() as ckpt:
        ckpt.save(1, numbered(1))
        with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt):
            patches.setattr(wire, "send", interrupted)
            ckpt.save(2, numbered(2))
        ckpt.save(3, numbered(3), persist=True)
    assert node.reboot().resume() == 3


def test_a_save_within_a_save_is_refused(node):
    class Handler(Replay):
        def state_dict(self):
            return ckpt.save(1, {})

    with node.open() as ckpt, pytest.raises(CheckpointError, match="during another save"):
        ckpt.save(1, {"handler": Handler(1)})


@pytest.mark.parametrize("agent", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_second_checkpointer_that_only_reads_leaves_the_first_alone(node, shm, monkeypatch, agent):
    if not agent:
        monkeypatch.delenv("SLURMFLASH_SOCKET")
    with node.open(shm_dir=shm) as ckpt:
        for step in range(1, 7):
            ckpt.save(step, numbered(step), pin="best" if step == 1 else None)
            ckpt.wait() if step == 1 else None
            with Checkpointer(node.folder, shm_dir=shm) as reader:
                assert reader.peek("step") == step
                assert reader.load(state := numbered(0), step="best") == 1 and state["x"].eq(1).all()
    assert node.reboot().resume() == 6


def test_a_run_that_forgot_to_load_is_warned_and_deletes_no_higher_step(node):
    node.fill([100, 200], keep=2)
    node.fill([1, 2, 3], keep=2)
    assert sorted(int(path.name[5:]) for path in node.folder.glob("step-*")) == [2, 3, 100, 200]
    assert "step 1 was saved without a load" in node.said("warning")[0]
