"""What a checkpoint server knows of one Checkpointer, which may have several connections and lose all but one."""

import contextlib
from dataclasses import dataclass, field

from slurmflash.snapshot.format.model import SessionKey, Source
from slurmflash.snapshot.memory.slots import Slot
from slurmflash.snapshot.server.cache import LocalCache


@dataclass
class ClientSession:
    cache: LocalCache = field(init=False)  # once it has opened a folder
    key: SessionKey = field(init=False)
    rank: int = -1
    saves: bool = False  # else it only reads
    sealed: int = 0  # its last serial
    source: Source | None = None
    borrowed: bool = False  # the coordinator holds the source for it
    pinned: list[Slot] = field(default_factory=list)
    ahead: list[Slot] = field(default_factory=list)  # leased for its next save, which it may begin without a word
    extras: list[Slot] = field(default_factory=list)  # that the save in progress needs beside its own
    told: int = 0  # how many of the session's differing tensors it knows
    gone: bool = False  # its first connection has closed

    def release(self) -> None:
        self._unpin(self.pinned)

    def release_leases(self) -> None:
        self._unpin(self.ahead)
        self._unpin(self.extras)

    def _unpin(self, slots: list[Slot]) -> None:
        with contextlib.suppress(IndexError):  # the threads of two connections may both be here
            while True:
                slot = slots.pop()
                self.cache.pool.unpin(slot)
