"""Coordinates one session: from the workers' opening of a checkpoint folder until they end.

Rules:

- A snapshot counts as whole only after every shelf has confirmed that it holds it. Only then is the one
  before it released, so a whole snapshot is always in memory.
- Shelves get the entire `Status` each time, so a lost or repeated message does no harm.
- After the opening, only persisting touches storage. Saves to memory go on while storage is away.
"""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, SlurmflashError
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.coordinator.cadence import Cadence, Turn
from slurmflash.snapshot.coordinator.lending import Lender
from slurmflash.snapshot.coordinator.mirror import Mirror
from slurmflash.snapshot.coordinator.persister import Persister, holdings
from slurmflash.snapshot.coordinator.recovery import Recovery
from slurmflash.snapshot.coordinator.start import Start
from slurmflash.snapshot.coordinator.tracker import Ledger, Report, Round, never_whole
from slurmflash.snapshot.format.model import Node, Rewind, Seal, SessionKey, SnapshotId, Source, Status
from slurmflash.snapshot.server.peers import QUICK_S, Peers
from slurmflash.snapshot.storage import attempts, retention
from slurmflash.store import Store

_TICK_S = 1
_HEAD_START_S = 1  # restarted workers get the CPU before the persist of what they resume from


class Hub:
    def __init__(
        self,
        key: SessionKey,
        savers: tuple[int, ...],
        rewind: Rewind | None,
        peers: Peers,
        store: Store,
        persister: Persister,
        emit: Emit,
    ) -> None:
        self.key = key
        self.savers = savers
        self.rewind = rewind
        self._peers = peers
        self._store = store
        self._persister = persister
        self._settings: Ckpt = persister.settings
        self._emit = emit
        self._world = peers.world
        self._ledger = Ledger(savers)
        self._cadence = Cadence(self._settings.every, self._settings.persist_every)
        self._lock = threading.Condition()  # guards the ledger, the cadence and the rounds
        self._talking = threading.RLock()  # guards the rest, and keeps statuses in order
        self._restoring = threading.Lock()
        self._rounds: list[Round] = []
        self._dirty = False
        self._stopped = False
        self._status: Status | None = None
        self._sent: Status | None = None
        self._nodes: list[Node] = list(self._world.nodes)
        self._start = Start(store, self._settings, rewind, emit)
        self._source: list[Source | CheckpointError | None] = []
        self.lender = Lender(peers, store, self._settings, emit, self._tell)
        self._unpersisted: SnapshotId | None = None  # what the workers resume from
        self._measured = False
        self._bases: list[SnapshotId] = []  # what this session may resume from
        self._whole: SnapshotId | None = None
        self._mirrored: list[SnapshotId] = []  # the last one finished, and the one in progress
        self._denied = ""

    def open(self) -> Status:
        """Takes stock of memory and storage, numbers the attempt, and persists what was left unpersisted."""
        with self._talking:
            if self._status is None:
                self._open()
            assert self._status
            return self._status

    def source(self) -> Source | None:
        status = self.open()
        with self._restoring:
            if not self._source:
                recovery = Recovery(self._peers, self._store, self._settings, status.history, self._emit)
                rewinding = self._start.rewinding
                try:
                    self._source.append(self._start.restore(recovery, status.attempt, self._hold_base))
                except CheckpointError as error:  # the other ranks need not find it out again
                    self._source.append(error)
                if rewinding and not self._start.rewinding:
                    with self._talking:
                        self._begin(status.history)
                        self._tell()
        if isinstance(source := self._source[0], CheckpointError):
            raise CheckpointError(str(source))
        return source

    def lend(self, rewind: Rewind | None) -> Source | None:
        """For a guest: the newest snapshot by now, or the one it asks for. It stays until it is given back."""
        status = self.open()
        if not rewind and not self.lender.has_saves(status):
            if source := self.source():  # the one that the savers begin with
                self.lender.hold(source.id)
            if not self.lender.has_saves(status):
                return source
            if source:
                self.lender.give_back(source.id)
        return self.lender.lend(status, rewind)

    def turn(self, call: int, *, urgent: bool) -> Turn:
        busy = bool(self._persister.pending)
        with self._lock:
            return self._cadence.turn(call, time.monotonic(), storage_busy=busy, urgent=urgent)

    def report(self, reports: Sequence[Report]) -> None:
        with self._lock:
            self._rounds += filter(None, [self._ledger.record(report, time.monotonic()) for report in reports])
            if self._rounds or self._ledger.troubled:
                self._wake()

    def flush(self) -> str:
        """Persists the newest whole snapshot, and waits. Returns what went wrong."""
        with self._talking:
            status = self.open()
            if self._whole and self._start.uncommitted(self._whole):
                self._persister.add(status.history, self._whole)
            if not self.savers and (held := self._start.dropped):
                if missing := sorted(
                    set(held.about.ranks) - {f.rank for f in held.files.values() if f.group == "index"}
                ):
                    self._persister.fail(held.id, never_whole(held.id.step, missing))
        with contextlib.suppress(SlurmflashError):  # nodes stay for as long as they know a persist to be pending
            self._tell()
        failure = self._persister.drain()
        if not self.savers:  # else `_run` tells them
            with contextlib.suppress(SlurmflashError):
                self._tell()
        return failure

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def _wake(self) -> None:
        with self._lock:
            self._dirty = True
            self._lock.notify_all()

    def _open(self) -> None:
        seals, errors = self._peers.each(
            self._nodes, "survey", list[Seal], QUICK_S, settings=self._settings, key=self.key, savers=self.savers
        )
        self._tolerate(errors)
        attempt, self._denied = attempts.begin(self._store, self._world.attempt if self.savers else None)
        self._start.survey(plan.gather(seals, attempt.history))
        self._persister.changed = self._wake
        self._begin(attempt.history)
        self._bases = [*filter(None, [self._whole])]
        self._status = Status(key=self.key, attempt=attempt.number, history=attempt.history, problem=self._denied)
        self._tell()
        if self.savers:
            threading.Thread(target=self._run, name="hub", daemon=True).start()
            if self._settings.mirrors and sum(bool(node.ranks) for node in self._nodes) > 1:
                copier = Mirror(self.key, attempt.history, self._peers, self._settings, self._emit)
                copier.start(self._next_to_mirror, self._hold_mirrored)

    def _begin(self, history: str) -> None:
        start = self._start
        self._whole = start.memory.id if start.memory else None
        # Before a rewind nothing is persisted: that commit would be void, and might retire the step asked for.
        owed = [] if start.rewinding else start.owed
        self._persister.drop(unless=lambda snapshot: snapshot in owed)
        for snapshot in owed:
            self._persister.add(history, snapshot)
        if self._whole and start.uncommitted(self._whole) and not start.rewinding:
            self._unpersisted = self._whole

    def _tolerate(self, errors: dict[Node, SlurmflashError]) -> None:
        """A node without workers only lends its memory, and may be gone."""
        self._nodes = [node for node in self._nodes if node.ranks or node not in errors]
        for node, error in errors.items():
            if node.ranks:
                raise error

    def _hold_base(self, snapshot: SnapshotId) -> None:
        with self._talking:
            self._bases = [*([self._start.memory.id] if self._start.memory else []), snapshot]
            self._tell()

    def _tell(self, asked: Sequence[SnapshotId] = (), **changes: Any) -> set[SnapshotId]:
        """Sends the status, if there is news. Returns those of `asked` that every shelf has."""
        with self._talking:
            assert self._status
            status = replace(self._status, **changes)
            pending = self._persister.pending
            waiting = [s.serial - 1 if s.attempt == status.attempt else -1 for s in pending]
            self._status = replace(
                status,
                holds=(*asked, *self._bases, *filter(None, [self._whole]), *pending, *self.lender.lent),
                mirror_holds=tuple(self._mirrored),
                settled=min([status.seen, *waiting]),
                failure=self._persister.failure,
            )
            if self._status == self._sent:
                return set()
            self._sent = None
            answers, errors = self._peers.each(
                self._nodes, "obey", set[SnapshotId], QUICK_S, url=self._settings.dir, status=self._status, asked=asked
            )
            self._tolerate(errors)
            self._sent = self._status
            if not self._bases:  # the spares' memory is of no more use
                self._nodes = [node for node in self._nodes if node.ranks]
            return set(asked).intersection(*answers.values())

    def _run(self) -> None:
        began = reached = time.monotonic()
        rounds: list[Round] = []
        while not self._stopped:
            with self._lock:
                self._lock.wait_for(lambda: self._dirty, _TICK_S)
                rounds, self._rounds, self._dirty = rounds + self._rounds, [], False
                problem, echo = self._ledger.problem(time.monotonic(), self._settings.saver_timeout)
                deserted = self._ledger.deserted and not self._world.managed
            try:
                with self._talking:
                    assert self._status
                    if self._unpersisted and (rounds or time.monotonic() - began > _HEAD_START_S):
                        self._persister.add(self._status.history, self._unpersisted)
                        self._unpersisted = None
                    changes = self._confirm(rounds) if rounds else {}
                    rounds = []
                    self._tell(problem=self._denied or problem, echo=echo, **changes)
                reached = time.monotonic()
                if deserted:
                    self.flush()
                    self._tell(over=True)
                    return
            except SlurmflashError as error:
                if not self._stopped and (deserted or time.monotonic() - reached > self._settings.saver_timeout):
                    self._give_up(error, over=deserted)
                    return

    def _give_up(self, error: SlurmflashError, *, over: bool) -> None:
        try:
            self._tell(problem=str(error), echo=True, over=over)
        except SlurmflashError:
            self._emit("warning", f"saves can no longer be confirmed: {error}")

    def _confirm(self, rounds: list[Round]) -> dict[str, Any]:
        assert self._status
        ids = [SnapshotId(self._status.attempt, done.serial, done.step) for done in rounds]
        self._sent = None
        held = self._tell(ids)
        for snapshot, done in zip(ids, rounds, strict=True):
            if done.persist and snapshot in held:
                self._persister.add(self._status.history, snapshot)
            elif done.persist:
                self._persister.fail(snapshot, "a rank had given it up, or left out state that it shared")
            if done.persist:
                self._cadence.persist_unconfirmed = False
        if not held:
            return {"seen": ids[-1].serial}
        self._whole, self._bases = max(held), []
        if not self._measured:
            self._measured = True
            if not self._source:
                self._start.warn_if_behind(self._whole.step)
            self.lender.hold(self._whole)
            threading.Thread(target=self._check_fit, args=(self._status.history, self._whole), daemon=True).start()
        with self._lock:
            self._lock.notify_all()
        return {"seen": ids[-1].serial, "whole": self._whole.serial}

    def _check_fit(self, history: str, snapshot: SnapshotId) -> None:
        with contextlib.suppress(SlurmflashError):
            try:
                size = sum(f.size for f in holdings(self._peers, self._settings.dir, history, snapshot).files.values())
            finally:
                self.lender.give_back(snapshot)
            if text := retention.shortage(self._store, self._settings, size, len(self._start.listing.commits)):
                self._emit("warning", text)

    def _next_to_mirror(self, tried: SnapshotId | None) -> SnapshotId | None:
        """Waits for a whole snapshot other than that one, and holds it. None at the session's end."""
        with self._lock:
            self._lock.wait_for(lambda: self._stopped or (self._whole != tried and not self._bases))
        with self._talking:
            if self._stopped or not self._whole:
                return None
            self._mirrored = [*self._mirrored, self._whole]  # the shelves learn this no later than its release
            return self._whole

    def _hold_mirrored(self, snapshots: list[SnapshotId]) -> None:
        with self._talking:
            self._mirrored = snapshots
        self._wake()
