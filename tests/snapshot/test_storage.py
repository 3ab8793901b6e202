"""Storage faults, against real files and a real S3 server."""

import errno
import itertools
import os
import shutil
import threading
import time

import pytest
import torch
from harness import until
from harness.nodes import node, numbered  # noqa: F401
from harness.s3proxy import proxy  # noqa: F401

from slurmflash import CheckpointError
from slurmflash.store import open_store

# ruff: noqa: F811

LARGE = 9 << 20  # float32s: three parts


def intercept(monkeypatch, name, before):
    real = getattr(os, name)

    def call(*arguments, **options):
        before(*arguments)
        return real(*arguments, **options)

    monkeypatch.setattr(os, name, call)


@pytest.mark.parametrize("code", [errno.ESTALE, errno.EIO, errno.ENOSPC])
def test_passing_faults_of_a_folder_lose_nothing(node, monkeypatch, code):
    fired = []
    for name in ("replace", "link", "fsync", "scandir", "pwrite"):

        def fail(first, *_, name=name, calls=itertools.count()):  # noqa: B008
            ours = isinstance(first, int) if name in ("fsync", "pwrite") else str(node.folder) in str(first)
            if ours and next(calls) % 7 == 1 and threading.current_thread() is not threading.main_thread():
                fired.append(name)
                raise OSError(code, os.strerror(code))

        intercept(monkeypatch, name, fail)
    node.fill([1, 2], retry_for=20)
    assert len(set(fired)) == 5 and len(node.said("commit")) == 2 and not node.said("persist_failed")
    assert node.reboot().resume() == 2


@pytest.mark.parametrize("moment", ["rank-0.distcp", "done-here.json", "/metadata", "/.metadata", "/commit-"])
def test_a_folder_that_vanishes_in_mid_commit_is_made_again(node, monkeypatch, moment):
    fired = []

    def vanish(_, target):
        if moment in str(target) and not fired:
            fired.append(target)
            os.rename(node.folder, node.folder.with_name("gone"))

    intercept(monkeypatch, "replace", vanish), intercept(monkeypatch, "link", vanish)
    node.fill([1], retry_for=0.1)
    assert fired and node.reboot().resume() == 1


def test_a_step_that_vanishes_before_its_record_is_not_taken_for_committed(node, monkeypatch):
    fired = []

    def vanish(path, *_):
        if "step-1/.slurmflash-tmp" in str(path) and (node.folder / "step-1/.metadata").exists() and not fired:
            fired.append(shutil.rmtree(node.folder / "step-1"))

    intercept(monkeypatch, "open", vanish)
    node.fill([1])
    assert fired and node.reboot().resume() == 1


@pytest.mark.slow
def test_whatever_a_crash_between_two_writes_leaves_loads_and_has_lost_no_commit(node, monkeypatch, tmp_path):
    frames, lock = [], threading.RLock()

    def freeze(name):
        real = getattr(os, name)

        def call(*paths, **options):
            with lock:
                if f"{node.folder}/step-" in str(paths[0]) and not (name == "unlink" and "-tmp-" in str(paths[0])):
                    copy = shutil.copytree(node.folder, tmp_path / f"frame-{len(frames)}")
                    frames.append((copy, max((int(p.parent.name[5:]) for p in copy.glob("*/commit-*")), default=0)))
                return real(*paths, **options)

        patches.setattr(os, name, call)

    node.fill([1], keep=1)
    with monkeypatch.context() as patches:
        for name in ("replace", "link", "unlink", "rmdir"):
            freeze(name)
        node.fill([2], keep=1)
    newest = [step for _, step in frames]
    assert len(frames) >= 15 and newest == sorted(newest) and set(newest) == {1, 2}
    for copy, step in frames:
        assert node.resume(copy) >= step and not node.said("damaged")
        node.reboot().fill([3], copy, keep=1)
        assert [path.name for path in copy.glob("step-*")] == ["step-3"], "the next commit clears up"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "message"), [("rank-0.distcp", "the files of rank 0 are missing"), ("/.metadata", "the commit of")]
)
def test_a_persist_that_hangs_is_abandoned_and_later_ones_work(node, monkeypatch, moment, message):
    stuck, go_on = threading.Event(), threading.Event()

    def hang(_, target):
        if "/step-1/" in str(target) and str(target).endswith(moment):
            stuck.set(), go_on.wait(60)

    intercept(monkeypatch, "replace", hang)
    with node.open(timeout=2) as ckpt:
        ckpt.save(1, numbered(1), persist=True)
        assert stuck.wait(30)
        for step in range(2, 9):
            ckpt.save(step, numbered(step))
        with pytest.raises(CheckpointError, match=f"step 1 was not committed: {message}"):
            ckpt.wait()
        ckpt.save(9, numbered(9), persist=True)
    go_on.set()
    assert node.reboot().resume() == 9


