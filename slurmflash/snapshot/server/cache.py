"""One node's side of a checkpoint folder: its slots, and the session that its workers are in."""

import contextlib
import threading
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, PeerError, SlurmflashError, Superseded
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator.cadence import Turn
from slurmflash.snapshot.coordinator.tracker import Report
from slurmflash.snapshot.format.model import Seal, SessionKey, SnapshotId, Status
from slurmflash.snapshot.memory.pool import Pool
from slurmflash.snapshot.server.peers import QUICK_S, Peers
from slurmflash.snapshot.server.sharing import Sharing
from slurmflash.store import Store

SETTINGS = "settings.json"
_PROBE_S = 5


@dataclass
class Session:
    key: SessionKey
    savers: Collection[int]  # those on this node
    sharing: Sharing
    status: Status | None = None
    outbox: list[Report] = field(default_factory=list)
    persists: set[int] = field(default_factory=set)  # serials that ranks here asked to persist
    parked: int | None = None  # the lowest serial at which a rank here has parked
    reporting: bool = False
    turn: Turn = field(default_factory=Turn)
    asking: threading.Lock = field(default_factory=threading.Lock)


class Shelf:
    def __init__(
        self, folder: Path, settings: Ckpt, store: Store, peers: Peers, emit: Emit, changed: Callable[[], None]
    ):
        folder.mkdir(exist_ok=True)
        self.pool = Pool(folder, settings, emit)
        self.store = store
        self.session: Session | None = None
        self.fetching = threading.Lock()
        self._folder = folder
        self._peers = peers
        self._changed = changed
        self._lock = self.pool.lock

    def survey(self, settings: Ckpt, key: SessionKey, savers: Collection[int]) -> list[Seal]:
        """Begins a session: from now on, nothing of an earlier one is obeyed."""
        with self._lock:
            if key.generation < self._peers.world.generation or (self.session and key < self.session.key):
                raise Superseded("a newer start of the workers has replaced this one")
            self.session = Session(key, savers, Sharing(savers))
            self.pool.settings = settings
            self.store.retry_for = settings.retry_for
            with self.pool.noting():
                (self._folder / SETTINGS).write_bytes(msgspec.json.encode(settings))
            self.pool.freeze()
            self._lock.notify_all()
            return self.pool.seals()

    def current(self, key: SessionKey) -> Session:
        session = self.session
        if session is None or session.key != key:
            raise Superseded(f"a newer Checkpointer for {self.store.root} has replaced this one")
        return session

    def obey(self, status: Status, asked: Sequence[SnapshotId]) -> list[SnapshotId]:
        """Those of `asked` that all savers here have. They are now held."""
        with self._lock:
            session = self.current(status.key)
            session.status = status
            session.persists = {serial for serial in session.persists if serial > status.settled}
            self.pool.obey(status, session.savers)
            self._lock.notify_all()
            sealed = {(s.id, s.rank) for s in self.pool.seals() if s.history == status.history}
            whole = [s for s in asked if all((s, rank) in sealed for rank in session.savers)]
        if session.parked is not None or status.over:
            self._changed()
        return [snapshot for snapshot in whole if snapshot.serial not in session.sharing.broken]

    def share(
        self, key: SessionKey, rank: int, serial: int, groups: Collection[str], patience: float
    ) -> dict[str, tuple[int, ...]]:
        with self._lock:
            sharing = self.current(key).sharing
            sharing.arrive(rank, serial, groups)
            self._lock.notify_all()
            self._lock.wait_for(lambda: sharing.informed(serial, groups), patience)
            return sharing.sharers(rank, serial, groups)

    def turn(self, key: SessionKey, call: int) -> Turn:
        """One rank asks the hub for all on this node."""
        session = self.current(key)
        self.check(key)
        with session.asking:
            if not session.turn.covers(call):
                hub = self._peers.world.nodes[0]
                session.turn = self._peers.call(hub, "turn", Turn, QUICK_S, url=self.store.root, key=key, call=call)
            return session.turn

    def await_turn(self, key: SessionKey, serial: int) -> bool:
        """Waits for the persists before this one. False if storage stays behind."""

        def clear(session: Session, status: Status) -> bool:
            return status.settled >= 0 and min(session.persists, default=serial) >= serial

        return self._await(key, clear, self.pool.settings.max_wait)

    def await_settled(self, key: SessionKey, serial: int) -> str:
        """Waits until all ranks have made a save and no persist up to it is pending; the last failure."""
        settings = self.pool.settings
        limit = settings.saver_timeout + 2 * settings.timeout
        if not self._await(key, lambda _, status: status.settled >= serial, limit):
            raise CheckpointError(f"waited {limit:g} s for the commits to {self.store.root}")
        return self.check(key).failure

    def check(self, key: SessionKey) -> Status:
        status = self.current(key).status
        assert status
        if status.problem:
            raise (PeerError if status.echo else CheckpointError)(status.problem)
        return status

    def report(self, key: SessionKey, report: Report) -> None:
        """Passes it on to the hub, without waiting."""
        with self._lock:
            session = self.current(key)
            if report.persist:
                session.persists.add(report.serial)
            nodes = self._peers.world.nodes
            if not nodes or nodes[0].name != self._peers.name:
                self._queue(session, report)
                return
        with contextlib.suppress(Superseded):  # the hub is in this process
            self._peers.call(nodes[0], "report", None, QUICK_S, url=self.store.root, key=key, reports=[report])

    def _queue(self, session: Session, report: Report) -> None:
        session.outbox.append(report)
        if not session.reporting:
            session.reporting = True
            threading.Thread(target=self._report, args=(session,), name="report", daemon=True).start()
        self._lock.notify_all()

    def _report(self, session: Session) -> None:
        while self.session is session:
            with self._lock:
                self._lock.wait_for(lambda: session.outbox or self.session is not session)
                reports = session.outbox.copy()
            try:
                if reports and self._peers.world.generation == session.key.generation:
                    self._to_hub(session.key, reports)
                del session.outbox[: len(reports)]
            except SlurmflashError:
                time.sleep(1)  # a worker that waits for the hub finds out for itself

    def hub_answers(self, key: SessionKey) -> bool:
        try:
            self._to_hub(key, [])
        except SlurmflashError:
            return False
        return True

    def _to_hub(self, key: SessionKey, reports: list[Report]) -> None:
        hub = self._peers.world.nodes[0]
        self._peers.call(hub, "report", None, QUICK_S, url=self.store.root, key=key, reports=reports)

    def _await(self, key: SessionKey, done: Callable[[Session, Status], bool], limit: float) -> bool:
        deadline = time.monotonic() + limit
        while True:
            with self._lock:
                pause = min(_PROBE_S, deadline - time.monotonic())
                if self._lock.wait_for(lambda: done(self.current(key), self.check(key)), max(pause, 0)):
                    return True
            if time.monotonic() >= deadline:
                return False
            self._to_hub(key, [])  # raises if the hub's node has died
