"""What the benchmarks share."""

import contextlib
import mmap
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
HERE = Path(__file__).resolve().parent
TOOLS = HERE.parent / ".tools"  # the peers, which benchmarks/setup installs
_WARMED = 4 << 30
SLURMFLASH = [sys.executable, "-m", "slurmflash"]
# DLRover kills orphaned processes, and all peers listen on every interface.
ISOLATED = [
    *["unshare", "--map-root-user", "--pid", "--fork", "--kill-child", "--mount-proc", "--net", "--ipc", "--uts"],
    *["sh", "-c", 'mount -t tmpfs none /dev/shm && ip link set lo up && hostname localhost && "$@"', "sh"],
]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def warm_free_memory() -> None:
    """A virtual machine may hand free memory back to its host, and the next touch then costs seconds for each GiB.

    Without this, a contender that has just freed memory would get that back, and the others would pay.
    """
    with mmap.mmap(-1, _WARMED, mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(_WARMED // mmap.PAGESIZE)


def row(name: str, seconds: Sequence[float], peer: Sequence[float] = (), peer_name: str = "") -> str:
    """The median, the range, and the ratio of the medians."""
    text = (
        f"{name:52} {statistics.median(seconds):7.4f} s  ({min(seconds):.4f} to {max(seconds):.4f}, n={len(seconds)})"
    )
    return text + (f"  {statistics.median(seconds) / statistics.median(peer):.3f} x {peer_name}" if peer else "")


def interleaved(
    works: Mapping[str, Callable[[], float]], rounds: int, *, allocates: bool = False
) -> dict[str, list[float]]:
    """Each work returns the seconds that count."""
    seconds: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            if allocates:
                warm_free_memory()
            seconds[name].append(work())
    return seconds


def rows(what: str, seconds: Mapping[str, Sequence[float]], floor: Sequence[float], floor_name: str) -> Iterator[str]:
    for name, own in seconds.items():
        yield row(f"{what}, {name}", own, floor, floor_name)


def until(condition: Callable[[], T], what: str, timeout: float = 120) -> T:
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout} s for {what}")
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def running(command: Sequence[Any], log: Path, **options: Any) -> Iterator[psutil.Process]:
    with log.open("ab") as file:
        process = subprocess.Popen(list(map(str, command)), stdout=file, stderr=file, **options)
    try:
        yield psutil.Process(process.pid)
    finally:
        process.kill() if command[0] == ISOLATED[0] else process.terminate()  # unshare ignores SIGTERM
        process.wait(60)
