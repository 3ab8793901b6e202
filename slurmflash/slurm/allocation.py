"""The job that this process runs in, as Slurm's environment describes it."""

import contextlib
import getpass
import itertools
import os
import re
import socket
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # the batch, extern and interactive steps
_SET_BY_SRUN = (("NUM_NODES", "NNODES"), ("TASKS_PER_NODE", "TASKS_PER_NODE"))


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
    components: int = 1  # of a heterogeneous job
    start: int | None = None  # in the environment since Slurm 23.02, as is...
    end: int | None = None

    @classmethod
    def find(cls, env: Mapping[str, str]) -> "Allocation | None":
        if not env.get("SLURM_JOB_ID") or not env.get("SLURM_JOB_NODELIST"):
            return None
        in_array = "SLURM_ARRAY_TASK_ID" in env
        in_het_job = env.get("SLURM_JOB_ID_HET_GROUP_0") == env["SLURM_JOB_ID"]
        nodes = expand_hosts(env["SLURM_JOB_NODELIST"])
        return cls(
            job_id=env["SLURM_JOB_ID"],
            label=f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}" if in_array else env["SLURM_JOB_ID"],
            cluster=env.get("SLURM_CLUSTER_NAME", ""),
            requeues=int(env.get("SLURM_RESTART_COUNT", 0)),
            nodes=nodes,
            cpus=expand_counts(env.get("SLURM_JOB_CPUS_PER_NODE", f"1(x{len(nodes)})")),
            step=env["SLURM_STEP_ID"] if _in_step(env) else None,
            step_nodes=expand_hosts(env.get("SLURM_STEP_NODELIST", "")),
            step_tasks=int(env.get("SLURM_STEP_NUM_TASKS", 0)),
            task=env.get("SLURM_ARRAY_TASK_ID", ""),
            batch=env.get("ENVIRONMENT") == "BATCH",
            components=int(env.get("SLURM_HET_SIZE", 1)) if in_het_job else 1,
            start=int(env.get("SLURM_JOB_START_TIME", 0)) or None,
            end=int(env.get("SLURM_JOB_END_TIME", 0)) or None,
        )

    @property
    def owner(self) -> str:
        return f"Slurm job {self.label} of {user()}"


def _in_step(env: Mapping[str, str]) -> bool:
    """A batch job that was submitted from an srun shell has the variables of that shell's step."""
    if not 0 <= int(env.get("SLURM_STEP_ID") or -1) < _FIRST_SPECIAL_STEP:
        return False
    for words in _ancestors():
        if found := re.fullmatch(rf"slurmstepd: \[{env['SLURM_JOB_ID']}\.(\w+)\]", " ".join(words).strip()):
            return found[1] != "batch"
    # A container or the site hides slurmstepd. srun would have set these to agree.
    step_nodes = expand_hosts(env.get("SLURM_STEP_NODELIST", ""))
    agree = all(env.get(f"SLURM_STEP_{ours}") == env.get(f"SLURM_{jobs}") for ours, jobs in _SET_BY_SRUN)
    return agree and env.get("SLURMD_NODENAME") in step_nodes


def batch_script() -> str:
    """The text of the batch script that runs this process, if it can be found."""
    for word in (word for words in _ancestors() for word in words[:3] if word.endswith("/slurm_script")):
        with contextlib.suppress(OSError):
            return Path(word).read_text(errors="replace")
    return ""


def _ancestors() -> Iterator[list[str]]:
    """The command lines of this process's parents, nearest first, as far as they can be read."""
    with contextlib.suppress(psutil.Error):
        process = psutil.Process()
        while parent := process.parent():
            yield (process := parent).cmdline()


def switches(env: Mapping[str, str], node: str) -> tuple[str, ...]:
    """The switches or the block that this node hangs on, from the top down, and then its `--segment`."""
    levels = env.get("SLURM_TOPOLOGY_ADDR_PATTERN", "node").count(".")  # a node's name may have dots too
    path = env.get("SLURM_TOPOLOGY_ADDR", "").split(".")[:levels]
    nodes = expand_hosts(env.get("SLURM_JOB_NODELIST", ""))
    if (size := int(env.get("SLURM_JOB_SEGMENT_SIZE", 0))) and node in nodes:
        path.append(f"segment {nodes.index(node) // size}")
    return tuple(path)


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
