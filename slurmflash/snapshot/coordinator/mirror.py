"""Keeps a recent whole snapshot on more than one node. It skips those that it has no time for."""

import threading
import time
from collections.abc import Callable

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import PeerError, SlurmflashError
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.coordinator.persister import holdings
from slurmflash.snapshot.format.model import Seal, SessionKey, SnapshotId
from slurmflash.snapshot.server.peers import Peers

_GAP_S = 0.2  # between rounds, so that very short steps do not keep the agents busy


class Mirror:
    def __init__(self, key: SessionKey, history: str, peers: Peers, settings: Ckpt, emit: Emit) -> None:
        self._key = key
        self._history = history
        self._peers = peers
        self._settings = settings
        self._emit = emit
        self._ring = plan.mirror_ring([node for node in peers.world.nodes if node.ranks])

    def start(
        self, take: Callable[[SnapshotId | None], SnapshotId | None], hold: Callable[[list[SnapshotId]], None]
    ) -> None:
        """`take` waits for the snapshot after a given one. `hold` says which alone must stay from then on."""

        def run() -> None:
            snapshot = None
            done: list[SnapshotId] = []
            while snapshot := take(snapshot):
                try:
                    began, was_covered = time.monotonic(), bool(done)
                    done = [snapshot] if self._copy(snapshot) else []
                    if done and not was_covered:  # from here on, a lost node costs only the mirror's lag
                        self._emit("mirrored", step=snapshot.step, seconds=time.monotonic() - began)
                except SlurmflashError as error:
                    if not isinstance(error, PeerError):  # whether a node is lost is for the agents to say
                        self._emit("mirror_failed", step=snapshot.step, error=str(error))
                hold(done)
                time.sleep(_GAP_S)

        threading.Thread(target=run, name="mirror", daemon=True).start()

    def _copy(self, snapshot: SnapshotId) -> bool:
        """False if a node has no room for its copy."""
        held = holdings(self._peers, self._settings.dir, self._history, snapshot)
        calls = {}
        for node, tasks in plan.mirrors(held, self._ring, self._settings.mirrors).items():
            files = tuple(file for file, _ in tasks)
            calls[node] = {
                "wanted": Seal(
                    history=held.history, id=held.id, about=held.about, groups=held.groups, files=files, offsets=()
                ),
                "holders": {file.name: holder for file, holder in tasks},
            }
        copied, errors = self._peers.each(
            calls, "mirror", bool, self._settings.timeout, url=self._settings.dir, key=self._key
        )
        for error in errors.values():
            raise error
        return all(copied.values())
