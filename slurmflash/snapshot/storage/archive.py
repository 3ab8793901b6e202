"""Copies chosen commits on to a second place, which is then a checkpoint folder like any other."""

import threading
from collections.abc import Callable
from functools import partial

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import DamagedError, SlurmflashError
from slurmflash.events import Emit
from slurmflash.snapshot.format import dcp
from slurmflash.snapshot.format.model import SnapshotId
from slurmflash.snapshot.storage import catalog, commits, integrity, leases, publishing
from slurmflash.snapshot.storage.catalog import Listing
from slurmflash.store import Store, open_store


class Archiver:
    """Works on a thread of its own, so a slow archive holds up no persist. It finds its work by listing."""

    def __init__(self, store: Store, emit: Emit, caught_up: Callable[[], None]) -> None:
        self._store = store
        self._emit = emit
        self._caught_up = caught_up
        self._done: set[tuple[str, SnapshotId]] = set()  # with the archive's place
        self._lock = threading.Condition()
        self._asked: Ckpt | None = None
        self._busy = False
        self._target: Store | None = None

    def owed(self, listing: Listing, settings: Ckpt) -> list[SnapshotId]:
        """The chosen commits that are not known to be in the archive. Retention leaves them alone."""
        every, pinned = settings.archive_every, listing.pins.values()
        chosen = [c for c in listing.commits if c in pinned or (every and c.step % every == 0)]
        return [c for c in chosen if settings.archive and (settings.archive, c) not in self._done]

    def wake(self, settings: Ckpt) -> None:
        with self._lock:
            self._asked = settings
            if not self._busy:
                self._busy = True
                threading.Thread(target=self._run, name="archive", daemon=True).start()

    def drain(self, limit: float) -> None:
        with self._lock:
            if not self._lock.wait_for(lambda: not self._busy, limit):
                self._emit("warning", f"ckpt.archive is still behind after {limit:g} s; the next job goes on with it")

    def _run(self) -> None:
        while True:
            with self._lock:
                settings, self._asked = self._asked, None
                if settings is None:
                    self._busy = False
                    self._lock.notify_all()
                    return
            try:
                self._catch_up(settings)
                self._caught_up()
            except SlurmflashError as error:
                self._emit("warning", f"cannot archive: {error}. The commits stay in {self._store.root} until it works")

    def _catch_up(self, settings: Ckpt) -> None:
        if self._target is None or self._target.root != settings.archive:
            self._target = open_store(settings.archive, retry_for=settings.retry_for)
        target = self._target
        target.ensure()
        listing = catalog.scan(self._store)
        for snapshot in self.owed(listing, settings):
            there = catalog.scan(target, [snapshot.step])
            try:
                if snapshot not in there.records:
                    _copy(self._store, target, snapshot)
                    path = target.url(catalog.step_folder(snapshot.step))
                    self._emit("archived", f"archived step {snapshot.step} to {path}", step=snapshot.step, path=path)
            except DamagedError as error:
                self._emit("damaged", f"step {snapshot.step} is not archived: {error}", step=snapshot.step)
            self._done.add((settings.archive, snapshot))


def _copy(store: Store, target: Store, snapshot: SnapshotId) -> None:
    with leases.reading(store, snapshot.step):
        commit = catalog.read_commit(store, snapshot)
        commits.refuse_foreign(target, snapshot.step)
        target.discard_folder(commit.path)  # the unfinished writes of an earlier try
        for file in (*commit.files, *commit.derived):
            chunks = partial(integrity.stream, store, commit.path, file)
            target.put_from(f"{commit.path}/{file.name}", file.size, chunks)
        commits.publish(target, commit, target.get(f"{commit.path}/{dcp.METADATA}"))
        publishing.show(target, commit, tidy=False)
