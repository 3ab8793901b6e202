"""What a keeper knows of one Checkpointer. It may call over several connections, and lose any but its anchor."""

import contextlib
from dataclasses import dataclass, field

from slurmflash.snapshot.format.model import SessionKey, Source
from slurmflash.snapshot.memory.slots import Slot
from slurmflash.snapshot.server.cache import Shelf


@dataclass
class Tenant:
    shelf: Shelf = field(init=False)  # from its first `open` on
    key: SessionKey = field(init=False)
    rank: int = -1
    saves: bool = False  # else it is a guest of the session
    sealed: int = 0  # its last serial
    source: Source | None = None
    borrowed: bool = False  # the hub holds the source for it
    pinned: list[Slot] = field(default_factory=list)
    ahead: list[Slot] = field(default_factory=list)  # leased for its next save, which it may begin without a word
    gone: bool = False  # its anchor has hung up

    def release(self) -> None:
        self._unpin(self.pinned)

    def release_ahead(self) -> None:
        self._unpin(self.ahead)

    def _unpin(self, slots: list[Slot]) -> None:
        with contextlib.suppress(IndexError):  # the threads of two connections may both be here
            while True:
                slot = slots.pop()
                self.shelf.pool.unpin(slot)
