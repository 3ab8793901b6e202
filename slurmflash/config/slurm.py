"""The `slurm.*` settings."""

from dataclasses import dataclass

from slurmflash.config.declare import duration, setting


@dataclass(kw_only=True)
class SlurmSettings:
    srun_args: list[str] = setting(
        [], "More options for each agent's `srun`, such as `--container-image=...`.", words=True
    )
    wrapper: list[str] = setting(
        [], "A command that each agent is run by, such as `'apptainer exec --nv image.sif'`.", words=True
    )
    python: str = setting("", "The agents' Python, where a container has its own. Default: the batch script's.")
    margin: float | None = setting(
        None,
        "Time to leave before the time limit, beyond what the last save and commit are expected to take. "
        "Default: 60 s, or a quarter of a shorter limit.",
        duration=True,
        least=0,
    )
    max_requeues: int = setting(
        50, "How often a job may ask for another allocation; 0 for never. Preemptions do not count.", least=0
    )
    max_idle: int = setting(3, "Allocations in a row without progress, after which it asks for no other.", least=1)
    remember_for: float = setting(
        86400.0, "How long a faulty or slow node is kept out of your jobs; 0 to remember none.", duration=True, least=0
    )
    nodes_dir: str = setting(
        "", "Where bad nodes are remembered. Default: `slurmflash/nodes` in `$XDG_STATE_HOME` or `~/.local/state`."
    )
    poll: float = duration(120, "How often Slurm is asked whether the job's time limit has changed.")
    command_timeout: float = duration(30, "How long one call of `scontrol`, `sinfo`, `scancel` or `sbatch` may take.")
