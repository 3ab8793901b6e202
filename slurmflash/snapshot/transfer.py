"""Moves files between this node's slots and storage or a peer."""

import contextlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate
from typing import TypeVar

from msgspec.structs import replace

from slurmflash.errors import DamagedError
from slurmflash.snapshot.catalog import Marker, checksum, summed
from slurmflash.snapshot.integrity import checked
from slurmflash.snapshot.model import File, Node, Seal, aligned
from slurmflash.snapshot.peers import QUICK_S, Peers
from slurmflash.snapshot.pool import Pool
from slurmflash.store import Store

T = TypeVar("T")
_PARALLEL = 4


def write(pool: Pool, history: str, store: Store, folder: str, marker: Marker, node: str) -> None:
    """Writes the marker's files straight from their slots, and then the marker, with their checksums."""

    def write_file(file: File) -> File:
        with pool.reading(history, marker.id, file.name) as view, ThreadPoolExecutor(1, "checksum") as beside:
            summing = beside.submit(checksum, view)
            store.put(f"{folder}/{file.name}", view)
        return replace(file, checksum=summing.result())

    store.ensure(parents=False)
    written = _each(write_file, marker.files)
    store.put(f"{folder}/done-{node}.json", summed(replace(marker, files=tuple(written))))


def download(pool: Pool, store: Store, folder: str, wanted: Seal) -> None:
    """Raises DamagedError, naming the file, unless every byte is as it was committed."""

    def fill(file: File, target: memoryview) -> None:
        key = f"{folder}/{file.name}"
        if (size := store.size(key)) != file.size:
            found = "is missing" if size is None else f"has {size} bytes instead of {file.size}"
            raise DamagedError(f"{store.url(key)} {found}")
        with contextlib.closing(
            store.fill(key, target)
        ) as pieces:  # no read may land in the slot after it is given back
            for _ in checked(store.url(key), file, pieces):
                pass

    here = {file.name for seal in pool.seals(wanted.id) if seal.history == wanted.history for file in seal.files}
    wanted = replace(wanted, files=tuple(file for file in wanted.files if file.name not in here))
    # A slot for each rank's files has about the size of its saves, and is reused for them.
    for rank in sorted({file.rank for file in wanted.files}):
        _copy(pool, replace(wanted, files=tuple(file for file in wanted.files if file.rank == rank)), fill)


def fetch(pool: Pool, peers: Peers, wanted: Seal, holders: dict[str, Node], *, optional: bool) -> bool:
    """False if the copy is optional and there is no room for it."""

    def fill(file: File, target: memoryview) -> None:
        where = {"url": pool.settings.dir, "history": wanted.history, "snapshot": wanted.id}
        peers.call(holders[file.name], "read", None, QUICK_S, into=target, **where, name=file.name)

    return _copy(pool, wanted, fill, optional=optional)


def _copy(pool: Pool, wanted: Seal, fill: Callable[[File, memoryview], None], *, optional: bool = False) -> bool:
    *offsets, size = accumulate((aligned(file.size) for file in wanted.files), initial=0)
    if not (slot := pool.take(size, None, optional=optional)):
        return False
    at = dict(zip(wanted.files, offsets, strict=True))
    seal = None
    try:
        _each(lambda file: fill(file, slot.view(at[file], file.size)), wanted.files)
        seal = replace(wanted, offsets=tuple(offsets))
    finally:
        pool.unpin(slot, seal)
    return True


def _each(work: Callable[[File], T], files: Sequence[File]) -> list[T]:
    with ThreadPoolExecutor(_PARALLEL, "transfer") as threads:
        return list(threads.map(work, files))
