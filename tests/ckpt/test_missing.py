"""The first save names what training uses and the state lacks, and says nothing where it is saved in some way."""

import copy
import gc

import pytest
import torch
from harness.nodes import node  # noqa: F401
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torchdata.stateful_dataloader import StatefulDataLoader

from slurmflash import Checkpointer, ElasticSampler

# ruff: noqa: F811


class Bundle:
    """As torch's recipe for DCP has it."""

    def __init__(self, parts):
        self.parts = parts

    def state_dict(self):
        rest = {name: part.state_dict() for name, part in self.parts.items() if name not in ("model", "optim")}
        return rest | {"both": get_state_dict(self.parts["model"], self.parts["optim"])}

    def load_state_dict(self, state):
        raise NotImplementedError


def without(*names):
    return lambda state: {name: part for name, part in state.items() if name not in names}


def copied(*names):
    return lambda state: state | {name: copy.deepcopy(state[name].state_dict()) for name in names}


CASES = {
    "whole": (without(), []),
    "inside an object": (lambda state: {"all": Bundle(without("head")(state)), "head": state["head"]}, []),
    "as copies": (copied("model", "head", "sched", "scaler", "data"), []),
    "optimizer as a copy": (copied("optim"), []),
    "scheduler": (without("sched"), ["the StepLR of 'optim'"]),
    "second scheduler": (without("head_sched"), ["the ExponentialLR of 'head_optim'"]),
    "scaler": (without("scaler"), ["the GradScaler"]),
    "module": (without("head"), ["the parameter Linear.weight of shape [1, 3] and 1 more that 'head_optim' steps"]),
    "optimizer": (without("optim", "sched"), ["the AdamW that steps 'model'"]),
    "data": (without("data", "loader"), ["the ElasticSampler", "the StatefulDataLoader"]),
}


def trained():
    model, head, scaler = nn.Linear(2, 3), nn.Linear(3, 1), torch.amp.GradScaler("cpu")
    optim, head_optim = torch.optim.AdamW(model.parameters()), torch.optim.Adam(head.parameters())
    scaler.scale(head(model(torch.ones(2))).sum()).backward()
    scaler.step(optim), scaler.step(head_optim), scaler.update()
    (data := ElasticSampler(8, 2)).advance()
    next(iter(loader := StatefulDataLoader(range(4))))
    state = {"model": model, "head": head, "optim": optim, "head_optim": head_optim, "scaler": scaler}
    state["sched"] = torch.optim.lr_scheduler.StepLR(optim, 1)
    state["head_sched"] = torch.optim.lr_scheduler.ExponentialLR(head_optim, 0.5)
    return state | {"data": data, "loader": loader}


@pytest.fixture(autouse=True)
def own_heap(monkeypatch):
    """As in a worker: other tests' objects and open folders are not there."""
    monkeypatch.setattr("slurmflash.ckpt.session._hosts", {})
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.parametrize("case", CASES)
def test_the_first_save_names_what_is_missing(node, case):
    choose, expected = CASES[case]
    parts = trained()
    parts |= {"idle": [ElasticSampler(8, 2), torch.amp.GradScaler("cpu", enabled=False)]} if case == "whole" else {}
    with node.open() as ckpt:
        for step in (1, 2):
            ckpt.save(step, without("idle")(choose(parts)))
    said = [text.removeprefix("the saved state lacks ").partition(". A resume")[0] for text in node.said("warning")]
    assert [sorted(text.split("; ")) for text in said] == ([expected] if expected else [])


@pytest.mark.parametrize(("cause", "warnings"), [("failure", 1), ("resize", 2)])
def test_a_resume_looks_again_only_where_the_code_may_be_new(node, monkeypatch, cause, warnings):
    parts = trained()
    state = {"model": parts["model"]}
    for step in (1, 2):
        with node.open() as ckpt:
            ckpt.load(state)
            ckpt.save(step, state)
        monkeypatch.setenv("SLURMFLASH_CAUSE", cause)
    assert len(node.said("warning")) == warnings


def test_a_second_folder_for_the_weights_alone_raises_no_alarm(node, tmp_path):
    state = trained()
    with node.open() as ckpt, Checkpointer(tmp_path / "best") as best:
        ckpt.load(state)
        best.save(1, {"model": state["model"]})
    assert not node.said("warning")