def unfinished_uploads(s3_server, bucket, proxy):
    keys = {path.partition("?")[0].split("/", 2)[2] for _, path, _ in proxy.served if path.endswith("?uploads")}
    assert keys
    listed = [s3_server.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=key) for key in keys]
    return [upload for page in listed for upload in page.get("Uploads", [])]


@pytest.mark.slow
def test_a_large_reply_that_breaks_off_is_asked_for_again_and_whole_ones_keep_their_connection(bucket, proxy):
    store, data = open_store(f"s3://{bucket}/a"), os.urandom(2 << 20)
    store.put("x", data)
    proxy.fault = lambda method, path: "halved" if method == "GET" and not proxy.fired else None
    counts = []
    for _ in range(3):
        assert store.get_into("x", memoryview(back := bytearray(len(data)))) == len(data) and back == data
        counts.append(proxy.connections)
    assert proxy.fired == ["halved"] and len(set(counts)) == 1


@pytest.mark.parametrize("full", [False, True])
def test_a_download_touches_no_page_before_it_is_reserved_and_finds_other_room_if_one_cannot_be(
    node, monkeypatch, full
):
    state = {"x": torch.rand(10 << 20)}
    with node.open() as ckpt:
        ckpt.save(1, state)
    allocate, read, reserved, reads = os.posix_fallocate, os.preadv, set(), []

    def slowly(descriptor, start, length):
        if length > 1 and start == 24 << 20:
            time.sleep(0.2)
            if full and os.readlink(f"/proc/self/fd/{descriptor}").startswith("/dev/shm"):
                raise OSError(errno.ENOSPC, "No space left on device")
        allocate(descriptor, start, length)
        reserved.update(range(start >> 20, (start + length) >> 20))

    def noted(descriptor, buffers, start):
        reads.append(reserved.issuperset(range(start >> 20, (start + len(buffers[0])) >> 20)))
        return read(descriptor, buffers, start)

    monkeypatch.setattr(os, "posix_fallocate", slowly), monkeypatch.setattr(os, "preadv", noted)
    with node.reboot().open() as ckpt:
        assert ckpt.load(loaded := {"x": torch.zeros(10 << 20)}) == 1 and torch.equal(loaded["x"], state["x"])
    assert len(reads) >= 3 and all(reads)
    assert any("straight to files" in text for text in node.said("warning")) == full


@pytest.mark.slow
def test_throttling_server_errors_and_resets_on_s3_lose_nothing(node, s3_server, bucket, proxy, tmp_path):
    faults, seen = itertools.cycle([503, 500, "reset", "lost"]), set()

    def first_of_each_request_fails(method, path):
        if "partNumber" not in path and "?upload" in path:
            fault = "lost"  # the ones that cannot simply be sent again
        elif (method, path) not in seen:
            fault = next(faults)
        if (method, path) in seen:
            return None
        seen.add((method, path))
        return fault

    proxy.fault = first_of_each_request_fails
    with node.open(f"s3://{bucket}/a", archive=f"s3://{bucket}/b") as ckpt:
        ckpt.save(1, numbered(1, LARGE))
    assert set(proxy.fired) == {503, 500, "reset", "lost"} and not node.said("persist_failed")
    assert {path.partition("partNumber=")[2][:1] for _, path, _ in proxy.served} == {"", "1", "2", "3"}
    assert not unfinished_uploads(s3_server, bucket, proxy)
    for place in "ab":
        seen.clear()
        with node.reboot().open(f"s3://{bucket}/{place}") as ckpt:
            assert ckpt.load(state := numbered(0, LARGE)) == 1 and state["x"].eq(1).all()


@pytest.mark.slow
def test_an_upload_that_cannot_finish_is_aborted_even_if_its_writer_could_not(node, s3_server, bucket, proxy):
    with node.open(f"s3://{bucket}/a", retry_for=0.3) as ckpt:
        for step, aborts in [(1, True), (2, False)]:
            proxy.fault = lambda method, path, aborts=aborts: (
                503 if "partNumber=2" in path or (method == "DELETE" and not aborts) else None
            )
            ckpt.save(step, numbered(step, LARGE), persist=True)
            with pytest.raises(CheckpointError, match=f"step {step} was not committed: the files of rank 0"):
                ckpt.wait()
            assert bool(unfinished_uploads(s3_server, bucket, proxy)) != aborts
        proxy.fault = lambda *_: None
        ckpt.save(3, numbered(3))
    until(lambda: all("/step-3/" in key or "/." in key for key in s3_server.fs.find(bucket)), "the remains to go")
    assert not unfinished_uploads(s3_server, bucket, proxy)
    assert node.reboot().resume(f"s3://{bucket}/a") == 3
