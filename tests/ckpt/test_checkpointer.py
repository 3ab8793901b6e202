"""The Checkpointer in one process, with a real saver."""

import collections
import hashlib
import random
import shutil
import sys
import warnings
from fractions import Fraction

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import ROOT, until
from harness.jobs import committed_steps
from harness.stock import stock_load
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from slurmflash import Checkpointer, CheckpointError, StateError
from slurmflash.ckpt.state.walk import Walk
from slurmflash.errors import UsageError
from slurmflash.snapshot.format import index


@pytest.fixture
def fresh(tmp_path, shm):
    """Opens the folder once the last saver has gone, so that only storage can have the state."""

    def open_it(folder=tmp_path / "ckpt", **options):
        until(lambda: not list(shm.iterdir()), "the last saver to clear up")
        return Checkpointer(folder, shm_dir=shm, **options)

    return open_it


def trained(seed, steps=2, width=4):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width))
    optim = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.MultiStepLR(optim, [1, 3])
    for _ in range(steps):
        model(torch.randn(5, 3)).square().sum().backward()
        optim.step(), schedule.step()
    return {"model": model, "optim": optim, "schedule": schedule}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours["model"].state_dict(), theirs["model"].state_dict(), rtol=0, atol=0)
    mine, other = ours["optim"].state_dict(), theirs["optim"].state_dict()
    torch.testing.assert_close(mine["state"], other["state"], rtol=0, atol=0)
    assert mine["param_groups"] == other["param_groups"]
    assert ours["schedule"].state_dict() == theirs["schedule"].state_dict()


def fingerprint(folder):
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in folder.glob("step-*/**/*") if path.is_file()}


VALUES = {
    "numbers": [1, 2**80, -0.5, float("inf"), 1 + 2j, True, None, np.float32(0.1)],
    "text": ('é\n"', b"\0\xff", "$"),
    "keys": {1: "a", (2, "b"): {"$": "tensor"}},
    "kinds": [collections.Counter("aab"), collections.OrderedDict(b=1, a=2), {3, 4}, collections.deque([1], 5)],
    "torch": [torch.bfloat16, torch.device("cpu"), torch.Size([2, 3])],
}


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)


@given(st.recursive(PLAIN, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner)))
@example([-float("inf")])
@example({"loss": float("nan")})
@example(["\udc80", -0.0])
@example([2**64, 1e-08])
def test_an_index_keeps_every_plain_value(tree):
    content = {"format": index.FORMAT, "files": {}, "state": tree}
    assert repr(index.read_index(index.write_index(content), "it")) == repr(content)


def test_an_optimizer_is_keyed_by_the_parameters_that_it_has_at_each_save():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    optim = torch.optim.SGD(model[0].parameters())

    def names():
        return [
            group["params"] for group in Walk({"model": model, "optim": optim}, 1, False).tree["optim"]["param_groups"]
        ]

    assert names() == [["0.weight"]]
    optim.add_param_group({"params": model[1].weight})
    assert names() == [["0.weight"], ["1.weight"]]
    model[0], model[1] = model[1], model[0]
    assert names() == [["1.weight"], ["0.weight"]]
    model[0].weight = nn.Parameter(torch.ones(2, 2))
    assert names() == [["1.weight"], ["1"]]


def test_state_and_generators_come_back_bit_for_bit(fresh):
    saved = trained(1) | VALUES | {"array": np.arange(6.0).reshape(2, 3).T, "later": torch.ones(2)}
    with fresh() as ckpt:
        assert ckpt.load(saved) is None and ckpt.resumed is None
        ckpt.save(7, saved)
    draws = random.random(), np.random.rand(), torch.rand(1)

    loaded = trained(2, steps=0) | dict.fromkeys([*VALUES, "array", "later"])
    with fresh() as ckpt:
        assert ckpt.peek("optim.param_groups.0.lr") == saved["optim"].param_groups[0]["lr"]
        assert ckpt.peek("no.such.key", "default") == "default"
        assert ckpt.load(loaded) == 7
        assert (ckpt.resumed.step, ckpt.resumed.source) == (7, "storage")
    assert (random.random(), np.random.rand(), torch.rand(1)) == draws
    assert_same(loaded, saved)
    assert repr({key: loaded[key] for key in VALUES}) == repr(VALUES)
    assert np.array_equal(loaded["array"], saved["array"]) and torch.equal(loaded["later"], saved["later"])


