"""The memory behind a slot: all there before the first touch, on huge pages or small ones."""

import errno
import os
import subprocess
import sys
import threading

import psutil
import pytest
from harness import unavailable

from slurmflash.config.ckpt import Ckpt
from slurmflash.snapshot.format.model import About, File, Seal, SnapshotId
from slurmflash.snapshot.memory import pages
from slurmflash.snapshot.memory.home import Home
from slurmflash.snapshot.memory.pool import Pool
from slurmflash.snapshot.memory.slots import Slot

SIZE = (24 << 20) + 12345


def on_20_mib(folder, script):
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        unavailable("mount namespaces are not allowed here")
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=20m none "$0" && exec "$@"', folder]
    return subprocess.run([*mount, sys.executable, "-c", script], capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize("kernel", ["this", "without madvise"])
def test_a_slot_has_all_its_pages_and_each_view_shows_the_files_own_bytes(shm, monkeypatch, kernel):
    if kernel != "this":
        monkeypatch.setattr(pages._libc, "madvise", lambda *_: -1)
    slot = Slot.create(shm, SIZE)
    assert slot.path.stat().st_size == SIZE <= slot.path.stat().st_blocks * 512 < SIZE + (2 << 20)
    data, whole = os.urandom(SIZE), slot.view(0, SIZE)
    pages.populate(whole, pages.POPULATE_WRITE)
    assert whole == bytes(SIZE)
    whole[:] = data
    assert slot.path.read_bytes() == data
    for offset, size in [(1, SIZE - 1), ((3 << 20) + 4097, 9 << 20), (SIZE - 5, 5), (7, 0)]:
        view = slot.view(offset, size)
        assert view == data[offset : offset + size]
        assert size < 8 << 20 or (pages.address_of(view) - offset) % pages._huge() == 0


def test_a_slot_is_unmapped_with_its_last_view(shm):
    def mapped():
        with open("/proc/self/maps") as maps:
            return str(slot.path) in maps.read()

    slot = Slot.create(shm, SIZE)
    part = slot.view(0, SIZE)[5:9]
    assert mapped()
    del part
    assert not mapped()


def test_a_view_past_the_end_is_an_error_and_no_crash(shm):
    with pytest.raises(ValueError, match="file size"):
        Slot.create(shm, SIZE).view(1 << 20, SIZE)


def test_a_slot_that_does_not_fit_is_refused_and_leaves_nothing(shm):
    script = f"""
import os, pathlib
from slurmflash.snapshot.memory.slots import Slot
folder = pathlib.Path({str(shm)!r})
try:
    Slot.create(folder, {SIZE})
except OSError as error:
    print(error.errno, os.listdir(folder))
Slot.create(folder, 17 << 20).view(0, 17 << 20)[:] = bytes(17 << 20)
"""
    done = on_20_mib(shm, script)
    assert (done.returncode, done.stdout) == (0, f"{errno.ENOSPC} []\n"), done.stderr


@pytest.mark.slow
def test_saves_go_on_when_another_process_fills_shared_memory(shm, tmp_path):
    script = f"""
import contextlib, torch
from slurmflash import Checkpointer
state = {{"x": torch.zeros(1000)}}
with Checkpointer({str(tmp_path)!r}, shm_dir={str(shm)!r}) as ckpt:
    ckpt.save(1, state)
    with open({str(shm / "filler")!r}, "wb", buffering=0) as filler:
        for step in range(2, 7):
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(4096))
            state["x"].fill_(step)
            ckpt.save(step, state)
    state["x"].zero_()
    print(ckpt.load(state), state["x"].mean().item())
"""
    done = on_20_mib(shm, script)
    assert (done.returncode, done.stdout) == (0, "6 6.0\n"), done.stderr
    assert done.stderr.count("(No space left on device): saves go on") == 1 and "committed step 6" in done.stderr


def test_readying_a_slot_waits_for_a_save_that_is_copying(shm):
    pool = Pool(shm, Ckpt(), lambda *_, **__: None)
    copying = pool.take(100, 0)
    preparing = threading.Thread(target=pool.prepare, args=(SIZE, 1, 1))
    preparing.start()
    preparing.join(0.3)
    assert not pool.paths(1)
    pool.unpin(copying)
    preparing.join(5)  # less than it would wait for a save that never ends
    assert len(pool.paths(1)) == 1


def test_the_next_agent_finds_a_slot_only_with_its_last_whole_seal(shm):
    def seal(step, files):
        held = tuple(File(name=f"file-{n}", size=1, group="g", rank=0) for n in range(files))
        where = {"files": held, "offsets": tuple(range(files)), "groups": {"g": files}}
        return Seal(history="h", id=SnapshotId(0, step, step), about=About(world_size=1), rank=0, **where)

    home = Home(shm / "home")
    (folder := home.path / "cache").mkdir()
    slot = Slot.create(folder, 4096)
    for step, files in enumerate([1, 200, 2]):  # the second outgrows the seal's file
        slot.set_seal(seal(step, files))
        (again,) = Slot.find(folder)
        assert again.seal == seal(step, files)
    again.set_seal(None)  # which it has not mapped
    assert not list(folder.glob("*.seal"))
    again.set_seal(seal(3, 1))
    home.leave(keep_slots=True)
    assert [found.seal for found in Slot.find(folder)] == [seal(3, 1)]
    again.set_seal(None)
    Home(home.path).leave(keep_slots=True)
    assert not home.path.exists()


def test_copies_keep_no_descriptor_and_a_discarded_slot_no_memory(shm):
    pool, process = Pool(shm, Ckpt(), None), psutil.Process()
    copy = Seal(history="h", id=SnapshotId(0, 1, 1), about=About(world_size=1), groups={}, files=(), offsets=())
    for slot in [pool.take(100, None) for _ in range(5)]:
        pool.unpin(slot, copy)
    assert len([*Slot.find(shm)]) == 5 and not [file for file in process.open_files() if file.path.endswith(".seal")]
    with (slot := pool.take(SIZE, None)).path.open() as still_open:
        pool.discard(slot)
        assert not os.fstat(still_open.fileno()).st_blocks
