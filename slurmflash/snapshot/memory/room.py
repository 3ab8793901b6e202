"""How much more may go into shared memory: the tmpfs, the job's cgroup and the machine all set limits."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_MOST_RESERVED = 1 << 30


def room(folder: str) -> tuple[int, str]:
    """Bytes, and what limits them. An eighth is left over, as data loaders and NCCL need some too."""
    disk = os.statvfs(folder)
    memory = psutil.virtual_memory()
    limits = [(memory.available, memory.total, "the machine's memory"), *cgroup_limits(Path("/"))]
    if disk.f_blocks:
        limits.append((disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize, "the size of its tmpfs"))
    return min((max(0, free - min(total // 8, _MOST_RESERVED)), what) for free, total, what in limits)


def cgroup_limits(root: Path) -> Iterator[tuple[int, int, str]]:
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers:
            top, names, prefix = root / "sys/fs/cgroup", ("memory.max", "memory.current"), ""
        elif "memory" in controllers.split(","):
            names, prefix = ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"
            top = root / "sys/fs/cgroup/memory"
        else:
            continue
        for part in [Path(path), *Path(path).parents]:
            group = top / part.relative_to("/")
            with contextlib.suppress(OSError, ValueError, KeyError):  # no limit at this level
                limit, used = (int((group / name).read_text()) for name in names)
                stat = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
                cache = int(stat[f"{prefix}active_file"]) + int(stat[f"{prefix}inactive_file"])
                yield limit - used + cache, limit, "the job's memory limit"
