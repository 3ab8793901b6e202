"""DCP's `.metadata`, from the parts that the nodes prepare."""

import subprocess

import pytest
import torch
from harness.nodes import ranks  # noqa: F401
from harness.stock import stock_load

from slurmflash import CheckpointError, replicated
from slurmflash.snapshot.format import dcp
from slurmflash.snapshot.storage import catalog, commits, metadata
from slurmflash.store import open_store

# ruff: noqa: F811


def persist(ranks, step, width=8):
    for rank in range(4):
        common = replicated(torch.full((1 << 16, width), float(step)))
        own = {"first": torch.tensor([rank, step]), f"of{rank}": torch.tensor(rank), "rank": rank, "step": step}
        ranks[rank].save(step, {"common": common, **own}, persist=True)
    ranks[0].wait()


def check(ranks, step, width=8):
    state = stock_load(ranks.folder / f"step-{step}")
    assert torch.equal(state.pop("common"), torch.full((1 << 16, width), float(step)))
    assert state.pop("first").tolist() == [0, step], "the lowest rank's copy"
    assert state == {"rank": 0, "step": step, **{f"of{rank}": rank for rank in range(4)}}


def test_the_tensors_share_is_built_again_only_when_their_structure_changes(ranks, monkeypatch):
    built, assemble = [], dcp.assemble
    monkeypatch.setattr(dcp, "assemble", lambda parts: built.append(step) or assemble(parts))
    ranks.open()
    for step, width in enumerate([8, 8, 8, 8, 9], 1):
        persist(ranks, step, width)
        check(ranks, step, width)
    assert [step for step in built if step > 2] == [5]  # the ranks share the copying from their second save on


@pytest.mark.parametrize("helper", ["works", "is killed"])
def test_long_work_is_left_to_a_helper_process(ranks, monkeypatch, helper):
    helpers, run = [], subprocess.run

    def noted(command, **options):
        helpers.append(command)
        return run(command if helper == "works" else ["sh", "-c", "kill $$"], **options)

    with monkeypatch.context() as patches:
        patches.setattr(metadata, "_HEAVY", 0), patches.setattr(subprocess, "run", noted)
        if helper == "works":
            patches.setattr(dcp, "assemble", None)
        ranks.open()
        persist(ranks, 1)
    check(ranks, 1)
    assert len(helpers) == 1


def test_a_commit_record_too_long_to_be_read_is_not_written(ranks, monkeypatch):
    ranks.open()
    persist(ranks, 1)
    longest = max(path.stat().st_size for path in ranks.folder.glob("step-1/*/done-*"))
    monkeypatch.setattr(catalog, "LONGEST_RECORD", longest + 100)
    with pytest.raises(CheckpointError, match=r"the list of its \d+ files is over the limit"):
        persist(ranks, 2)
    assert not [*ranks.folder.glob("step-2/commit-*"), *ranks.folder.glob("step-2/.metadata")]


def test_a_part_that_is_missing_or_damaged_is_made_again_from_the_files(ranks):
    ranks.open()
    persist(ranks, 1)
    store = open_store(str(ranks.folder))
    commit = catalog.read_commit(store, *catalog.scan(store).commits)
    before = store.get("step-1/.metadata")
    store.delete(catalog.commit_key(commit.id)), store.delete("step-1/.metadata")
    store.delete(f"{commit.path}/metadata-n0"), store.put(f"{commit.path}/metadata-n1", b"damaged")
    assert commits.recover(store, []).commits == [commit.id] and store.get("step-1/.metadata") == before
