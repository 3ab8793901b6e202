"""The job that this process runs in, as Slurm's environment describes it."""

import getpass
import itertools
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps


@dataclass(frozen=True)
class Allocation:
    job_id: str
    label: str  # as squeue shows it: 12, or 12_3 for an array task
    cluster: str
    requeues: int
    nodes: tuple[str, ...]
    cpus: tuple[int, ...]  # for each node
    step: str | None  # set inside a step that srun started
    step_nodes: tuple[str, ...]
    step_tasks: int
    task: str = ""  # in an array
    batch: bool = False  # else from salloc or srun
    start: int | None = None  # in the environment since Slurm 23.02, as is...
    end: int | None = None

    @classmethod
    def find(cls, env: Mapping[str, str]) -> "Allocation | None":
        if not env.get("SLURM_JOB_ID") or not env.get("SLURM_JOB_NODELIST"):
            return None
        in_array = "SLURM_ARRAY_TASK_ID" in env
        step = env.get("SLURM_STEP_ID")
        nodes = expand_hosts(env["SLURM_JOB_NODELIST"])
        return cls(
            job_id=env["SLURM_JOB_ID"],
            label=f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"],
            cluster=env.get("SLURM_CLUSTER_NAME", ""),
            requeues=int(env.get("SLURM_RESTART_COUNT", 0)),
            nodes=nodes,
            cpus=expand_counts(env.get("SLURM_JOB_CPUS_PER_NODE", f"1(x{len(nodes)})")),
            step=step if step and 0 <= int(step) < _FIRST_SPECIAL_STEP else None,
            step_nodes=expand_hosts(env.get("SLURM_STEP_NODELIST", "")),
            step_tasks=int(env.get("SLURM_STEP_NUM_TASKS", 0)),
            task=env.get("SLURM_ARRAY_TASK_ID", ""),
            batch=env.get("ENVIRONMENT") == "BATCH",
            start=int(env.get("SLURM_JOB_START_TIME", 0)) or None,
            end=int(env.get("SLURM_JOB_END_TIME", 0)) or None,
        )

    @property
    def owner(self) -> str:
        return f"Slurm job {self.label} of {user()}"


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # as in a container without a passwd entry
        return "an unnamed user"


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """`n[1-2,07],gpu` gives n1, n2, n07 and gpu. Done here, as containers often have no scontrol."""
    names: list[str] = []
    for entry in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        parts = re.split(r"\[([^\]]*)\]", entry)
        choices = [_numbers(part) if position % 2 else [part] for position, part in enumerate(parts)]
        names += map("".join, itertools.product(*choices))
    return tuple(names)


def _numbers(spans: str) -> list[str]:
    ends = [span.split("-") for span in spans.split(",")]
    return [str(n).zfill(len(span[0])) for span in ends for n in range(int(span[0]), int(span[-1]) + 1)]


def expand_counts(counts: str) -> tuple[int, ...]:
    """`8(x2),4` gives 8, 8 and 4."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return tuple(int(count) for count, times in found for _ in range(int(times or 1)))
