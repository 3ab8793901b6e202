"""Runs small_job.py with two workers and steps of 50 ms, under slurmflash and under its peers."""

import contextlib
import os
import secrets
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from common import HERE, ISOLATED, SLURMFLASH, TOOLS, running, until

STEP_S = 0.05
_ELASTIC = ["--nproc-per-node=2", "--max-restarts=999", "--monitor-interval=0.1"]
_C10D = [*_ELASTIC, "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--local-addr=127.0.0.1"]
# Its --standalone fails on torch 2.13, so its master is started by hand.
_DLROVER = """
"$0/python" -m dlrover.python.master.main --platform local --port 29500 --node_num 1 --job_name bench &
DLROVER_MASTER_ADDR=127.0.0.1:29500 "$0/dlrover-run" "$@"
"""
PEERS = {
    "torchrun": [*ISOLATED, sys.executable, "-m", "torch.distributed.run", *_C10D],
    "ft_launcher": [*ISOLATED, TOOLS / "nvidia/bin/ft_launcher", *_C10D, "--ignore-missing-fault-tol-cfg"],
    "DLRover": [*ISOLATED, "sh", "-c", _DLROVER, TOOLS / "dlrover/bin", "--nnodes=1", *_ELASTIC],
}


def flash(nodes: int = 1, bucket: str = "") -> list[Any]:
    store = [f"run.dir={bucket}/{secrets.token_hex(4)}"] if bucket else []
    size = [f"nodes.local={nodes}", f"worker.per_node={2 // nodes}"]
    return [*SLURMFLASH, "run", *size, *store, "check.on_start=false", "--"]


class Step(NamedTuple):
    pid: int
    number: int
    at: float


@dataclass
class Job:
    launcher: psutil.Process
    notes: Path
    launched: float

    def steps(self) -> list[Step]:
        lines = self.notes.read_text().split("\n")[:-1]
        return [Step(int(pid), int(number), float(at)) for pid, number, at in map(str.split, lines)]

    def kill_a_worker(self) -> float:
        """The seconds until a new one has finished a step."""
        known = [step.pid for step in self.steps()]
        (worker,) = (child for child in self.launcher.children(recursive=True) if _own_pid(child) == known[-1])
        worker.kill()
        killed = time.time()
        return until(lambda: [step.at for step in self.steps() if step.pid not in set(known)], "a restart")[0] - killed


def _own_pid(process: psutil.Process) -> int:
    """As it is called in its own namespace."""
    with contextlib.suppress(OSError):
        return int(Path(f"/proc/{process.pid}/status").read_text().split("NSpid:")[1].split("\n")[0].split()[-1])
    return 0


@contextlib.contextmanager
def training(folder: Path, launcher: list[Any], how: str, every: int = 1) -> Iterator[Job]:
    """From its first step on."""
    (folder := folder / secrets.token_hex(4)).mkdir()
    (notes := folder / "steps-1.txt").touch()
    env = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # without it, torchrun's restarts often stall
    command, launched = [*launcher, HERE / "small_job.py", how, folder, STEP_S, every], time.time()
    with running(command, folder / "log", env=env, cwd=folder) as process:
        try:
            until((job := Job(process, notes, launched)).steps, "the first step", 60)
            yield job
        except TimeoutError as error:
            error.add_note((folder / "log").read_text()[-3000:])
            raise
