"""The commit rule: a persist counts once all its markers and files are there. Any node may apply it."""

import time
from collections.abc import Callable, Sequence

import xxhash

from slurmflash.errors import CheckpointError, DamagedError
from slurmflash.snapshot import catalog, dcp
from slurmflash.snapshot.catalog import Commit, Marker
from slurmflash.snapshot.model import File
from slurmflash.store import Store
from slurmflash.store.records import decode, encode

# For each layout: derives, from a persist's folder, the files that other loaders need.
PUBLISHERS: dict[str, Callable[[Store, str, Sequence[File]], dict[str, bytes]]] = {"dcp": dcp.derive}


def checksum(data: bytes | memoryview) -> str:
    return "xxh3:" + xxhash.xxh3_64_hexdigest(data)


def commit(store: Store, folder: str) -> Commit:
    """Raises DamagedError if anything is missing."""
    sizes = store.list(folder, sizes=True)
    keys = [f"{folder}/{name}" for name in sizes if name.startswith("done-")]
    markers = [decode(Marker, data, store.url(key)) for key, data in dcp.read_each(store.get, keys).items()]
    if not markers or len(markers) != markers[0].writers:
        raise DamagedError(f"done markers are missing in {store.url(folder)}")
    first = markers[0]
    files = sorted((file for marker in markers for file in marker.files), key=lambda file: file.name)
    for file in files:
        if sizes.get(file.name) != file.size:
            raise DamagedError(f"{store.url(folder)}/{file.name} is missing or cut short")

    step, _, name = folder.partition("/")
    if foreign := [entry for entry in store.list(step) if entry.endswith(".distcp")]:
        raise CheckpointError(f"{store.url(step)} holds a checkpoint that slurmflash did not write ({foreign[0]})")
    derived = PUBLISHERS[first.about.layout](store, folder, files)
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
    # Published first, so that no commit is ever without it. What it points to is whole already.
    store.put(f"{step}/.metadata", derived[dcp.METADATA])
    created = store.create(catalog.commit_key(record.id), encode(record))
    best = max(catalog.scan(store, [record.id.step]).records, default=None)
    if best is None:
        raise DamagedError(f"{store.url(step)} vanished during its commit")
    if not created or best != record.id:  # another node got there first, or a later attempt did
        record = catalog.read_commit(store, best)
        if metadata := store.get(f"{step}/{record.folder}/{dcp.METADATA}"):
            store.put(f"{step}/.metadata", metadata)
    return record
