"""All that knows Slurm."""

import os

STARTED = b"slurmflash: the job step has started"


def announce_start() -> None:
    """Tells whoever ran srun that the step's command runs. srun's exit status cannot: its own failures give 1 too."""
    os.write(1, STARTED + b"\n")
