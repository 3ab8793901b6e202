"""What the benchmarks share."""

import contextlib
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
HERE = Path(__file__).resolve().parent
SLURMFLASH = [sys.executable, "-m", "slurmflash"]


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def row(name: str, seconds: Sequence[float], peer: Sequence[float] = (), peer_name: str = "") -> str:
    """The median, the range, and the ratio of the medians."""
    text = (
        f"{name:44} {statistics.median(seconds):7.3f} s  ({min(seconds):.3f} to {max(seconds):.3f}, n={len(seconds)})"
    )
    return text + (f"  {statistics.median(seconds) / statistics.median(peer):.3f} x {peer_name}" if peer else "")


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
        process.terminate()
        process.wait(60)
