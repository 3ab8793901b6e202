"""From launch to the first step, and from SIGKILL of a worker to the next finished step."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench_s3 import minio
from common import rows
from launchers import PEERS, flash, training

ROUNDS, KILLS = 2, 3


def measure(folder: Path) -> Iterator[str]:
    firsts, costs = defaultdict(list), defaultdict(list)
    with minio(folder) as bucket:
        for _ in range(ROUNDS):
            ours = {"slurmflash": flash(), "slurmflash on two nodes": flash(2), "slurmflash on S3": flash(1, bucket)}
            for name, launcher in (PEERS | ours).items():
                with training(folder, launcher, "torch" if name in PEERS else "slurmflash") as job:
                    firsts[name].append(job.steps()[0].at - job.launched)
                    for _ in range(KILLS):
                        time.sleep(1.5)
                        costs[name].append(job.kill_a_worker())
    for what, seconds in (("kill to next finished step", costs), ("launch to first step", firsts)):
        best = min(PEERS, key=lambda name: statistics.median(seconds[name]))
        yield from rows(what, seconds, seconds[best], best)
