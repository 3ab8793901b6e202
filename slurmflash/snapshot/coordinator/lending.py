"""Serves the guests of a session: ranks that do not save, and further Checkpointers that only read."""

import threading
from collections.abc import Callable, Sequence

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.coordinator.recovery import Recovery
from slurmflash.snapshot.coordinator.start import Start
from slurmflash.snapshot.format.model import Rewind, Seal, SnapshotId, Source, Status
from slurmflash.snapshot.server.peers import QUICK_S, Peers
from slurmflash.store import Store

_TRIES = 20


class Lender:
    def __init__(
        self, peers: Peers, store: Store, settings: Ckpt, emit: Emit, tell: Callable[[Sequence[SnapshotId]], object]
    ) -> None:
        """`tell` has the shelves hold what is in `lent`."""
        self.lent: list[SnapshotId] = []  # once for each guest
        self._peers = peers
        self._store = store
        self._settings = settings
        self._emit = emit
        self._tell = tell
        self._lock = threading.Lock()  # so that a second guest finds what the first has downloaded

    def has_saves(self, status: Status) -> bool:
        return any(held.id.attempt == status.attempt for held in self._wholes(status))

    def hold(self, snapshot: SnapshotId) -> None:
        self.lent.append(snapshot)
        self._tell(())

    def give_back(self, snapshot: SnapshotId) -> None:
        if snapshot in self.lent:
            self.lent.remove(snapshot)
            self._tell(())

    def lend(self, status: Status, rewind: Rewind | None) -> Source | None:
        """It asks the shelves, as they have a save before the hub has heard of it."""
        recovery = Recovery(self._peers, self._store, self._settings, status.history, self._emit)
        with self._lock:
            for _ in range(_TRIES):
                taken: list[SnapshotId] = []

                def hold(snapshot: SnapshotId, taken: list[SnapshotId] = taken) -> None:
                    taken.append(snapshot)
                    self.hold(snapshot)

                try:
                    start = Start(self._store, self._settings, rewind, self._emit)
                    start.survey(self._wholes(status))
                    source = start.restore(recovery, status.attempt, hold)
                    # The savers go on, and may have written over it before it was held.
                    if not source or source.id in [held.id for held in self._wholes(status)]:
                        del taken[-1:]
                        return source
                finally:
                    for snapshot in taken:
                        self.give_back(snapshot)
        raise CheckpointError(f"the savers overwrote the newest step {_TRIES} times before it could be held")

    def _wholes(self, status: Status) -> list[plan.Held]:
        nodes = self._peers.world.nodes
        seals, _ = self._peers.each(nodes, "holdings", list[Seal], QUICK_S, url=self._settings.dir, snapshot=None)
        return [held for held in plan.gather(seals, status.history) if held.whole]
