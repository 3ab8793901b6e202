"""Writes a snapshot's files to storage, but for those that are there already, such as a frozen base model's.

Those are linked to the earlier commit's file, or copied by the S3 server. So each commit has all its files in its own
folder, and any other commit may be deleted.
"""

import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from slurmflash.errors import DamagedError, StoreError
from slurmflash.snapshot.format.model import File, family_of
from slurmflash.snapshot.storage import integrity
from slurmflash.snapshot.storage.catalog import checksum
from slurmflash.store import Store

_SMALLEST = 1 << 20
_SAMPLED = 4096  # bytes
_TRUSTED_S = 3600  # then a file is read again, so that damage to it does not pass on to every later commit


class _Stored(NamedTuple):
    folder: str
    file: File
    sample: bytes  # tells most changed files at once, which are then written while their checksum is taken
    modified: float | None
    checked: float


class StoredFiles:
    """The files that this node has last written to a checkpoint folder, or read from it."""

    def __init__(self) -> None:
        self._by_name: dict[str, _Stored] = {}

    def write(self, store: Store, folder: str, file: File, data: memoryview) -> File:
        """Returns `file` with its checksum."""
        key, old = f"{folder}/{file.name}", self._by_name.get(_place(file))
        with ThreadPoolExecutor(1, "checksum") as beside:
            summing = beside.submit(checksum, data)
            same = old and old.file.size == file.size and old.sample == _sample(data)
            checked = _link(store, old, key) if old and same and old.file.checksum == summing.result() else None
            if checked is None:
                store.put(key, data)
        file = replace(file, checksum=summing.result())
        self.note(store, folder, file, data, checked)
        return file

    def note(self, store: Store, folder: str, file: File, data: memoryview, checked: float | None = None) -> None:
        """Records that `folder` has this data, as last seen at the time `checked`, or now."""
        if file.size >= _SMALLEST and not file.path:  # a framework may write to its own files in place
            modified = store.modified(f"{folder}/{file.name}")
            self._by_name[_place(file)] = _Stored(folder, file, _sample(data), modified, checked or time.monotonic())


def _place(file: File) -> str:
    """Its name without the fingerprint, so that each save's file replaces the entry of the one before."""
    return family_of(file.group) + file.name.removeprefix(file.group) if family_of(file.group) else file.name


def _link(store: Store, old: _Stored, key: str) -> float | None:
    """Gives `key` the old file if that is intact. Returns when its bytes were last seen, or else None."""
    source, checked = f"{old.folder}/{old.file.name}", old.checked
    try:
        if old.modified is None or store.modified(source) != old.modified:
            return None
        if time.monotonic() - checked > _TRUSTED_S:
            deque(integrity.stream(store, old.folder, old.file), maxlen=0)
            checked = time.monotonic()
        return checked if store.link(source, key, old.file.size) else None
    except (DamagedError, StoreError):
        return None


def _sample(data: memoryview) -> bytes:
    return bytes(data[:: len(data) // _SAMPLED | 1])
