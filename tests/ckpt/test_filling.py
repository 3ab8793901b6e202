"""What `load` refuses, and what it makes where the state has nothing to fill."""

import argparse
import dataclasses
import json
import random
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import ROOT
from harness.nodes import node  # noqa: F401
from harness.stock import stock_load
from omegaconf import OmegaConf
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from slurmflash import StateError

# ruff: noqa: F811


@dataclasses.dataclass
class Progress:
    tokens: int = 0


def resume(node, start, train, restart=None, **options):
    """As a script: it loads, trains and saves. Then it, or another, starts again."""
    with node.open() as ckpt:
        ckpt.load(state := start())
        train(state)
        ckpt.save(1, state)
    with node.open() as ckpt:
        ckpt.load(state := (restart or start)(), **options)
    return state


def layers(*groups, names="ab"):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in names})
    options = [{"params": [p for n in own for p in model[n].parameters()], "lr": lr} for own, lr in groups]
    return {"model": model, "optim": torch.optim.SGD(options)}


def test_a_tensor_that_grew_in_training_loads_but_not_into_a_script_with_other_shapes(node):
    def start(size=2):
        return {"first": first, "log": torch.zeros(size)}

    def train(state):
        state.update(first=torch.ones(1), log=torch.ones(5))

    first = torch.zeros(1)
    with pytest.raises(StateError, match=r"log has shape \[5\] in the checkpoint, but \[3\]"):
        resume(node, start, train, lambda: start(3))
    assert first == 0
    with node.open() as ckpt:
        ckpt.load(state := start() | {"new": 1}, skip="new")
    assert first == 1 and state["log"].tolist() == [1] * 5


def test_a_rollback_takes_back_what_has_grown(node):
    state = {"log": torch.zeros(1), "seen": {"a": torch.zeros(1)}}
    with node.open() as ckpt:
        ckpt.load(state)
        ckpt.save(1, state, persist=True)
        state["log"], state["seen"]["b"], state["best"] = torch.ones(2), torch.ones(1), 0.5
        ckpt.rollback()
    assert repr(state) == repr({"log": torch.zeros(1), "seen": {"a": torch.zeros(1)}})


@pytest.mark.parametrize(
    ("restart", "message"),
    [
        (lambda: layers(("a", 1)), "optim.param_groups has 2 groups in the checkpoint, but 1 in the state"),
        (lambda: layers(("ab", 1), ("", 1)), "a.bias, b.bias were in groups with different options"),
    ],
)
def test_groups_that_the_script_has_changed_are_refused(node, restart, message):
    with pytest.raises(StateError, match=message):
        resume(node, lambda: layers(("a", 1), ("b", 2)), id, restart)


def test_an_optimizer_with_as_many_but_other_parameters_is_refused(node):
    def start(frozen):
        state = layers(("abc".replace(frozen, ""), 1), names="abc")
        state["model"][frozen].requires_grad_(False)
        return state

    def train(state):
        sum(p.sum() for p in state["model"].parameters()).backward()
        state["optim"].param_groups[0]["momentum"] = 0.9
        state["optim"].step()

    edited = start("b")
    with pytest.raises(StateError, match=r"not among the optimizer's parameters: optim\.state\.b\."):
        resume(node, lambda: start("c"), train, lambda: edited)
    assert not edited["model"]["b"].weight.requires_grad


def test_skipped_keys_of_a_config_stay(node):
    def start(x=1):
        return {"cfg": OmegaConf.create({"lr": x, "n": x, "optim": {"eps": x, "n": x, "cuts": [x, x]}})}

    state = resume(node, start, id, lambda: start(2), skip=["cfg.lr", "cfg.optim.eps", "cfg.optim.cuts.0"])
    assert state["cfg"] == {"lr": 2, "n": 1, "optim": {"eps": 2, "n": 1, "cuts": [2, 1]}}


@pytest.mark.parametrize("kind", [argparse.Namespace, types.SimpleNamespace, lambda **it: OmegaConf.create(it)])
def test_a_new_option_stays_and_one_that_training_deleted_goes(node, kind):
    def start(**new):
        return {"args": kind(lr=1, inner=kind(warm=1, **new))}

    def train(state):
        state["args"].lr = 2
        del state["args"].inner.warm

    assert resume(node, start, train)["args"] == kind(lr=2, inner=kind())
    with node.open() as ckpt:
        ckpt.load(state := start(flag=3))
    assert (state["args"].lr, state["args"].inner.flag) == (2, 3)


def test_a_buffer_that_grew_loads_under_a_loader_that_does_not_resize(node):
    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("seen", torch.zeros(1))

        def _load_from_state_dict(self, *arguments):
            super()._load_from_state_dict(*arguments)

    state = resume(node, lambda: {"bank": Bank()}, lambda state: setattr(state["bank"], "seen", torch.ones(3)))
    assert state["bank"].seen.tolist() == [1, 1, 1]


def test_objects_that_cannot_be_taken_apart_are_pickled_whole(node):
    def start(x, **new):
        root = types.SimpleNamespace(x=torch.tensor(x), **new)
        root.all = [types.SimpleNamespace(root=root) for _ in range(12)]
        for each in root.all:
            each.others = [*root.all]
        keyed = Progress({"x": torch.tensor(x), Path("a"): x, np.int64(1): x})
        return {"root": root, "outer": argparse.Namespace(keyed=keyed, x=torch.tensor(x))}

    with node.open(allow_pickle=True) as ckpt:
        ckpt.save(1, start(1))
    state = start(0, flag=3)
    root, keyed, x = state["root"], state["outer"].keyed, state["outer"].x
    with node.open(allow_pickle=True) as ckpt:
        ckpt.load(state)
    assert (root.x, root.flag, x, keyed.tokens) == (1, 3, 1, {"x": 1, Path("a"): 1, 1: 1})
    assert root.all[0].root is root


