"""Files that have not changed since the last commit are not written again, and changed ones always are."""

import os
import shutil

import pytest
import torch
from harness.jobs import cli
from harness.nodes import node  # noqa: F401
from harness.s3proxy import proxy  # noqa: F401
from harness.stock import stock_load

from slurmflash.snapshot.storage import unchanged

# ruff: noqa: F811


@pytest.fixture
def state():
    return {"x": torch.arange(1 << 19, dtype=torch.float32)}


def commit(ckpt, step, state):
    ckpt.save(step, state | {"step": step}, persist=True)
    ckpt.wait()


def data_file(node, step):
    return max(node.folder.glob(f"step-{step}/*/*.distcp"), key=os.path.getsize)


def loaded(node, folder=None):
    with node.reboot().open(folder) as ckpt:
        ckpt.load(state := {"x": torch.zeros(1 << 19), "step": 0})
    return state


def test_a_file_is_written_once_outlives_its_first_commit_and_is_known_to_the_next_job(node, state):
    with node.open(keep=1) as ckpt:
        commit(ckpt, 1, state)
        os.link(data_file(node, 1), first := node.folder.with_name("first"))
        commit(ckpt, 2, state)
    with node.reboot().open(keep=1) as ckpt:
        assert ckpt.load(state | {"step": 0}) == 2
        commit(ckpt, 3, state)
    assert data_file(node, 3).samefile(first) and not (node.folder / "step-1").exists()
    assert stock_load(node.folder / "step-3")["x"].equal(state["x"])


def test_one_changed_number_is_written(node, state):
    with node.open(keep=9) as ckpt:
        for step in range(1, 5):
            state["x"].numpy()[step] = -1
            commit(ckpt, step, state)
    assert len({data_file(node, step).stat().st_ino for step in range(1, 5)}) == 4
    assert loaded(node)["x"].equal(state["x"])


@pytest.mark.parametrize("harm", ["deleted", "overwritten", "rotten"])
def test_damage_to_an_earlier_commit_does_not_pass_on(node, state, harm, monkeypatch):
    with node.open() as ckpt:
        commit(ckpt, 1, state)
        before = (path := data_file(node, 1)).stat()
        with open(path, "r+b") as file:
            file.seek(1 << 20), file.write(b"damage")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + (0 if harm == "rotten" else 10**9)))
        if harm == "rotten":
            monkeypatch.setattr(unchanged, "_TRUSTED_S", 0)
        elif harm == "deleted":
            shutil.rmtree(node.folder / "step-1")
        commit(ckpt, 2, state)
    after = loaded(node)
    assert after["step"] == 2 and after["x"].equal(state["x"]) and not node.said("damaged")


@pytest.mark.slow
def test_on_s3_the_server_copies_it(node, state, bucket, proxy):
    uploaded = []
    proxy.quirk = lambda request: uploaded.append(len(request.body))
    with node.open(folder := f"s3://{bucket}/ckpt", keep=1) as ckpt:
        for step in (1, 2, 3):
            commit(ckpt, step, state)
    assert state["x"].nbytes < sum(uploaded) < 1.1 * state["x"].nbytes
    assert loaded(node, folder)["x"].equal(state["x"]) and cli("ckpt", "verify", folder).returncode == 0
