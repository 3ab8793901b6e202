"""The srun commands that put one task on each node, with all that the job has there.

Each node gets a step of its own where the site allows it, because a step may die with any one of its nodes.
"""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from slurmflash.bundled import module_command
from slurmflash.config.slurm import SlurmSettings as Settings
from slurmflash.errors import UsageError
from slurmflash.slurm.allocation import Allocation
from slurmflash.slurm.commands import Slurm, SlurmError
from slurmflash.slurm.resources import Resources
from slurmflash.slurm.site import StepLayout, step_layout

# srun would read these as requests. They describe the whole job, or the srun shell from which it was submitted.
_NOT_FOR_STEPS = re.compile(
    r"SRUN_CPUS_PER_TASK|SLURM_(NTASKS.*|NPROCS|GPUS|GPUS_PER_.*|GPU_BIND|GRES|TRES_.*|CPUS_PER_.*|CPU_BIND.*|MEM_.*"
    r"|DISTRIBUTION|EXACT|EXCLUSIVE|LABELIO|PTY_.*|STEP_.*|STEPID|STD(IN|OUT|ERR)MODE|NETWORK)"
)
# Options that srun refuses beside some of the user's. --cpus-per-task would do for --whole, but not under
# --hint=nomultithread, where a job and its steps count CPUs differently.
_DEFAULTS = {"--whole": ("--exact", "--cpus-per-", "-c"), "--mem=0": ("--mem-per-",)}
_TRIES = 3


@dataclass(frozen=True)
class Steps:
    allocation: Allocation
    settings: Settings
    resources: Resources
    layout: StepLayout

    @classmethod
    def plan(cls, allocation: Allocation, settings: Settings, warn: Callable[[str], None]) -> "Steps":
        """Asks Slurm what the job has, and what the site allows."""
        if not shutil.which("srun"):
            raise UsageError(
                f"this is Slurm job {allocation.label}, but srun is not on PATH; "
                "add it, or set nodes.local=1 to use only this machine"
            )
        if allocation.components > 1:
            raise UsageError(
                f"job {allocation.label} is heterogeneous, and only the first of its {allocation.components} parts "
                "could train. Ask for all nodes in one request: leave out `:` and `#SBATCH hetjob`, and mix kinds "
                "of nodes with --constraint or --gpus"
            )
        resources, config = find_resources(allocation, settings, warn), {}
        if len(allocation.nodes) > 1:
            slurm = Slurm(settings.command_timeout, warn)
            try:
                config = slurm.insist(slurm.config, _TRIES)
            except SlurmError as error:
                warn(f"{error}; assuming that the site allows a job step for each node")
        layout = step_layout(config, len(allocation.nodes), os.environ.get("SLURM_NETWORK", ""))
        if layout.reason and len({node.gpus for node in resources.nodes.values()}) > 1:
            raise UsageError(
                f"{layout.reason}, so nodes must share job steps, and for that they need equal numbers of GPUs. "
                "Ask for them with sbatch --gpus-per-node=N"
            )
        return cls(allocation, settings, resources, layout)

    @property
    def user_chooses_gpus(self) -> bool:
        return any(word.startswith(("--gpus", "--gres", "-G")) for word in self.settings.srun_args)

    def groups(self, names: Sequence[str]) -> list[tuple[str, ...]]:
        """The nodes of each step, less those that had already gone down."""
        size, names = self.layout.nodes_per_step, [name for name in names if name in self.resources.nodes]
        return [tuple(names[first : first + size]) for first in range(0, len(names), size)]

    def command(self, nodes: Sequence[str], module: str) -> list[str]:
        """Runs one of our modules on these nodes, with their GPUs, inside the user's container if there is one."""
        python, *words = module_command(module)
        network = [f"--network={','.join(self.layout.network)}"] if self.layout.network else []
        options = ["--job-name=slurmflash", *self._gpus(nodes), *network, *self.settings.srun_args]
        return [*srun(nodes, *options), *self.settings.wrapper, self.settings.python or python, *words]

    def _gpus(self, nodes: Sequence[str]) -> list[str]:
        """A step must name its own count, or it inherits the request of the whole job.

        Only --gres without a type does that for every kind of request: with --gpus, Slurm 24.11 never starts the
        steps of the later nodes. Slurm 22.05 also holds the count against the job's other nodes, unless excluded.
        """
        count = self.resources.nodes[nodes[0]].gpus
        if not count or self.user_chooses_gpus:
            return []
        smaller = [name for name, node in self.resources.nodes.items() if node.gpus < count]
        gres = ",".join([f"gpu:{count}", *self.resources.other_gres])  # a step that names any inherits none
        return [f"--gres={gres}", *([f"--exclude={','.join(smaller)}"] if smaller else [])]


def find_resources(allocation: Allocation, settings: Settings, warn: Callable[[str], None]) -> Resources:
    slurm = Slurm(settings.command_timeout, warn)
    try:
        shown = slurm.insist(lambda: slurm.call("scontrol", "show", "job", allocation.label, "--details"), _TRIES)
        if (resources := Resources.parse(allocation, shown)).nodes:
            return resources
        why = "`scontrol show job --details` lists no node"
    except SlurmError as error:
        why = str(error)
    warn(f"{why}; assuming that every node has as many GPUs as this one")
    return Resources.estimate(allocation, os.environ)


def srun(nodes: Sequence[str], *options: str) -> list[str]:
    """One task on each of the nodes, with all of the job's CPUs and memory there."""
    return [
        "srun",
        f"--nodes={len(nodes)}",
        f"--ntasks={len(nodes)}",
        "--ntasks-per-node=1",
        f"--nodelist={','.join(nodes)}",
        *(ours for ours, rivals in _DEFAULTS.items() if not any(word.startswith(rivals) for word in options)),
        "--cpu-bind=none",
        "--overlap",
        *(["--no-kill", "--kill-on-bad-exit=0", "--wait=0"] if len(nodes) > 1 else []),
        "--export=ALL",
        "--input=none",
        "--mpi=none",
        *options,
    ]


def step_environment(env: Mapping[str, str]) -> dict[str, str]:
    """The environment for srun. A worker that runs out of memory must not take its agent with it."""
    return {name: value for name, value in env.items() if not _NOT_FOR_STEPS.fullmatch(name)} | {
        "SLURM_OOM_KILL_STEP": "0"
    }
