"""Reads a commit's files from storage in bounded memory, and checks them on the way."""

from collections.abc import Callable, Iterator

import xxhash

from slurmflash.errors import DamagedError
from slurmflash.snapshot import catalog, dcp
from slurmflash.snapshot.catalog import Commit
from slurmflash.snapshot.model import File
from slurmflash.store import Store

_CHUNK = 16 << 20


def check_sizes(store: Store, commit: Commit) -> None:
    sizes = store.list(commit.path, sizes=True)
    for file in commit.files:
        if sizes.get(file.name) != file.size:
            found = f"has {sizes[file.name]} bytes, not {file.size}" if file.name in sizes else "is missing"
            raise DamagedError(f"{store.url(commit.path)}/{file.name} {found}")


def stream(store: Store, folder: str, file: File, chunk: int = _CHUNK) -> Iterator[bytes]:
    """Raises DamagedError, at the latest in place of ending, unless the file is as it was committed."""
    key, digest = f"{folder}/{file.name}", xxhash.xxh3_64()
    for start in range(0, file.size, chunk):
        data = store.get(key, start, length := min(chunk, file.size - start))
        if data is None or len(data) != length:
            raise DamagedError(f"{store.url(key)} is {'missing' if data is None else 'cut short'}")
        digest.update(data)
        yield data
    if f"xxh3:{digest.hexdigest()}" != file.checksum:
        raise DamagedError(f"{store.url(key)} does not match its checksum")


def faults(store: Store, commit: Commit, advance: Callable[[int], object]) -> list[str]:
    """All that is wrong with a commit, for slurmflash or for stock DCP. `advance` is told of the bytes read."""
    found = []
    sizes = store.list(commit.path, sizes=True)
    for file in (*commit.files, *commit.derived):
        try:
            if sizes.get(file.name, 0) > file.size:
                raise DamagedError(f"{store.url(commit.path)}/{file.name} has grown to {sizes[file.name]} bytes")
            for data in stream(store, commit.path, file):
                advance(len(data))
        except DamagedError as error:
            found.append(str(error))
    published = f"{catalog.step_folder(commit.id.step)}/.metadata"
    for file in commit.derived:
        if file.name == dcp.METADATA:
            if catalog.checksum(store.get(published, 0, file.size + 1) or b"") != file.checksum:
                found.append(f"{store.url(published)}, which only stock DCP reads, is missing or changed")
    return found
