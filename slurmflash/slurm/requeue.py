"""Whether a job goes on in another allocation, and without which nodes. Pure: no file, process or clock."""

from collections.abc import Collection, Iterable
from enum import Enum, auto

from msgspec.structs import replace

from slurmflash.config.slurm import SlurmSettings as Settings
from slurmflash.slurm.commands import JobInfo
from slurmflash.store.records import Record


class History(Record, frozen=True, kw_only=True):
    """Of one submission, over all its allocations."""

    requeues: int = 0  # that it asked for
    idle: int = 0  # allocations in a row without progress
    best_step: int | None = None
    excluded: tuple[str, ...] = ()  # by us, and not by the user


class Fate(Enum):
    ENDS = auto()
    CANCELLED = auto()
    REQUEUED = auto()  # by Slurm, or by an earlier try of ours
    PREEMPTED = auto()  # goes on, at no cost to the budget
    GOES_ON = auto()


def fate(info: JobInfo, turn: int, *, resumable: bool, signalled: bool) -> Fate:
    """SIGTERM looks the same for scancel, preemption and the time limit, so only Slurm can tell them apart."""
    if info.requeues > turn or info.state in ("PENDING", "REQUEUED"):
        return Fate.REQUEUED
    if info.timed_out:
        return Fate.GOES_ON if resumable or signalled else Fate.ENDS
    if info.state != "RUNNING":  # `scontrol requeue` would bring even a cancelled job back
        return Fate.CANCELLED
    if signalled:
        return Fate.PREEMPTED if info.preempted else Fate.CANCELLED
    return Fate.GOES_ON if resumable else Fate.ENDS


def account(history: History, step: int | None, *, trusted: bool) -> History:
    """After one more allocation, which saved up to `step`. A `trusted` script keeps its own checkpoints."""
    higher = step is not None and (history.best_step is None or step > history.best_step)
    return replace(
        history,
        requeues=history.requeues + 1,
        idle=0 if higher or trusted else history.idle + 1,
        best_step=step if higher else history.best_step,
    )


def objection(history: History, settings: Settings) -> str:
    if history.requeues > settings.max_requeues:
        return f"it has used its {settings.max_requeues} requeues (slurm.max_requeues)"
    if history.idle >= settings.max_idle:
        return (
            f"it saved no new step in {history.idle} allocations in a row (slurm.max_idle). "
            "If the script keeps its own checkpoints, set run.done_file or worker.resume_args"
        )
    return ""


def affordable(wanted: Iterable[str], usable: Collection[str], required: Collection[str], needed: int) -> list[str]:
    """As many of the nodes, in their order, as can be excluded without leaving the job pending for ever."""
    possible = [name for name in dict.fromkeys(wanted) if name in usable and name not in required]
    return possible[: max(0, len(usable) - needed)]
