"""Coordinates one session: from the workers' opening of a checkpoint folder until they end.

Rules:

- A snapshot counts as whole only after every shelf has confirmed that it holds it. Only then is the one
  before it released, so a whole snapshot is always in memory.
- Shelves get the entire `Status` each time, so a lost or repeated message does no harm.
- After the opening, only persisting touches storage. Saves to memory go on while storage is away.
"""

import secrets
import threading
import time
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import SlurmflashError, StoreDenied
from slurmflash.events import Emit
from slurmflash.snapshot import attempts, catalog, plan
from slurmflash.snapshot.ledger import Ledger, Report, Round
from slurmflash.snapshot.mirror import Mirror
from slurmflash.snapshot.model import Node, Seal, SessionKey, SnapshotId, Source, Status
from slurmflash.snapshot.peers import QUICK_S, Peers
from slurmflash.snapshot.persister import Persister
from slurmflash.snapshot.recovery import Recovery, find_commits
from slurmflash.store import Store

_TICK_S = 1
_HEAD_START_S = 1  # restarted workers get the CPU before the persist of what they resume from


class Hub:
    def __init__(
        self,
        key: SessionKey,
        savers: tuple[int, ...],
        peers: Peers,
        store: Store,
        persister: Persister,
        emit: Emit,
    ) -> None:
        self.key = key
        self.savers = savers
        self._peers = peers
        self._store = store
        self._persister = persister
        self._settings: Ckpt = persister.settings
        self._emit = emit
        self._world = peers.world
        self._ledger = Ledger(savers)
        self._lock = threading.Condition()  # guards the ledger and the rounds
        self._talking = threading.RLock()  # guards the rest, and keeps statuses in order
        self._restoring = threading.Lock()
        self._rounds: list[Round] = []
        self._dirty = False
        self._stopped = False
        self._status: Status | None = None
        self._sent: Status | None = None
        self._nodes: list[Node] = list(self._world.nodes)
        self._memory: plan.Held | None = None
        self._commits: list[SnapshotId] = []
        self._source: list[Source | None] = []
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
        history = self.open().history
        with self._restoring:
            if not self._source:
                recovery = Recovery(self._peers, self._store, self._settings, history, self._emit)
                self._source.append(recovery.restore(self._memory, self._commits, self._hold_base))
            return self._source[0]

    def report(self, reports: Sequence[Report]) -> None:
        with self._lock:
            self._rounds += filter(None, [self._ledger.record(report, time.monotonic()) for report in reports])
        self._wake()

    def flush(self) -> str:
        """Persists the newest whole snapshot, and waits. Returns what went wrong."""
        with self._talking:
            status = self.open()
            if self._whole and all(self._whole > commit for commit in self._commits):
                self._persister.add(status.history, self._whole)
        return self._persister.drain()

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
        attempt = self._number()
        wholes = [held for held in plan.gather(seals, attempt.history) if held.whole]
        self._memory = wholes[-1] if wholes else None
        self._whole = self._memory.id if self._memory else None
        self._commits = find_commits(self._store, self._whole)
        self._bases = [held.id for held in wholes[-1:]]
        owed = [held.id for held in wholes if held.persist and all(held.id > c for c in self._commits)]
        self._persister.drop(unless=lambda snapshot: snapshot in owed)
        self._persister.changed = self._wake
        for snapshot in owed:
            self._persister.add(attempt.history, snapshot)
        self._status = Status(key=self.key, attempt=attempt.number, history=attempt.history, problem=self._denied)
        self._tell()
        if self.savers:
            threading.Thread(target=self._run, name="hub", daemon=True).start()
            if self._settings.mirrors and sum(bool(node.ranks) for node in self._nodes) > 1:
                copier = Mirror(self.key, attempt.history, self._peers, self._settings, self._emit)
                copier.start(self._next_to_mirror, self._hold_mirrored)

    def _number(self) -> attempts.Attempt:
        if not self.savers:  # a last flush, without workers
            last = attempts.newest(self._store)
            return attempts.Attempt(number=-1, history=last.history if last else "")
        try:
            self._store.ensure()
            least = self._world.attempt
            if attempts.newest(self._store) is None:  # commits may have been copied here without the rest
                least = max([least, *(c.attempt + 1 for c in catalog.scan(self._store).records)])
            return attempts.open_attempt(self._store, least)
        except StoreDenied as error:  # loading needs no more than to read
            self._denied = str(error)
            return attempts.Attempt(number=-1, history=secrets.token_hex(8))

    def _tolerate(self, errors: dict[Node, SlurmflashError]) -> None:
        """A node without workers only lends its memory, and may be gone."""
        self._nodes = [node for node in self._nodes if node.ranks or node not in errors]
        for node, error in errors.items():
            if node.ranks:
                raise error

    def _hold_base(self, snapshot: SnapshotId) -> None:
        with self._talking:
            self._bases = [*([self._memory.id] if self._memory else []), snapshot]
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
                holds=(*asked, *self._bases, *filter(None, [self._whole]), *pending),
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
        resumed = self._whole if self._whole and all(self._whole > c for c in self._commits) else None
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
                    if resumed and (rounds or time.monotonic() - began > _HEAD_START_S):
                        self._persister.add(self._status.history, resumed)
                        resumed = None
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
        if not held:
            return {"seen": ids[-1].serial}
        self._whole, self._bases = max(held), []
        with self._lock:
            self._lock.notify_all()
        return {"seen": ids[-1].serial, "whole": self._whole.serial}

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
