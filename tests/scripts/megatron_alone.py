"""Checks of the MegatronCheckpointer on one rank, which test_megatron.py runs with pytest in a process of their own.

Importing Megatron widens what `torch.load` admits, so it stays out of the other tests' process.
"""

import shutil
import warnings

import pytest
import torch
import torch.distributed as dist
from harness import ROOT
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies import torch as torch_strategies

from slurmflash import Checkpointer, CheckpointError, StateError
from slurmflash.errors import UsageError
from slurmflash.integrations import common
from slurmflash.integrations.megatron import MegatronCheckpointer, enable
from slurmflash.integrations.megatron.checkpointer import TRACKER

WEIGHT = torch.arange(6.0).view(2, 3)


def state(weight=None, is_loading=False):
    weight = torch.zeros(2, 3) if weight is None else weight
    rows = [ShardedTensor.from_rank_offsets("w", row, (0, at, len(weight))) for at, row in enumerate(weight.split(1))]
    return {"rows": rows, "note": ShardedObject("note", None if is_loading else {"a": 1}, (1,), (0,)), "lr": 0.5}


def assert_is_the_saved(loaded):
    assert torch.equal(torch.cat(loaded["rows"]).float(), WEIGHT) and (loaded["note"], loaded["lr"]) == ({"a": 1}, 0.5)


@pytest.fixture
def make(tmp_path, shm):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield lambda **options: MegatronCheckpointer(tmp_path, shm_dir=shm, **options)
    dist.destroy_process_group()


def test_a_stored_commit_loads(make, tmp_path):
    shutil.copytree(ROOT / "tests/samples/megatron-1", tmp_path, dirs_exist_ok=True)
    with make() as ckpt:
        assert_is_the_saved(ckpt.load(state))
        assert ckpt.step == 3


def test_the_state_is_built_only_when_due_and_the_tracker_moves_only_with_a_commit(make, tmp_path):
    built = []
    with make(memory_steps=3) as ckpt:
        assert ckpt.load(built.append) is None and ckpt.step == 0
        saved = [step for step in range(1, 8) if ckpt.save(step, lambda: built.append(1) or state(WEIGHT))]
        assert saved == [1, 3, 6] and len(built) == 3 and not (tmp_path / TRACKER).exists()
    assert (tmp_path / TRACKER).read_text() == "6"


def test_megatrons_functions_read_the_snapshot_and_cast_as_they_do_from_storage(make, tmp_path):
    with make() as ckpt:
        ckpt.save(1, state(WEIGHT), content_metadata={"kind": "x", "dp_cp_group": dist.group.WORLD})
        with ckpt.newest() as path:
            assert dist_checkpointing.load_content_metadata(path) == {"kind": "x"}
            assert dist_checkpointing.load_tensors_metadata(path)["w"].global_shape == (2, 3)
        assert_is_the_saved(ckpt.load(lambda is_loading: state(torch.zeros(2, 3).bfloat16(), is_loading)))
        assert ckpt.resumed.source == "memory"


def test_another_shape_is_refused_and_the_checkpoint_stays(make):
    with make() as ckpt:
        ckpt.save(1, state(WEIGHT))
        with pytest.raises(BaseException, match=r"shape mismatch .* key w"):
            ckpt.load(lambda is_loading: state(torch.zeros(2, 4)))
        assert_is_the_saved(ckpt.load(state))


def test_retain_interval_spares_its_multiples_and_what_was_there_before(make, tmp_path):
    for options, steps in [({}, [1, 2]), ({"retain_interval": 4}, [3, 4, 5, 6])]:
        with make(**options) as ckpt:
            ckpt.load(state)
            for step in steps:
                ckpt.save(step, state(WEIGHT), persist=True)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("iter_*")) == [1, 4, 6]


def test_a_copy_of_a_shown_folder_resumes_and_so_does_a_release(make, tmp_path):
    with make() as ckpt:
        ckpt.save(3, state(WEIGHT))
    shutil.rmtree(tmp_path / "step-3")
    with make() as ckpt:
        assert_is_the_saved(ckpt.load(state))
        assert ckpt.step == 3
    (tmp_path / "iter_0000003").rename(tmp_path / "release")
    (tmp_path / TRACKER).write_text("release\n")
    with make() as ckpt:
        assert_is_the_saved(ckpt.load(state))
        assert ckpt.step == 0


def test_resume_from_wins_over_the_tracker(make):
    with make() as ckpt:
        ckpt.save(1, state(WEIGHT), persist=True)
        ckpt.save(2, state(), persist=True)
    with make(resume_from=1) as ckpt:
        assert_is_the_saved(ckpt.load(state))


def test_bad_input_is_named(make, tmp_path, shm, monkeypatch):
    for options in ({"retain_interval": 0}, {"memory_steps": 0}, {"ranks": [1]}, {"kepe": 1}):
        with pytest.raises(UsageError, match=next(iter(options))):
            make(**options)
    with make() as ckpt:
        with pytest.raises(UsageError, match="load takes a function"):
            ckpt.load(state())
        with pytest.raises(StateError, match="must be a sharded state dict, not a list"):
            ckpt.save(1, [])
        (tmp_path / TRACKER).write_text("soon")
        with pytest.raises(CheckpointError, match=f"{TRACKER} must hold an iteration.*'soon'"):
            ckpt.load(state)
    (tmp_path / TRACKER).unlink()
    with Checkpointer(tmp_path, shm_dir=shm) as plain:
        plain.save(1, {"w": WEIGHT})
    with make() as ckpt, pytest.raises(CheckpointError, match=r"step 1 .* was not saved from Megatron"):
        ckpt.load(state)
    monkeypatch.delattr(torch_strategies, "_get_filesystem_reader")
    with pytest.raises(UsageError, match=r"needs .*_get_filesystem_reader, which this version of Megatron lacks"):
        make()


def test_it_needs_the_process_group():
    with pytest.raises(UsageError, match=r"after torch\.distributed\.init_process_group"):
        MegatronCheckpointer()


def test_an_untested_version_warns_once(make, monkeypatch):
    common.check_version.cache_clear()
    monkeypatch.setattr(common.metadata, "version", lambda _: "0.99.0")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        make().close(), make().close()
    assert sum("megatron-core 0.99.0" in str(warning.message) for warning in caught) == 1


def test_enable_says_what_to_use_where_there_is_no_pretrain(monkeypatch):
    def missing(name):
        raise ModuleNotFoundError(name="megatron.training")

    monkeypatch.setattr("importlib.import_module", missing)
    with pytest.raises(UsageError, match="use MegatronCheckpointer"):
        enable()
