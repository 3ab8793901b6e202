"""One job step for each node. A single step over all nodes would die with any one of them."""

import contextlib
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import psutil

from slurmflash.bundled import module_command
from slurmflash.config.slurm import Slurm
from slurmflash.errors import UsageError
from slurmflash.slurm.allocation import Allocation

# srun would read these as requests, and they describe the whole job.
_WHOLE_JOB: tuple[str, ...] = (
    "SLURM_NTASKS",
    "SLURM_NPROCS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_GPUS",
    "SLURM_GPUS_PER_TASK",
)
_WHOLE_JOB += ("SLURM_TRES_PER_TASK", "SLURM_CPUS_PER_TASK", "SLURM_CPUS_PER_GPU", "SLURM_NTASKS_PER_GPU")


def step_commands(allocation: Allocation, extra: Sequence[str]) -> dict[str, list[str]]:
    """For each node, the words that run a command there, with all of the job's CPUs and GPUs."""
    if not shutil.which("srun"):
        raise UsageError(
            f"this is Slurm job {allocation.label}, but srun is not on PATH; "
            "add it, or set nodes.local=1 to use only this machine"
        )
    return {
        node: [
            "srun",
            "--nodes=1",
            "--ntasks=1",
            f"--nodelist={node}",
            f"--cpus-per-task={cpus}",
            "--overlap",
            "--export=ALL",
            "--input=none",
            "--mpi=none",
            "--job-name=slurmflash",
            *extra,
        ]
        for node, cpus in zip(allocation.nodes, allocation.cpus, strict=True)
    }


def module_on_node(settings: Slurm, module: str) -> list[str]:
    """The words that run one of our modules in a step: inside the wrapper, and with the nodes' Python."""
    python, *words = module_command(module)
    return [*settings.wrapper, settings.python or python, *words]


def step_environment(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name not in _WHOLE_JOB}


def batch_script_lacks(option: str) -> bool:
    """`option` is a pattern. False if the script cannot be found."""
    return bool(script := _batch_script()) and not re.search(rf"^#SBATCH\b.*\s({option})", script, re.MULTILINE)


def _batch_script() -> str:
    """The text of the script that runs this process, if it can be found. Slurm shows few of a job's options."""
    with contextlib.suppress(psutil.Error, OSError):
        for process in psutil.Process().parents():
            for word in process.cmdline()[:3]:
                if word.endswith("/slurm_script"):
                    return Path(word).read_text(errors="replace")
    return ""
