"""Takes whole snapshots from memory to a commit, one at a time. It goes on while workers restart."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, DamagedError, PeerError, SlurmflashError, StoreError
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.format.model import Seal, SnapshotId, human, name_ranks
from slurmflash.snapshot.server.peers import QUICK_S, Peers
from slurmflash.snapshot.storage import catalog, commits, retention
from slurmflash.snapshot.storage.archive import Archiver
from slurmflash.snapshot.storage.catalog import Commit, Marker
from slurmflash.store import Store

T = TypeVar("T")
_TRIES = 3
_REGROUP_S = 5


def holdings(peers: Peers, url: str, history: str, snapshot: SnapshotId) -> plan.Held:
    """Where a snapshot's files are now. Nodes that do not answer matter only if they are needed."""
    seals, errors = peers.each(peers.world.nodes, "holdings", list[Seal], QUICK_S, url=url, snapshot=snapshot)
    for held in plan.gather(seals, history):
        if held.whole:
            return held
    raise next(iter(errors.values()), CheckpointError("it is no longer whole in memory"))


def _within(seconds: float, what: str, work: Callable[[], T]) -> T:
    """A call to a folder that hangs cannot be interrupted, so it is left behind on a thread of its own."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:  # noqa: BLE001 (the caller gets it)
            result.set_exception(error)

    threading.Thread(target=run, name="storage", daemon=True).start()
    try:
        return result.result(seconds)
    except TimeoutError:
        raise StoreError(f"{what} did not end within {seconds:.3g} s (ckpt.timeout)") from None


class Persister:
    def __init__(self, peers: Peers, store: Store, settings: Ckpt, emit: Emit) -> None:
        self.settings = settings
        self.changed: Callable[[], None] = lambda: None
        self.failure = ""  # of the last persist
        self._last: tuple[str, SnapshotId] | None = None  # committed, with its history
        self._peers = peers
        self._store = store
        self._emit = emit
        self._archiver = Archiver(store, emit, self._retire)
        self._queue: dict[SnapshotId, str] = {}  # with their history; the first is in progress
        self._lock = threading.Condition()
        threading.Thread(target=self._run, name="persist", daemon=True).start()

    @property
    def pending(self) -> list[SnapshotId]:
        with self._lock:
            return list(self._queue)

    def add(self, history: str, snapshot: SnapshotId) -> None:
        with self._lock:
            if (history, snapshot) != self._last:
                self._queue[snapshot] = history
                self._lock.notify_all()

    def drop(self, unless: Callable[[SnapshotId], bool]) -> None:
        """Forgets waiting persists, but not the one in progress."""
        with self._lock:
            for snapshot in list(self._queue)[1:]:
                if not unless(snapshot):
                    del self._queue[snapshot]

    def drain(self) -> str:
        """Waits for all persists; the failure of the last."""
        with self._lock:
            limit = self.settings.timeout * (len(self._queue) + 1)
            if not self._lock.wait_for(lambda: not self._queue, limit):
                return f"{self._store.root} did not take step {max(self._queue).step} within {limit:g} s"
            failure = self.failure
        self._archiver.drain(self.settings.timeout)
        return failure

    def fail(self, snapshot: SnapshotId, why: str) -> None:
        self.failure = f"step {snapshot.step} was not committed: {why}"
        self._emit("persist_failed", self.failure, step=snapshot.step)

    def _run(self) -> None:
        while True:
            with self._lock:
                self._lock.wait_for(lambda: self._queue)
                snapshot, history = next(iter(self._queue.items()))
            began = time.monotonic()
            try:
                commit = self._persist(history, snapshot)
                self._last = (history, snapshot)
                self._committed(commit, time.monotonic() - began)
            except SlurmflashError as error:
                self.fail(snapshot, str(error))
            with self._lock:
                del self._queue[snapshot]
                self._lock.notify_all()
            self.changed()

    def _persist(self, history: str, snapshot: SnapshotId) -> Commit:
        """Single requests are retried by the store. This starts over when files or nodes have vanished."""
        deadline = time.monotonic() + self.settings.timeout
        tries = 0
        while True:
            tries += 1
            world = self._peers.world
            try:
                return self._write(holdings(self._peers, self.settings.dir, history, snapshot), deadline)
            except (DamagedError, PeerError, StoreError) as error:
                if tries == _TRIES or time.monotonic() >= deadline:
                    raise
                if isinstance(error, StoreError) and not self._folder_gone(deadline):
                    raise
                self._emit("persist_retry", step=snapshot.step, error=str(error))
                with self._peers.changed:
                    if isinstance(error, PeerError) and self._peers.world is world:
                        self._peers.changed.wait(_REGROUP_S)

    def _folder_gone(self, deadline: float) -> bool:
        try:
            return not _within(max(deadline - time.monotonic(), 1), "listing", self._store.list)
        except StoreError:
            return False

    def _write(self, held: plan.Held, deadline: float) -> Commit:
        folder = catalog.new_persist_folder(held.id)
        tasks = plan.writers(held)
        calls = {
            node: {"marker": Marker(id=held.id, about=held.about, files=tuple(files), writers=len(tasks))}
            for node, files in tasks.items()
        }
        where = {"url": self.settings.dir, "history": held.history, "folder": folder}
        _, errors = self._peers.each(calls, "write", None, max(deadline - time.monotonic(), 1), **where)
        if not errors:
            what = f"the commit of {self._store.url(folder)}"
            return _within(max(deadline - time.monotonic(), 1), what, lambda: commits.commit(self._store, folder))
        threading.Thread(target=self._discard, args=(folder,), daemon=True).start()  # storage may be hanging
        node, error = next(iter(errors.items()))
        missing = name_ranks(sorted({file.rank for failed in errors for file in tasks[failed]}))
        raise type(error)(f"the files of {missing} are missing; {node.name}: {error}")

    def _discard(self, folder: str) -> None:
        with contextlib.suppress(SlurmflashError):  # else the next commit's retention does it
            retention.discard(self._store, folder, whole_step=False)

    def _committed(self, commit: Commit, seconds: float) -> None:
        self.failure = ""
        size = sum(file.size for file in commit.files)
        path = self._store.url(catalog.step_folder(commit.id.step))
        text = f"committed step {commit.id.step} to {path} ({human(size)} in {seconds:.2f} s)"
        self._emit("commit", text, step=commit.id.step, path=path, bytes=size, seconds=seconds)
        self._retire()
        if self.settings.archive:
            self._archiver.wake(self.settings)

    def _retire(self) -> None:
        assert self._last
        settings, good = self.settings, self._last[1]

        def retire() -> list[int]:
            return retention.retire(self._store, settings, good, lambda listing: self._archiver.owed(listing, settings))

        try:
            if steps := _within(settings.timeout, f"deleting in {self._store.root}", retire):
                self._emit("retired", steps=steps)
        except SlurmflashError as error:
            self._emit("warning", f"old checkpoints stay until the next commit: {error}")
