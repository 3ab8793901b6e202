"""Useful steps per second with a worker killed every 15 s, as a share of the rate without faults and saves."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bench_s3 import minio
from launchers import PEERS, flash, training

KILL_EVERY_S = 15
LONG_S, SHORT_S, STALL_S = 300, 60, 15


def rate(folder: Path, launcher: list[Any], how: str, seconds: int, *, every: int = 1, kills: bool = True) -> float:
    with training(folder, launcher, how, every) as job:
        first = job.steps()[0]
        for moment in range(KILL_EVERY_S // 2, seconds if kills else 0, KILL_EVERY_S):
            time.sleep(max(0, first.at + moment - time.time()))
            job.kill_a_worker()
        time.sleep(max(0, first.at + seconds - time.time()))
        last = job.steps()[-1]
    return (last.number - first.number) / (last.at - first.at)


def measure(folder: Path) -> Iterator[str]:
    torchrun = PEERS["torchrun"]
    calm = rate(folder, torchrun, "never", SHORT_S, kills=False)
    yield f"undisturbed and without saves: {calm:.2f} steps/s"
    stall = max(0, 1 / rate(folder, torchrun, "dcp", STALL_S, kills=False) - 1 / calm)
    every = max(1, round(math.sqrt(2 * stall * KILL_EVERY_S) * calm))  # Young's best interval
    share = rate(folder, torchrun, "dcp", LONG_S, every=every) / calm
    yield f"torchrun with DCP async every {every} steps, {LONG_S} s: {share:.1%}"
    yield f"slurmflash, {LONG_S} s: {rate(folder, flash(), 'slurmflash', LONG_S) / calm:.1%}"
    yield f"slurmflash on two nodes, {SHORT_S} s: {rate(folder, flash(2), 'slurmflash', SHORT_S) / calm:.1%}"
    with minio(folder) as bucket:
        yield f"slurmflash on S3, {SHORT_S} s: {rate(folder, flash(1, bucket), 'slurmflash', SHORT_S) / calm:.1%}"