def test_stock_dcp_loads_a_commit_into_torchs_own_state_dicts(fresh, tmp_path):
    saved, other = trained(1), trained(2)
    with fresh() as ckpt:
        ckpt.save(3, {**saved, "model": torch.compile(saved["model"]), "tokens": 99})
    model, optim = get_state_dict(other["model"], other["optim"])
    target = {"model": model, "optim": optim, "tokens": 0}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(target, checkpoint_id=tmp_path / "ckpt/step-3")
    model, optim = get_state_dict(saved["model"], saved["optim"])
    torch.testing.assert_close([target["model"], target["optim"]["state"]], [model, optim["state"]], rtol=0, atol=0)
    assert (target["optim"]["param_groups"], target["tokens"]) == (optim["param_groups"], 99)


def test_stock_torch_reads_every_dtype_and_layout(fresh, tmp_path):
    kinds = [torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64]
    state = {str(kind)[6:]: torch.arange(6).view(2, 3).to(kind) for kind in kinds}
    state |= {"scalar": torch.tensor(3.0), "empty": torch.ones(0, 4), "strided": torch.rand(4, 6)[::2].T}
    with fresh() as ckpt:
        ckpt.save(0, state)
    torch.testing.assert_close(stock_load(tmp_path / "ckpt/step-0"), state, rtol=0, atol=0, check_stride=False)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s | trained(2, width=6), r"model\.0\.weight has shape \[4, 3\] in the checkpoint, but \[6, 3\]"),
        (lambda s: s | {"model": s["model"].double()}, r"model\.0\.weight is float32 in the checkpoint, but float64"),
        (lambda s: s | {"new": 1}, "in the state, but not in the checkpoint: new"),
        (lambda s: {"first": s["first"], "model": s["model"]}, "but not in the state: optim, schedule"),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(fresh, tmp_path, change, message):
    with fresh() as ckpt:
        ckpt.save(1, {"first": torch.ones(2)} | trained(1))
    before = fingerprint(tmp_path / "ckpt")
    state = change({"first": torch.zeros(2)} | trained(2))
    with fresh() as ckpt, pytest.raises(StateError, match=message):
        ckpt.load(state)
    assert not state["first"].any()
    assert before and fingerprint(tmp_path / "ckpt") == before


def test_skipped_keys_stay_as_they_are(fresh):
    with fresh() as ckpt:
        ckpt.save(1, {"a": torch.ones(1), "b": torch.ones(1), "gone": 1})
    state = {"a": torch.zeros(1), "b": torch.zeros(2), "new": 5}
    with fresh() as ckpt:
        ckpt.load(state, skip=["b", "gone", "new"])
    assert (state["a"].tolist(), state["b"].tolist(), state["new"]) == ([1], [0, 0], 5)


def test_a_step_saved_twice_keeps_its_last_content_and_old_commits_go(fresh, tmp_path):
    with fresh(keep=2) as ckpt:
        for step, value in [(1, 1), (2, 2), (3, 3), (3, 4)]:
            ckpt.save(step, {"value": value}, persist=True)
        with pytest.raises(StateError, match="cannot save step 2 after step 3"):
            ckpt.save(2, {})
        state = {"value": 0}
        assert (ckpt.load(state), state, ckpt.resumed.source) == (3, {"value": 4}, "memory")
    assert sorted(path.name for path in (tmp_path / "ckpt").glob("step-*")) == ["step-2", "step-3"]
    assert stock_load(tmp_path / "ckpt/step-3") == {"value": 4}
    with pytest.raises(CheckpointError, match="closed"):
        ckpt.save(4, {})


def test_objects_are_pickled_only_on_request(fresh):
    with fresh() as ckpt, pytest.raises(StateError, match=r"cannot save odd\.0, a fractions\.Fraction.*allow_pickle"):
        ckpt.save(1, {"odd": [Fraction(1, 3)]})
    with fresh(allow_pickle=True) as ckpt:
        ckpt.save(1, {"odd": Fraction(1, 3)})
    with fresh() as ckpt, pytest.raises(StateError, match="odd is pickled"):
        ckpt.load({"odd": None})
    with fresh(allow_pickle=True) as ckpt:
        ckpt.load(state := {"odd": None})
    assert state["odd"] == Fraction(1, 3)


