"""Finds the newest snapshot that is whole, wherever it lies, and brings it into the job's memory."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, DamagedError, StoreDenied
from slurmflash.events import Emit
from slurmflash.snapshot import catalog, commits, plan
from slurmflash.snapshot.model import Node, Seal, SnapshotId, Source
from slurmflash.snapshot.peers import Peers
from slurmflash.store import Store

_HOLDERS = 3


def find_commits(store: Store, newest_in_memory: SnapshotId | None) -> list[SnapshotId]:
    """Oldest first. Also commits a persist whose files are all there, but whose committer died."""
    listing = catalog.scan(store)
    known = max([*listing.records, *filter(None, [newest_in_memory])], default=None)
    for snapshot, folder in reversed(listing.persists):
        if known is None or snapshot > known:
            with contextlib.suppress(DamagedError, StoreDenied):
                commits.commit(store, folder)
                return catalog.scan(store).commits
    return listing.commits


class Recovery:
    def __init__(self, peers: Peers, store: Store, settings: Ckpt, history: str, emit: Emit) -> None:
        self._peers = peers
        self._store = store
        self._settings = settings
        self._history = history
        self._emit = emit

    def restore(
        self, memory: plan.Held | None, committed: Sequence[SnapshotId], hold: Callable[[SnapshotId], None]
    ) -> Source | None:
        """None only if nothing was ever saved."""
        damage = []
        for snapshot in reversed(committed):
            if memory and memory.id >= snapshot:
                break
            hold(snapshot)
            try:
                return self._source(self._download(snapshot), "storage")
            except DamagedError as error:
                damage.append(f"step {snapshot.step}: {error}")
                self._emit("damaged", f"passing over step {snapshot.step}: {error}", step=snapshot.step)
        if memory:
            hold(memory.id)
            return self._source(memory, "memory")
        if damage:
            raise CheckpointError(
                f"{self._store.root} has commits, but none can be loaded ({'; '.join(damage)}). "
                "To start from scratch, move them away or use another folder"
            )
        return None

    def _download(self, snapshot: SnapshotId) -> plan.Held:
        commit = catalog.read_commit(self._store, snapshot)
        folder = f"{catalog.step_folder(snapshot.step)}/{commit.folder}"
        sizes = self._store.list(folder, sizes=True)
        for file in commit.files:  # before any memory is set aside on the record's word
            if sizes.get(file.name) != file.size:
                found = f"has {sizes[file.name]} bytes, not {file.size}" if file.name in sizes else "is missing"
                raise DamagedError(f"{self._store.url(folder)}/{file.name} {found}")
        groups = dict(Counter(file.group for file in commit.files))
        names = {file.name for file in commit.files}
        if commit.about.world_size > 1 << 20 or any(f"rank-{r}.json" not in names for r in commit.about.ranks):
            raise DamagedError(f"{self._store.url(catalog.commit_key(snapshot))} lacks a rank's index")
        seals = {
            node: Seal(
                history=self._history, id=snapshot, about=commit.about, groups=groups, files=tuple(files), offsets=()
            )
            for node, files in plan.downloaders(commit.files, self._peers.world.nodes).items()
        }
        calls = {node: {"wanted": seal} for node, seal in seals.items()}
        _, errors = self._peers.each(
            calls, "download", None, self._settings.timeout, url=self._settings.dir, folder=folder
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
