"""What every adapter does at start-up, so that nothing is found out at the first save."""

import functools
import os
import re
import warnings
from collections.abc import Mapping
from importlib import metadata

from slurmflash.ckpt.settings import inherited
from slurmflash.config.values import location
from slurmflash.errors import UsageError
from slurmflash.store import is_url


@functools.cache
def check_version(package: str, tested: tuple[str, ...]) -> None:
    """Warns, once in a job, unless the installed version is one of these, or begins with one and a dot."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        version = "of an unknown version"
    if not any(f"{version}.".startswith(f"{known}.") for known in tested) and os.environ.get("RANK", "0") == "0":
        warnings.warn(
            f"slurmflash has not been tested with {package} {version}, only with {', '.join(tested)}; "
            "try a kill and a resume before a long run",
            stacklevel=3,
        )


def require(owner: object, framework: str, *hooks: str) -> None:
    if missing := [hook for hook in hooks if not hasattr(owner, hook)]:
        name = getattr(owner, "__name__", type(owner).__name__)
        raise UsageError(f"slurmflash needs {name}.{missing[0]}, which this version of {framework} lacks")


def refuse(framework: str, options: Mapping[str, object]) -> None:
    """Names the options that are on."""
    if on := [name for name, value in options.items() if value]:
        raise UsageError(f"slurmflash does not support {framework} with {', or with '.join(on)}")


def root(folder: str | os.PathLike[str]) -> str:
    return location("the checkpoint folder", os.fspath(folder))


def inside(folder: str, path: str | os.PathLike[str]) -> str | None:
    """`path` as seen from a `root`: "" for that itself, and None if it is elsewhere."""
    whole = root(path)
    return whole[len(folder) + 1 :] if f"{whole}/".startswith(f"{folder}/") else None


def last_number(name: str) -> int:
    """That with which a checkpoint's name ends, or -1."""
    match = re.search(r"\d{1,18}\Z", name, re.ASCII)
    return int(match[0]) if match else -1


def folder(given: str | os.PathLike[str] | None, own: str | os.PathLike[str]) -> str:
    """Where checkpoints go: as given, else to the job's bucket if it has one, else to the framework's own folder."""
    job = inherited().dir
    return os.fspath(given) if given is not None else job if is_url(job) else os.fspath(own)
