"""A slot's seal on file, for the node's next checkpoint server. Every save changes two, so the file stays mapped.

It holds JSON and then spaces. The first byte is blanked first and written last, so a torn seal is no valid JSON.
"""

import contextlib
import mmap
import os
from pathlib import Path

from slurmflash.snapshot.format.model import Seal, aligned
from slurmflash.store.records import decode, encode


def is_sealed(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        return file.read(1) == b"{"
    return False


class SealFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._memory: mmap.mmap | None = None

    def read(self) -> Seal:
        return decode(Seal, self._path.read_bytes(), str(self._path))

    def write(self, seal: Seal) -> None:
        data = encode(seal)
        self.blank()
        if self._memory is None or len(self._memory) < len(data):
            self._memory = self._create(aligned(len(data)))
        self._memory[1:] = data[1:].ljust(len(self._memory) - 1)
        self._memory[0] = data[0]
        if seal.rank is None:  # a mapping takes a descriptor, and a download has a slot for each rank that saved
            self._memory = None

    def blank(self) -> None:
        if self._memory is None:
            self.delete()
        else:
            self._memory[0] = ord(" ")

    def delete(self) -> None:
        self._memory = None
        self._path.unlink(missing_ok=True)

    def _create(self, size: int) -> mmap.mmap:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            os.posix_fallocate(descriptor, 0, size)  # else a full tmpfs would mean SIGBUS
            return mmap.mmap(descriptor, size)
        finally:
            os.close(descriptor)
