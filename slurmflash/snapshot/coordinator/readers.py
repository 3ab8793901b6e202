"""Finds and holds snapshots for those who only read: ranks that do not save, and further Checkpointers."""

from collections.abc import Callable

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.coordinator.messages import ListSeals
from slurmflash.snapshot.coordinator.restore import RestorePlanner
from slurmflash.snapshot.coordinator.tasks import Scheduler, Task, Until
from slurmflash.snapshot.format.model import Rewind, SessionStatus, SnapshotId, Source

_TRIES = 20


class Readers:
    def __init__(
        self, tasks: Scheduler, settings: Ckpt, changed: Callable[[], None], announce: Callable[[], Task[None]]
    ) -> None:
        """`changed` has the nodes told of `held`, and `announce` also waits for that."""
        self.held: list[SnapshotId] = []  # once for each reader
        self._tasks = tasks
        self._settings = settings
        self._changed = changed
        self._announce = announce
        self._busy = False  # one at a time, so that a second reader finds what the first has downloaded

    def release(self, snapshot: SnapshotId) -> None:
        if snapshot in self.held:
            self.held.remove(snapshot)
            self._changed()

    def borrow(
        self, status: SessionStatus, rewind: Rewind | None, base: Callable[[], Task[Source | None]]
    ) -> Task[Source | None]:
        """The newest snapshot by now, or the one asked for. `base` finds the one that the savers began with."""
        taken: list[SnapshotId] = []

        def hold(snapshot: SnapshotId) -> Task[None]:
            taken.append(snapshot)
            self.held.append(snapshot)
            return self._announce()

        yield Until(lambda: not self._busy)
        self._busy = True
        try:
            for _ in range(_TRIES):
                wholes = yield from self._wholes(status)
                if from_base := not rewind and all(held.id.attempt != status.attempt for held in wholes):
                    if source := (yield from base()):
                        yield from hold(source.id)
                else:
                    planner = RestorePlanner(self._tasks, self._settings, rewind)
                    yield from planner.survey(wholes)
                    source = yield from planner.restore(status, hold)
                # The savers go on, and may have written over it before it was held.
                now = [held.id for held in (yield from self._wholes(status))]
                saved = any(snapshot.attempt == status.attempt for snapshot in now)
                if not saved if from_base else (not source or source.id in now):
                    del taken[-1:]
                    return source
        finally:
            self._busy = False
            for snapshot in taken:
                self.release(snapshot)
        raise CheckpointError(f"the savers overwrote the newest step {_TRIES} times before it could be held")

    def _wholes(self, status: SessionStatus) -> Task[list[plan.Held]]:
        """It asks the nodes, as they have a save before the coordinator has heard of it."""
        seals, _ = yield from self._tasks.ask(self._tasks.answering(), ListSeals(self._settings.dir, None))
        return [held for held in plan.gather(seals, status.history) if held.whole]
