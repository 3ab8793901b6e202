"""Makes sure that an agent in a job step sees the job's folders. A container may start elsewhere, and lack mounts."""

import contextlib
import os
import re

from slurmflash.agent.job import Job
from slurmflash.errors import UsageError

_CHOOSES_FOLDER = re.compile(r"--(container-workdir|pwd|cwd|chdir|workdir)\b")
_REMEDY = "All nodes must share it, and a container must mount it (pyxis: --container-mounts, apptainer: --bind)"


def enter(job: Job) -> None:
    """Changes to the job's working folder, unless the user has chosen another for the container.

    Raises UsageError for a folder that is missing here. The agent would otherwise make one of its own, which no
    other node sees and which vanishes with the container.
    """
    config, script = job.config, job.command
    if not any(map(_CHOOSES_FOLDER.match, [*config.slurm.srun_args, *config.slurm.wrapper])):
        with contextlib.suppress(OSError):  # which matters only if the script is missing
            os.chdir(job.folder)
    for key, folder in (("run.dir", config.run.dir), ("ckpt.dir", config.ckpt.dir)):
        if os.path.isabs(folder) and not _exists(folder):
            raise UsageError(f"{key}={folder} cannot be seen here. {_REMEDY}")
    if script.kind == "script" and not _exists(os.path.abspath(script.target)):
        where = "" if os.path.isabs(script.target) else f" from {os.getcwd()}; the job's folder is {job.folder}"
        raise UsageError(f"the script {script.target} cannot be seen here{where}. {_REMEDY}")


def _exists(path: str) -> bool:
    """NFS may deny a new file for a while, but lists it at once."""
    parent, name = os.path.split(path)
    try:
        return os.path.exists(path) or name in os.listdir(parent)
    except FileNotFoundError:
        return not os.path.exists(parent) and _exists(parent)
    except OSError:
        return False
