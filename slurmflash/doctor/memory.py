"""Whether shared memory has room for a node's state."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from slurmflash.doctor.findings import Diagnosis
from slurmflash.snapshot.format.model import human
from slurmflash.snapshot.memory.room import cgroup_limits, room

_COPIES = 3
_LEAST = 1 << 30  # where the state's size is not given
_REMEDIES = {
    "the size of its tmpfs": "enlarge it (in Docker: --shm-size or --ipc=host), or set ckpt.shm_dir to a larger tmpfs",
    "the job's memory limit": "ask for more memory (sbatch --mem=0 takes all of a node's)",
}


def examine(folder: str, state: int) -> Iterator[Diagnosis]:
    """`state` is the bytes that a node saves, or 0."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            os.posix_fallocate(file.fileno(), 0, 1 << 20)
        (free, limit), disk = room(folder), os.statvfs(folder)
    except OSError as error:
        yield Diagnosis("problem", "shared memory", f"cannot use {folder}: {error.strerror}", "set ckpt.shm_dir")
        return
    text = f"{folder} has {human(disk.f_blocks * disk.f_frsize)}, and room for {human(free)} (by {limit})"
    remedy = _REMEDIES.get(limit, "free some memory, or spread the state over more nodes")
    if free < (state or _LEAST):
        yield Diagnosis("problem", "shared memory", f"{text}; larger saves go to disk, at its speed", remedy)
    elif free < _COPIES * state:
        short = f"{text}; {_COPIES} copies of the state need {human(_COPIES * state)}, so the mirror is given up"
        yield Diagnosis("warning", "shared memory", short, remedy)
    else:
        yield Diagnosis("ok", "shared memory", f"{text}: enough for a state of {human(free / _COPIES)} on each node")
    if (kind := file_system(folder)) not in ("tmpfs", "ramfs", ""):
        yield Diagnosis("warning", "shared memory", f"{folder} is {kind}, not memory", "set ckpt.shm_dir to a tmpfs")
    if limits := [total for _, total, _ in cgroup_limits(Path("/")) if total < psutil.virtual_memory().total]:
        yield Diagnosis("ok", "memory limit", f"{human(min(limits))}, and shared memory counts against it")
    else:
        yield Diagnosis("ok", "memory limit", f"none below the machine's {human(psutil.virtual_memory().total)}")


def file_system(folder: str) -> str:
    path = Path(folder).resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[place] for place in (path, *path.parents) if place in mounts), "")
