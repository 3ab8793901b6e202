"""Keeps the tasks of a job array out of each other's state."""

from slurmflash.config.schema import Config
from slurmflash.errors import UsageError
from slurmflash.store import open_store

_PER_TASK = ("run.dir=", "run.name=", "run.done_file=", "ckpt.dir=", "ckpt.archive=", "ckpt.s3.prefix=", "log.dir=")


def for_task(settings: list[str], task: str) -> list[str]:
    """As in sbatch's file names, `%a` stands for the task's number."""
    return [word.replace("%a", task) if task and word.startswith(_PER_TASK) else word for word in settings]


def claim(config: Config, array: str, task: str) -> None:
    """Tasks that run one after the other would otherwise resume each other's runs."""
    folders = {"run.dir": config.run.dir}
    if not config.ckpt.dir.startswith(config.run.dir + "/"):
        folders["ckpt.dir"] = config.ckpt.dir
    for key, url in folders.items():
        if not open_store(url).create(f".array-{array}", f"{task}\n".encode()):
            raise UsageError(
                f"{key}={url} belongs to another task of job array {array}; "
                f"give each its own with %a, as in {key}={url}-%a"
            )
