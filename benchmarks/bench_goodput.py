"""Useful steps per second with a worker killed every 15 s, as a share of the rate without faults and saves."""

import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from bench_s3 import minio
from launchers import PEERS, flash, training

KILL_EVERY_S = 15
LONG_S, SHORT_S, CALM_S = 300, 60, 20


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
    calms = [rate(folder, torchrun, "never", CALM_S, kills=False)]

    def share(launcher: list[Any], how: str, seconds: int, every: int = 1) -> str:
        """Of the calm rates just before and after. A virtual machine's host may hold the cores back meanwhile."""
        before = psutil.cpu_times().steal
        own = rate(folder, launcher, how, seconds, every=every)
        stolen = psutil.cpu_times().steal - before
        calms.append(rate(folder, torchrun, "never", CALM_S, kills=False))
        return f"{seconds} s: {2 * own / sum(calms[-2:]):.1%} (the host took {stolen:.1f} s of CPU time)"

    stall = max(0, 1 / rate(folder, torchrun, "dcp", CALM_S, kills=False) - 1 / calms[0])
    every = max(1, round(math.sqrt(2 * stall * KILL_EVERY_S) * calms[0]))  # Young's best interval
    yield f"torchrun with DCP async every {every} steps, {share(torchrun, 'dcp', LONG_S, every)}"
    yield f"slurmflash, {share(flash(), 'slurmflash', LONG_S)}"
    yield f"slurmflash on two nodes, {share(flash(2), 'slurmflash', SHORT_S)}"
    with minio(folder) as bucket:
        yield f"slurmflash on S3, {share(flash(1, bucket), 'slurmflash', SHORT_S)}"
    yield f"undisturbed and without saves: {min(calms):.2f} to {max(calms):.2f} steps/s"
