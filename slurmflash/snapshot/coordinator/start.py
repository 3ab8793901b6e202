"""Where a session starts: the newest snapshot that is not void, or the one that the workers ask for."""

from collections.abc import Callable

from msgspec.structs import replace

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator.plan import Held
from slurmflash.snapshot.coordinator.recovery import Recovery, take_stock
from slurmflash.snapshot.format.model import Rewind, SnapshotId, Source
from slurmflash.snapshot.storage import rollbacks
from slurmflash.snapshot.storage.catalog import Listing
from slurmflash.snapshot.storage.rollbacks import Rollback, Void
from slurmflash.store import Store


class Start:
    def __init__(self, store: Store, settings: Ckpt, rewind: Rewind | None, emit: Emit) -> None:
        self.listing = Listing([], [])
        self._store = store
        self._settings = settings
        self._rewind = rewind
        self._emit = emit
        self._wholes: list[Held] = []
        self._partial: list[Held] = []
        self._rollbacks: dict[Void, Rollback] = {}

    def survey(self, in_memory: list[Held]) -> None:
        """`in_memory` is oldest first."""
        wholes = [held for held in in_memory if held.whole]
        self.listing = take_stock(self._store, [held.id for held in wholes])
        # If its commit has gone, the user has deleted it, and wants no more of it.
        self._wholes = [h for h in wholes if not h.stored or any(h.id <= record for record in self.listing.records)]
        self._partial = [held for held in in_memory if held.persist and not held.whole]
        self._rollbacks = rollbacks.read(self._store, self.listing.voids)
        rewind = self._rewind
        if rewind and rewind.kind == "resume" and any(r.request == rewind.target for r in self._rollbacks.values()):
            self._emit("note", f"ckpt.resume_from={rewind.target} has been done before, so the newest step is used")
            self._rewind = None

    @property
    def rewinding(self) -> bool:
        """Whether snapshots are about to become void."""
        return self._rewind is not None and self._rewind.kind != "read"

    @property
    def memory(self) -> Held | None:
        return next((held for held in reversed(self._wholes) if not self.listing.void(held.id)), None)

    @property
    def owed(self) -> list[SnapshotId]:
        """Persists that earlier workers asked for, and did not get."""
        return [held.id for held in self._wholes if held.persist and self.uncommitted(held.id)]

    @property
    def dropped(self) -> Held | None:
        """A persist that some ranks asked for, in an attempt of which no save was ever whole."""
        known = [*self.listing.records, *(held.id for held in self._wholes)]
        return next((h for h in self._partial[-1:] if all(h.id.attempt > other.attempt for other in known)), None)

    def uncommitted(self, snapshot: SnapshotId) -> bool:
        return not self.listing.void(snapshot) and all(snapshot > commit for commit in self.listing.commits)

    def warn_if_behind(self, step: int) -> None:
        """For workers that save without having loaded."""
        if (highest := max((commit.step for commit in self.listing.commits), default=0)) > step:
            self._emit(
                "warning",
                f"step {step} was saved without a load, but {self._store.root} has commits up to step {highest}. "
                "A restart now resumes this run, and they are retired as it passes them; did you mean to resume?",
            )

    def restore(self, recovery: Recovery, attempt: int, hold: Callable[[SnapshotId], None]) -> Source | None:
        """Nothing becomes void until the snapshot to go back to is in memory, and has been checked."""
        rewind, memory, commits = self._rewind, self.memory, self.listing.commits
        reached = max([*commits, *([memory.id] if memory else [])], default=None)
        if rewind:
            if rewind.kind == "rollback" and self._count >= self._settings.max_rollbacks:
                raise CheckpointError(
                    f"{self._store.root} has been rolled back {self._count} times, the limit (ckpt.max_rollbacks)"
                )
            fit = rollbacks.candidates(rewind, memory.id if memory else None, commits, self.listing.pins)
            memory, commits = memory if memory and memory.id in fit else None, [c for c in commits if c in fit]
        source = recovery.restore(memory, commits, hold, newest=rewind is None)
        if not source or not reached:
            return source
        if rewind and self.rewinding:
            request = rewind.target if rewind.kind == "resume" else ""
            self._abandon(Void(attempt, source.id), max(reached.step, rewind.reached), request)
        last = max(self._rollbacks, default=None)
        abandoned = self._rollbacks[last].abandoned if last and last.to == source.id else None
        return replace(source, abandoned=abandoned, rollbacks=self._count)

    @property
    def _count(self) -> int:
        return sum(not rollback.request for rollback in self._rollbacks.values())

    def _abandon(self, void: Void, reached: int, request: str) -> None:
        rollback = Rollback(abandoned=reached, request=request)
        rollbacks.write(self._store, void, rollback)
        self._rollbacks[void], self._rewind = rollback, None
        old = self.listing
        self.listing = Listing(old.records, old.persists, old.pin_marks, [*old.voids, void])
        text = f"went back from step {reached} to step {void.to.step}; the steps in between are abandoned"
        self._emit("rollback", text, step=void.to.step, abandoned=reached)
