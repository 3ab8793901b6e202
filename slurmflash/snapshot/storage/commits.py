"""The commit rule: a persist counts once all its markers and files are there. Any node may apply it."""

import contextlib
import re
import time
from collections.abc import Sequence

from slurmflash.errors import CheckpointError, DamagedError, StoreError
from slurmflash.snapshot.format import dcp
from slurmflash.snapshot.format.model import File, SnapshotId
from slurmflash.snapshot.storage import catalog, publishing
from slurmflash.snapshot.storage.catalog import Commit, Listing, Marker, checksum
from slurmflash.snapshot.storage.metadata import MetadataBuilder
from slurmflash.store import Store


def recover(store: Store, in_memory: Sequence[SnapshotId]) -> Listing:
    """Lists the folder, after finishing the work of a committer that died, unless a later snapshot is known."""
    listing = catalog.scan(store)
    publishing.repair(store, listing)
    known = max([*listing.records, *in_memory], default=None)
    for snapshot, folder in reversed(listing.persists):
        if (known is None or snapshot > known) and not listing.void(snapshot):
            with contextlib.suppress(DamagedError, StoreError, CheckpointError):
                commit(store, folder, MetadataBuilder())
                return catalog.scan(store)
    return listing


def commit(store: Store, folder: str, builder: MetadataBuilder) -> Commit:
    """Raises DamagedError if anything is missing."""
    sizes = store.list(folder, sizes=True)
    nodes = [match[1] for name in sizes if (match := re.fullmatch(r"done-(.+)\.json", name))]
    by_node = catalog.read_each(lambda node: catalog.read_record(Marker, store, f"{folder}/done-{node}.json"), nodes)
    markers = list(by_node.values())
    if not markers or len(markers) != markers[0].writers:
        raise DamagedError(f"done markers are missing in {store.url(folder)}")
    first = markers[0]
    files = sorted((file for marker in markers for file in marker.files), key=lambda file: file.name)
    for file in files:
        if sizes.get(file.name) != file.size:
            raise DamagedError(f"{store.url(folder)}/{file.name} is missing or cut short")

    step, _, name = folder.partition("/")
    if step != catalog.step_folder(first.id.step) or any(marker.id != first.id for marker in markers):
        raise DamagedError(f"{store.url(folder)} has the done marker of another snapshot")
    refuse_foreign(store, first.id.step)
    try:
        derived = builder.build(store, folder, by_node)
    except dcp.MALFORMED as error:
        raise DamagedError(f"{store.url(folder)} holds a damaged index ({error!r})") from None
    for key, data in derived.items():
        store.put(f"{folder}/{key}", data)
    record = Commit(
        id=first.id,
        about=first.about,
        time=time.time(),
        folder=name,
        files=tuple(files),
        derived=tuple(
            File(name=key, size=len(data), group="", rank=0, checksum=checksum(data)) for key, data in derived.items()
        ),
    )
    record = write_record(store, record, derived[dcp.METADATA], [f"done-{node}.json" for node in nodes])
    publishing.publish(store, record)
    return record


def refuse_foreign(store: Store, step: int) -> None:
    folder = catalog.step_folder(step)
    if foreign := [entry for entry in store.list(folder) if entry.endswith(".distcp")]:
        raise CheckpointError(f"{store.url(folder)} holds a checkpoint that slurmflash did not write ({foreign[0]})")


def write_record(store: Store, record: Commit, metadata: bytes | None, markers: Sequence[str] = ()) -> Commit:
    """Makes whole files a commit. Returns the record that counts for the step."""
    step, data = catalog.step_folder(record.id.step), catalog.summed(record)
    # These come first, so that no commit is ever without them. What they point to is whole already.
    if metadata:
        store.put(f"{step}/.metadata", metadata)
    if record.about.pin:
        store.put(catalog.pin_key(record.about.pin, record.id), b"")
    if record.about.shown and not record.about.shown.hidden:
        store.put(catalog.unshown_key(record.id), b"")
    created = store.create(catalog.commit_key(record.id), data)
    if created and not store.list(record.path).keys() >= {*markers, *(file.name for file in record.files)}:
        store.delete(catalog.commit_key(record.id))  # writing it has made the folder again
        raise DamagedError(f"{store.url(record.path)} vanished during its commit")
    best = max(catalog.scan(store, [record.id.step]).records, default=None)
    if best is None:
        raise DamagedError(f"{store.url(step)} vanished during its commit")
    if not created or best != record.id:  # another node got there first, or a later attempt did
        record = catalog.read_commit(store, best)
        if metadata := store.get(f"{step}/{record.folder}/{dcp.METADATA}"):
            store.put(f"{step}/.metadata", metadata)
    return record