@pytest.mark.parametrize("deleted", ["c", "c/step-5"])
def test_memory_of_a_deleted_folder_is_not_resumed(machine, deleted):
    crash = f"import os, slurmflash; slurmflash.Checkpointer('c', shm_dir='{machine.shm}').save(5, {{}}); os._exit(9)"
    machine.start(sys.executable, "-c", crash).wait(9)
    until(lambda: list(machine.folder.glob("c/step-5/commit-*")), "the saver to persist after the crash")
    until(lambda: not list(machine.folder.glob("c/step-5/**/.slurmflash-tmp*")), "its last write")
    until(lambda: [p for p in machine.shm.glob("*/*/*.seal") if b'"stored":true' in p.read_bytes()], "the saver to end")
    shutil.move(machine.folder / deleted, machine.folder / "old")
    with Checkpointer(machine.folder / "c", shm_dir=machine.shm) as ckpt:
        assert ckpt.load({}) is None


def test_the_stored_sample_of_format_1_opens(fresh, tmp_path):
    folder = shutil.copytree(ROOT / "tests/samples/format-1/checkpoints", tmp_path / "sample")
    assert committed_steps(folder) == [2]
    model = nn.Linear(2, 2)
    optim = torch.optim.SGD(model.parameters(), lr=9, momentum=0.5)
    state = {"model": model, "optim": optim, "values": None}
    with fresh(folder) as ckpt:
        assert ckpt.load(state, skip=["rank"]) == 2
    assert model.weight.tolist() == [[1, 2], [3, 4]]
    assert optim.state[model.bias]["momentum_buffer"].tolist() == [1, 1]
    assert state["values"] == {"tokens": 7, "pair": (1, b"x")}
    assert stock_load(folder / "step-2")["model"]["weight"].tolist() == [[1, 2], [3, 4]]


def test_a_load_fills_the_optimizers_own_tensors_but_not_through_an_alias(fresh):
    state = trained(0)
    best = trained(1)["optim"].state_dict()["state"]
    with fresh() as ckpt:
        ckpt.save(1, state | {"best": best})
        other = trained(2)
        moment = next(iter(other["optim"].state.values()))["exp_avg"]
        other["best"] = {key: dict(entry) for key, entry in other["optim"].state_dict()["state"].items()}
        ckpt.load(other)
    assert_same(other, state)
    torch.testing.assert_close(other["best"], best, rtol=0, atol=0)
    assert next(iter(other["optim"].state.values()))["exp_avg"].data_ptr() == moment.data_ptr()


def test_leaving_the_block_commits_also_after_a_load_and_on_a_clean_exit(fresh, tmp_path):
    state = {"weight": torch.ones(3)}
    with pytest.raises(SystemExit), fresh() as ckpt:
        ckpt.save(4, state)
        assert ckpt.load(state) == 4
        sys.exit(0)
    assert [*(tmp_path / "ckpt/step-4").glob("*commit*")]


@pytest.mark.slow
def test_one_that_only_loads_gives_its_slots_back(machine):
    (script := machine.folder / "loads.py").write_text(
        "import pathlib, sys, time, torch, slurmflash\n"
        "slots = lambda: len([*pathlib.Path(sys.argv[1]).glob('*/*/*.slot')])\n"
        "with slurmflash.Checkpointer() as ckpt:\n"
        "    ckpt.load({'weight': torch.ones(1000)})\n"
        "    while slots() < 3:\n"
        "        time.sleep(0.01)\n"
        "print('slots left:', slots())\n"
    )
    assert machine.run("nodes.local=1", "--", script, machine.shm).wait().find(r"slots left: (\d)") == ["0"]


def test_a_state_without_its_optimizer_is_not_saved_under_an_earlier_step(fresh, tmp_path):
    state = trained(1)
    with fresh(every=3600) as ckpt:
        assert ckpt.save(1, {"model": state["model"]}, persist=True)
        passed = next(step for step in range(2, 99) if not ckpt.save(step, {"model": state["model"]}))
        state["optim"].step()
    assert committed_steps(tmp_path / "ckpt")[-1] == passed - 1


def test_the_folder_says_which_storage_it_is(tmp_path):
    with pytest.raises(UsageError, match="takes no storage"):
        Checkpointer(tmp_path, storage="s3")
