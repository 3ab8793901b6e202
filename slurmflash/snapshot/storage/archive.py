"""Copies chosen commits on to a second place, which is then a checkpoint folder like any other."""

import threading
from functools import partial

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import DamagedError
from slurmflash.events import Emit
from slurmflash.snapshot.format import dcp
from slurmflash.snapshot.format.model import SnapshotId
from slurmflash.snapshot.storage import catalog, commits, integrity, leases, publishing
from slurmflash.snapshot.storage.catalog import Listing
from slurmflash.store import Store, open_store


class Archiver:
    """For one checkpoint folder. It finds its work by listing that."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._done: set[tuple[str, SnapshotId]] = set()  # with the archive's place
        self._busy = threading.Lock()
        self._target: Store | None = None

    def owed(self, listing: Listing, settings: Ckpt) -> list[SnapshotId]:
        """The chosen commits that are not known to be in the archive. Retention leaves them alone."""
        every, pinned = settings.archive_every, listing.pins.values()
        chosen = [c for c in listing.commits if c in pinned or (every and c.step % every == 0)]
        return [c for c in chosen if settings.archive and (settings.archive, c) not in self._done]

    def catch_up(self, store: Store, settings: Ckpt) -> None:
        with self._busy:  # an earlier call may have outlasted its deadline
            self._catch_up(store, settings)

    def _catch_up(self, store: Store, settings: Ckpt) -> None:
        if self._target is None or self._target.root != settings.archive:
            self._target = open_store(settings.archive, retry_for=settings.retry_for)
        target = self._target
        target.ensure()
        listing = catalog.scan(store)
        for snapshot in self.owed(listing, settings):
            there = catalog.scan(target, [snapshot.step])
            try:
                if snapshot not in there.records:
                    copy_commit(store, target, snapshot)
                    path = target.url(catalog.step_folder(snapshot.step))
                    self._emit("archived", f"archived step {snapshot.step} to {path}", step=snapshot.step, path=path)
            except DamagedError as error:
                self._emit("damaged", f"step {snapshot.step} is not archived: {error}", step=snapshot.step)
            self._done.add((settings.archive, snapshot))


def copy_commit(store: Store, target: Store, snapshot: SnapshotId) -> None:
    with leases.reading(store, snapshot.step):
        commit = catalog.read_commit(store, snapshot)
        commits.refuse_foreign(target, snapshot.step)
        target.discard_folder(commit.path)  # the unfinished writes of an earlier try
        for file in (*commit.files, *commit.derived):
            chunks = partial(integrity.stream, store, commit.path, file)
            target.put_from(f"{commit.path}/{file.name}", file.size, chunks)
        commits.write_record(target, commit, target.get(f"{commit.path}/{dcp.METADATA}"))
        publishing.publish(target, commit, tidy=False)
