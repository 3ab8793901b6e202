"""Frameworks' own files through slots and commits, without any framework."""

import os
import re
import shutil
import zipfile

import pytest
import safetensors.torch
import torch
from harness import ROOT
from harness.remotes import places
from harness.stock import stock_load

from slurmflash.ckpt.native import NativeCheckpointer
from slurmflash.ckpt.state import documents
from slurmflash.errors import StateError, UsageError
from slurmflash.integrations import common
from slurmflash.snapshot.format.model import INSIDE, Publication
from slurmflash.snapshot.storage import catalog, publishing
from slurmflash.store import open_store, s3


def save(ckpt, step, persist=True, **shown):
    weights = torch.full((3, 5), float(step))
    files = {
        "model.safetensors": documents.safetensors_file({"w": weights.T, "n": torch.tensor([step], dtype=torch.int8)}),
        "deep/optim.pt": documents.torch_file({"all": weights, "row": weights[1], "none": torch.empty(0), "n": step}),
        "empty": documents.raw(b""),
        "done": documents.raw(b"yes"),
    }
    shown = {"folder": f"it-{step}", "last": "done", "pointers": {"latest": b"%d" % step}, "series": "it-", **shown}
    ckpt.write(step, ckpt.due(step, persist=persist), state={"x": weights}, files=files, shown=Publication(**shown))


def check(files, step):
    optim = torch.load(files.open("deep/optim.pt"))
    assert optim["n"] == step and optim["all"].eq(step).all()
    assert optim["row"].data_ptr() == optim["all"][1].data_ptr(), "views share their storage, as with torch.save"
    with files.mounted(lambda path: path != "done") as folder:
        model = safetensors.torch.load_file(f"{folder}/model.safetensors")
        assert torch.equal(model["w"], torch.full((5, 3), float(step))) and model["n"].item() == step
        assert torch.load(f"{folder}/deep/optim.pt", mmap=True)["row"].eq(step).all()
        assert os.path.getsize(f"{folder}/done") == 0


@places("folder", "s3", "bucket-mount", further=["sftp", "s3a", "share-mount"])
def test_files_appear_under_the_frameworks_names_and_rotate(place, shm):
    (store := open_store(url := place)).ensure()
    for name in ("it-0/done", "it-99/unfinished", "notes/mine"):
        store.put(name, b"theirs")
    with NativeCheckpointer(url, shm_dir=shm, memory_steps=1, keep=1) as ckpt:
        assert ckpt.foreign("it-", "done") == (0, "it-0")
        for step in (1, 2, 3, 4, 4):
            save(ckpt, step, keep=3, spare=("it-1",), aliases={"newest.pt": "deep/optim.pt"})
        ckpt.wait()
        save(ckpt, 5, persist=False)
        with ckpt.reading() as found:
            check(found, 5)
        assert (ckpt.resumed.step, ckpt.resumed.source) == (5, "memory")
        assert ckpt.foreign("it-", "done") is None
    assert sorted(publishing.numbered(store, "it-")) == ["it-1", "it-3", "it-4", "it-5", "it-99"]
    assert store.get("latest") == b"5" and store.get("notes/mine") == b"theirs"
    assert store.get("newest.pt") == store.get("it-4/deep/optim.pt")
    assert [name for name in store.list() if name.startswith("step-")] == ["step-5"]
    with NativeCheckpointer(url, shm_dir=shm / "another-node") as ckpt:
        check(ckpt.stored("it-1"), 1)
        with ckpt.reading() as found:
            check(found, 5)
        assert ckpt.resumed.source == "storage"


def test_a_memory_save_moves_no_pointer_and_the_state_is_shown_as_dcp(tmp_path, shm):
    with NativeCheckpointer(tmp_path / "a", shm_dir=shm, memory_steps=2, archive=tmp_path / "archive") as ckpt:
        assert ckpt.due(1) is None
        save(ckpt, 1, dcp=("sharded",))
        save(ckpt, 2, persist=False)
        ckpt.wait()
        assert (tmp_path / "a/latest").read_text() == "1" and not (tmp_path / "a/it-2").exists()
    assert (tmp_path / "archive/latest").read_text() == "2"
    (tmp_path / "a/it-1").rename(tmp_path / "moved")
    assert stock_load(tmp_path / "moved/sharded")["x"].eq(1).all()
    assert "archive/data/0" in zipfile.ZipFile(tmp_path / "moved/deep/optim.pt").namelist()


