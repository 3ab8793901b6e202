"""From SIGKILL of a worker to the next finished step: one node, two workers, steps of 50 ms."""

import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import HERE, SLURMFLASH, row, running, until

ROUNDS, KILLS = 2, 5
STEP_S = 0.05


def trial(folder: Path, launcher: list[str], tool: str) -> tuple[float, list[float]]:
    """The time from launch to the first step, and from each kill to the next."""
    folder.mkdir()
    notes = folder / "steps-1.txt"
    notes.touch()

    def steps() -> list[tuple[int, float]]:
        return [(int(pid), float(at)) for pid, _, at in map(str.split, notes.read_text().splitlines())]

    # Without this, torchrun's restarts often stall.
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    launched, costs = time.time(), []
    with running([*launcher, HERE / "small_job.py", tool, folder, STEP_S], folder / "log", env=env, cwd=folder):
        first = until(steps, "the first step")[0][1] - launched
        for _ in range(KILLS):
            time.sleep(2)
            known = {pid for pid, _ in steps()}
            os.kill(steps()[-1][0], signal.SIGKILL)
            killed = time.time()
            new = until(lambda: [at for pid, at in steps() if pid not in known], "a restart")  # noqa: B023
            costs.append(new[0] - killed)
    return first, costs


def measure(folder: Path) -> Iterator[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--max-restarts=99"]
    launchers = {
        "torch": [*torchrun, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
        "slurmflash": [*SLURMFLASH, "run", "nodes.local=1", "worker.per_node=2", "check.on_start=false", "--"],
    }
    firsts: dict[str, list[float]] = {tool: [] for tool in launchers}
    costs: dict[str, list[float]] = {tool: [] for tool in launchers}
    for number in range(ROUNDS):
        for tool, launcher in launchers.items():
            first, more = trial(folder / f"{tool}-{number}", launcher, tool)
            firsts[tool].append(first)
            costs[tool] += more
    for what, seconds in (("kill to next finished step", costs), ("launch to first step", firsts)):
        yield row(f"{what}, torchrun", seconds["torch"])
        yield row(f"{what}, slurmflash", seconds["slurmflash"], seconds["torch"], "torchrun")
