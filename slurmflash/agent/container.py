"""Makes sure that an agent in a job step reaches the job's files. A container may start elsewhere, or lack mounts."""

import contextlib
import os
import re

from slurmflash.agent.job import Job
from slurmflash.errors import StoreError, UsageError
from slurmflash.store import is_url, open_store

_CHOOSES_FOLDER = re.compile(r"--(container-workdir|pwd|cwd|chdir|workdir)\b")
_RETRY_S = 10
_REMEDY = "All nodes must share it, and a container must mount it (pyxis: --container-mounts, apptainer: --bind)"


def enter_folder(job: Job) -> None:
    """Changes to the job's working folder, unless the user has chosen another for the container."""
    if not any(map(_CHOOSES_FOLDER.match, [*job.config.slurm.srun_args, *job.config.slurm.wrapper])):
        with contextlib.suppress(OSError):  # which matters only if the script is missing
            os.chdir(job.folder)


def check_access(job: Job) -> None:
    """Raises UsageError for what the launcher could reach, but this agent cannot.

    The agent would otherwise make a missing folder anew, where no other node sees it and it ends with the container.
    """
    config, script = job.config, job.command
    for key, place in (("run.dir", config.run.dir), ("ckpt.dir", config.ckpt.dir)):
        if not is_url(place) and not _exists(place):
            raise UsageError(f"{key}={place} cannot be seen here. {_REMEDY}")
        if is_url(place) and (config.slurm.wrapper or config.slurm.srun_args):
            try:
                open_store(place, retry_for=_RETRY_S, request_timeout=_RETRY_S).get(".probe")
            except StoreError as error:
                remedy = "A container needs the same credentials, certificates and network as the batch script"
                raise UsageError(f"{key}={place} cannot be reached from here: {error}. {remedy}") from None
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