def test_a_commit_whose_committer_died_is_shown_at_the_next_start(tmp_path, shm):
    with NativeCheckpointer(tmp_path, shm_dir=shm) as ckpt:
        save(ckpt, 1)
        save(ckpt, 2)
    store = open_store(str(tmp_path))
    older, newer = catalog.scan(store).commits
    for name in ("it-1", "it-2"):
        publishing.delete_tree(store, name)
    store.put(catalog.unshown_key(newer), b"")
    store.put("latest", b"1")
    with NativeCheckpointer(tmp_path, shm_dir=shm) as ckpt:
        assert ckpt.newest_step() == 2
        check(ckpt.stored("it-2"), 2)
    publishing.publish(store, catalog.read_commit(store, older))  # by a node that was cut off
    assert store.get("latest") == b"2" and not catalog.scan(store).unshown


def test_the_stored_sample_is_shown_and_loads(tmp_path, shm):
    """A commit with a framework's files in format 1, as its committer left it when it died."""
    shutil.copytree(ROOT / "tests/samples/shown-1", tmp_path / "out")
    with NativeCheckpointer(tmp_path / "out", shm_dir=shm) as ckpt, ckpt.reading() as found:
        check(found, 2)
        check(ckpt.stored("it-2"), 2)
    assert (tmp_path / "out/latest").read_text() == "2"


def test_a_failed_persist_moves_no_pointer(tmp_path, shm):
    (tmp_path / "step-2").write_text("in the way")
    with pytest.raises(Exception, match="step 2 was not committed"), NativeCheckpointer(tmp_path, shm_dir=shm) as ckpt:
        save(ckpt, 1)
        save(ckpt, 2)
    assert (tmp_path / "latest").read_text() == "1" and not (tmp_path / "it-2").exists()


@pytest.mark.slow
def test_s3_copies_a_large_file_in_parts(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_COPIED_PART", 5 << 20)
    store = open_store(f"s3://{bucket}/run")
    store.put("a", data := os.urandom(11 << 20))
    store.copy("a", "b/c", len(data))
    assert store.get("b/c") == data


def test_generators_come_back(tmp_path, shm):
    with NativeCheckpointer(tmp_path, shm_dir=shm, rng=True) as ckpt:
        save(ckpt, 1, persist=False)
        expected = torch.rand(3)
        with ckpt.reading():
            torch.rand(3)
        assert torch.equal(torch.rand(3), expected)


def test_paths_stay_inside_the_folder(tmp_path, shm):
    assert all(re.fullmatch(INSIDE, path) for path in ("a", ".metadata", "a/b c/epoch=1-loss=0.5.ckpt", "..a"))
    assert not any(re.fullmatch(INSIDE, path) for path in ("", "/a", "a/", "..", "../a", "a/../b", "a//b", "./a"))
    with NativeCheckpointer(tmp_path, shm_dir=shm) as ckpt, pytest.raises(StateError, match="not a path inside"):
        save(ckpt, 1, folder="../out")


def test_start_up_checks(tmp_path):
    with pytest.warns(UserWarning, match=r"not been tested with torch .*, only with 1\.0") as warned:
        common.check_version("torch", ("1.0",))
        common.check_version("torch", ("1.0",))
        common.check_version("torch", (".".join(torch.__version__.split(".")[:2]),))
    assert len(warned) == 1
    with pytest.raises(UsageError, match=r"needs Tensor\._save, which this version of X lacks"):
        common.require(torch.Tensor, "X", "add", "_save")
    with pytest.raises(UsageError, match=r"does not support X with --b$"):
        common.refuse("X", {"--a": False, "--b": True})
    with pytest.raises(UsageError, match="memory_steps"):
        NativeCheckpointer(tmp_path, memory_steps=0)
