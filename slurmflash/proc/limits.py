"""The limit of open files. Our own processes need more as a job grows; the user's programs keep the user's limit."""

import resource

_SOFT, _HARD = resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_file_limit() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (_HARD, _HARD))


def restore_file_limit() -> None:
    """A `preexec_fn` for a child that runs the user's code, or passes its limits on to some, as srun and sbatch do."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (_SOFT, _HARD))