def test_a_module_that_the_script_no_longer_has_is_not_loaded_as_a_dict(node):
    def start(count=2):
        return {"nets": [nn.Linear(1, 1) for _ in range(count)]}

    with pytest.raises(StateError, match=r"in the checkpoint, but not in the state: nets\.1"):
        resume(node, start, id, lambda: start(1))


def test_a_class_that_is_gone_is_named_unless_an_object_can_take_its_place(node):
    with node.open() as ckpt:
        ckpt.save(1, {"x": torch.ones(1), "old": dataclasses.make_dataclass("Gone", ["tokens"])(7)})
    for kind in [kind for kind in object.__subclasses__() if kind.__name__ == "Gone"]:
        kind.__qualname__ = "Renamed"
    with node.open() as ckpt:
        with pytest.raises(StateError, match=r"the class Gone of \S+ is needed; import or define it"):
            ckpt.load(state := {"x": torch.zeros(1), "old": None})
        assert state["x"] == 0
        ckpt.load(state := state | {"old": (progress := Progress())})
    assert state["old"] is progress and progress.tokens == 7


def test_a_generator_of_another_algorithm_is_refused_before_anything_changes(node):
    with node.open() as ckpt, pytest.raises(StateError, match=r"rng does not take the saved state.*MT19937"):
        ckpt.save(1, {"x": torch.ones(1), "rng": np.random.default_rng()})
        ckpt.load(state := {"x": torch.zeros(1), "rng": np.random.Generator(np.random.MT19937())})
    assert state["x"] == 0


def test_new_tensors_are_as_the_saved_ones_were(node):
    saved = [nn.Parameter(torch.ones(2)), torch.ones(2, 3).T, torch.eye(2).to_sparse_csr(), torch.ones(1).expand(3)]
    loaded = resume(node, lambda: {"all": []}, lambda state: state["all"].extend(saved))["all"]
    torch.testing.assert_close(loaded, saved)
    assert (type(loaded[0]), loaded[1].stride()) == (nn.Parameter, (1, 3))


def test_a_modules_tensor_subclass_is_filled_part_by_part(node):
    def start():
        module = nn.Module()
        module.register_buffer("pair", TwoTensor(torch.zeros(2), torch.zeros(2)))
        return {"module": module}

    pair = resume(node, start, lambda state: state["module"].pair.b.add_(1))["module"].pair
    assert (pair.a.tolist(), pair.b.tolist()) == ([0, 0], [1, 1])


def test_a_wrapped_optimizer_keeps_its_addresses(node):
    class Wrapper:
        def __init__(self):
            self.inner = torch.optim.Adagrad([nn.Parameter(torch.ones(2))], torch.tensor(0.5))
            self.state_dict, self.load_state_dict = self.inner.state_dict, self.inner.load_state_dict

        def tensors(self):
            return [self.inner.param_groups[0]["lr"], *next(iter(self.inner.state.values())).values()]

    before = (wrapper := Wrapper()).tensors()
    resume(node, lambda: {"it": Wrapper()}, lambda s: [t.add_(1) for t in s["it"].tensors()], lambda: {"it": wrapper})
    assert [*map(id, wrapper.tensors())] == [*map(id, before)]
    assert [tensor.tolist() for tensor in before] == [1.5, 1, [1, 1]]


def sample():
    """What tests/samples/format-2 holds."""
    flat = torch.arange(4.0)
    state = {"args": argparse.Namespace(lr=0.5), "config": OmegaConf.create({"a": 1, "b": "${a}"})}
    state |= {"rng": random.Random(1), "sparse": torch.eye(2).to_sparse(), "flat": flat, "half": flat[2:]}
    return state | {"pair": TwoTensor(torch.zeros(1), torch.ones(1))}


def test_the_stored_sample_of_format_2_opens(node, tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/format-2", tmp_path / "sample")
    with node.open(folder) as ckpt:
        assert ckpt.peek("args.lr") == 0.5
        ckpt.load(state := dict.fromkeys(sample()))
    assert state.pop("rng").random() == random.Random(1).random()
    assert repr(state) == repr({key: value for key, value in sample().items() if key != "rng"})
    assert state["half"].data_ptr() == state["flat"][2:].data_ptr()
    stock = stock_load(folder / "step-1")
    assert (stock["args"], stock["sparse"]["values"].tolist()) == ({"lr": 0.5}, [1, 1])
    with node.open() as ckpt:
        ckpt.load(state := {"args": (args := argparse.Namespace()), "pair": None}, init_from=folder)
    assert (args.lr, state["pair"].b) == (0.5, 1)


def test_only_a_state_that_needs_it_is_marked_as_format_2(node):
    with node.open() as ckpt:
        ckpt.save(1, layers(("ab", 1)), persist=True)
        ckpt.save(2, sample(), persist=True)
    assert [json.loads(path.read_text())["format"] for path in sorted(node.folder.glob("*/*/rank-0.json"))] == [1, 2]
