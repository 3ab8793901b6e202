"""Keeps a recent whole snapshot on more than one node. It skips those that it has no time for."""

from collections.abc import Callable

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import PeerError, SlurmflashError
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.coordinator.messages import MirrorFiles
from slurmflash.snapshot.coordinator.persister import locate
from slurmflash.snapshot.coordinator.tasks import Scheduler, Task, Until
from slurmflash.snapshot.format.model import Seal, SessionKey, SnapshotId

_GAP_S = 0.2  # between rounds, so that very short steps do not keep the agents busy


class Mirror:
    def __init__(self, tasks: Scheduler, settings: Ckpt, key: SessionKey, changed: Callable[[], None]) -> None:
        """`changed` is called when a snapshot has left `held`."""
        self.held: list[SnapshotId] = []  # the last one that was copied, and the one in progress
        self._tasks = tasks
        self._settings = settings
        self._key = key
        self._changed = changed
        self._ring = plan.mirror_ring([node for node in tasks.world.nodes if node.ranks])

    def run(self, history: str, newest: Callable[[], SnapshotId | None]) -> Task[None]:
        tasks, snapshot = self._tasks, None
        while self._settings.mirrors and len(self._ring) > 1:
            yield Until(lambda: newest() not in (None, snapshot))  # noqa: B023
            snapshot, done, began = newest(), self.held, tasks.now
            assert snapshot
            self.held = [*done, snapshot]  # the nodes learn this no later than its release
            try:
                copied = yield from self._copy(history, snapshot)
                if copied and not done:  # from here on, a lost node costs only the mirror's lag
                    tasks.emit("mirrored", step=snapshot.step, seconds=tasks.now - began)
                done = [snapshot] if copied else []
            except SlurmflashError as error:
                if not isinstance(error, PeerError):  # whether a node is lost is for the agents to say
                    tasks.emit("mirror_failed", step=snapshot.step, error=str(error))
            self.held = done
            self._changed()
            yield Until(lambda: False, _GAP_S)

    def _copy(self, history: str, snapshot: SnapshotId) -> Task[bool]:
        """False if a node has no room for its copy."""
        held = yield from locate(self._tasks, self._settings.dir, history, snapshot)
        requests = {}
        for node, copies in plan.mirrors(held, self._ring, self._settings.mirrors).items():
            files, holders = tuple(file for file, _ in copies), {file.name: holder for file, holder in copies}
            wanted = Seal(history=history, id=snapshot, about=held.about, groups=held.groups, files=files, offsets=())
            requests[node] = MirrorFiles(self._settings.dir, self._key, wanted, holders)
        copied, errors = yield from self._tasks.call(requests, self._settings.timeout)
        for error in errors.values():
            raise error
        return all(copied.values())
