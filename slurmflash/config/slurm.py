"""The `slurm.*` settings."""

from dataclasses import dataclass

from slurmflash.config.declare import setting


@dataclass(kw_only=True)
class Slurm:
    srun_args: list[str] = setting([], "More options for each node's `srun`.", words=True)
