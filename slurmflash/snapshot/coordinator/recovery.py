"""Finds the newest snapshot that is whole, wherever it lies, and brings it into the job's memory."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, DamagedError, StoreError
from slurmflash.events import Emit
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.format.model import Node, Seal, SnapshotId, Source
from slurmflash.snapshot.server.peers import Peers
from slurmflash.snapshot.storage import catalog, commits, integrity, leases, publishing
from slurmflash.snapshot.storage.catalog import Listing
from slurmflash.store import Store

_HOLDERS = 3
_LOOKS = 5


def take_stock(store: Store, in_memory: Sequence[SnapshotId]) -> Listing:
    """Also commits a persist whose files are all there, but whose committer died."""
    listing = catalog.scan(store)
    publishing.repair(store, listing)
    known = max([*listing.records, *in_memory], default=None)
    for snapshot, folder in reversed(listing.persists):
        if (known is None or snapshot > known) and not listing.void(snapshot):
            with contextlib.suppress(DamagedError, StoreError, CheckpointError):
                commits.commit(store, folder)
                return catalog.scan(store)
    return listing


class Recovery:
    def __init__(self, peers: Peers, store: Store, settings: Ckpt, history: str, emit: Emit) -> None:
        self._peers = peers
        self._store = store
        self._settings = settings
        self._history = history
        self._emit = emit

    def restore(
        self,
        memory: plan.Held | None,
        committed: Sequence[SnapshotId],
        hold: Callable[[SnapshotId], None],
        *,
        newest: bool,
    ) -> Source | None:
        """None only if nothing was ever saved. With `newest`, it follows a job that is writing the folder."""
        damage, waiting, looks = [], list(committed), _LOOKS if newest else 0
        while waiting and not (memory and memory.id >= waiting[-1]):
            hold(snapshot := waiting.pop())
            try:
                with leases.reading(self._store, snapshot.step):
                    return self._source(self._download(snapshot), "storage")
            except DamagedError as error:
                now = catalog.scan(self._store).commits
                if looks and now and snapshot not in now:  # it was retired, in favour of a later one
                    waiting, looks = now, looks - 1
                    continue
                damage.append(f"step {snapshot.step}: {error}")
                self._emit("damaged", f"passing over step {snapshot.step}: {error}", step=snapshot.step)
        if memory:
            hold(memory.id)
            return self._source(memory, "memory")
        if damage:
            which = "none" if newest else "none of those asked for"
            remedy = ". To start from scratch, move them away or use another folder" if newest else ""
            why = "; ".join(damage)
            raise CheckpointError(f"{self._store.root} has commits, but {which} can be loaded ({why}){remedy}")
        return None

    def _download(self, snapshot: SnapshotId) -> plan.Held:
        commit = catalog.read_commit(self._store, snapshot)
        integrity.check_sizes(self._store, commit)  # before any memory is set aside on the record's word
        groups = dict(Counter(file.group for file in commit.files))
        seals = {
            node: Seal(
                history=self._history, id=snapshot, about=commit.about, groups=groups, files=tuple(files), offsets=()
            )
            for node, files in plan.downloaders(commit.files, self._peers.world.nodes).items()
        }
        calls = {node: {"wanted": seal} for node, seal in seals.items()}
        _, errors = self._peers.each(
            calls, "download", None, self._settings.timeout, url=self._settings.dir, folder=commit.path
        )
        # Storage that is only failing is no reason to go back in time.
        for error in sorted(errors.values(), key=lambda error: not isinstance(error, DamagedError)):
            raise error
        return plan.gather({node: [seal] for node, seal in seals.items()}, self._history)[0]

    def _source(self, held: plan.Held, origin: Literal["memory", "storage"]) -> Source:
        nodes: tuple[Node, ...] = self._peers.world.nodes
        index = {node.name: position for position, node in enumerate(nodes)}
        holders = {}
        for spread, (name, having) in enumerate(held.holders.items()):
            chosen = (having[(spread + k) % len(having)] for k in range(min(len(having), _HOLDERS)))
            holders[name] = tuple(index[node.name] for node in chosen)
        return Source(
            id=held.id,
            history=self._history,
            about=held.about,
            origin=origin,
            files=held.files,
            holders=holders,
            nodes=nodes,
        )
