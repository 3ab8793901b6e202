"""Slots: files in shared memory that outlive workers and agents. A seal beside one says what it holds."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from slurmflash.errors import SlurmflashError
from slurmflash.snapshot.format.model import Seal
from slurmflash.snapshot.memory import pages
from slurmflash.snapshot.memory.home import remove_slot
from slurmflash.snapshot.memory.seals import SealFile


@dataclass(eq=False)
class Slot:
    path: Path
    size: int
    spilled: bool = False
    user: int | None = None  # the rank that has it mapped
    seal: Seal | None = None
    extra: bool = False  # for files that are named by their bytes, which several snapshots may have in common
    layout: str = ""  # the headers that are in place, which the same rank need not write again
    pins: int = 0  # reads and writes in progress
    idle: bool = False  # pinned for a save that has not begun
    reservation: pages.Reservation | None = None
    used: float = field(default_factory=time.monotonic)

    @classmethod
    def create(
        cls,
        folder: Path,
        size: int,
        spill: str = "",
        give_way: Callable[[], object] | None = None,
        *,
        wait: bool = True,
    ) -> "Slot":
        """With all its room reserved. Without `wait`, each part may be touched only after `await_room`."""
        path = folder / f"{secrets.token_hex(6)}.slot"
        slot = cls(path, size, spilled=bool(spill))
        target = Path(spill, f".slurmflash-{path.name}") if spill else path
        try:
            if spill:
                path.symlink_to(target)
            descriptor = os.open(target, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            try:
                if spill:
                    os.posix_fallocate(descriptor, 0, size)
                else:
                    slot.reservation = pages.Reservation(descriptor, size, give_way, beside=not wait)
            finally:
                os.close(descriptor)
            if wait:
                slot.await_room(size)
        except OSError:
            remove_slot(path)
            raise
        return slot

    @classmethod
    def find(cls, folder: Path) -> Iterator["Slot"]:
        """What an earlier checkpoint server left."""
        for path in folder.glob("*.slot"):
            try:
                seal = SealFile(path.with_suffix(".seal")).read()
                size = path.stat().st_size
                if any(at + file.size > size for at, file in zip(seal.offsets, seal.files, strict=True)):
                    raise ValueError("cut short")
            except (OSError, ValueError, SlurmflashError):  # it was being written
                cls(path, 0).delete()
            else:
                yield cls(path, size, spilled=path.is_symlink(), user=seal.rank, seal=seal, extra=seal.extra)

    def await_room(self, end: int) -> None:
        """Up to that offset. Raises `pages.NoRoom`."""
        if self.reservation:
            self.reservation.wait(end)

    def set_seal(self, seal: Seal | None) -> None:
        """It holds for this process even if it cannot be written down for the next."""
        self.seal = seal
        self.used = time.monotonic()
        self._seal_file.write(seal) if seal else self._seal_file.blank()

    @cached_property
    def _seal_file(self) -> SealFile:
        return SealFile(self.path.with_suffix(".seal"))

    def delete(self) -> None:
        self.seal = None
        self._seal_file.delete()
        remove_slot(self.path)

    def view(self, offset: int, size: int) -> memoryview:
        """Mapped only for as long as it is used, so that slots do not count as the agent's own memory."""
        if not size:
            return memoryview(bytearray())
        with open(self.path, "r+b") as file:
            return pages.mapped(file.fileno(), offset, size)
