"""One node's slots for one checkpoint folder, and the rule for which may be written over.

- A slot is held while it is in use, while the coordinator holds its snapshot, or while it awaits a persist.
- A save that the coordinator has not yet confirmed is kept if there is room. A rank that runs ahead keeps its
  oldest such save, for the others to catch up with, and its newest, which in synchronous training is whole.
- An extra slot has files that are named by their bytes. It stays for as long as any slot that names their group.
- With too little room, the mirror goes first, then unconfirmed saves, and then slots move to a disk.
"""

import contextlib
import os
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError
from slurmflash.events import Emit
from slurmflash.snapshot.format.model import Seal, SessionStatus, SnapshotId, aligned, human
from slurmflash.snapshot.memory.room import room
from slurmflash.snapshot.memory.slots import Slot
from slurmflash.store import is_url

SETTINGS = "settings.json"  # tells a later agent whose slots these are
_UNCONFIRMED = 2  # of each rank, beside the one being written
PREPARED = 3  # the newest whole step, the one being written, and one being persisted
_STRAY_S = 10
_IDLE_SAVES = 4  # after which a free extra slot is deleted
_GIVE_WAY_S = 10


class Pool:
    def __init__(self, folder: Path, settings: Ckpt, emit: Emit) -> None:
        self.settings = settings
        self.lock = threading.Condition()
        self._folder = folder
        self._emit = emit
        self._slots = list(Slot.find(folder))
        self._status: SessionStatus | None = None
        self._frozen = False
        self._users: Collection[int] = ()
        self._said: set[str] = set()

    def freeze(self, settings: Ckpt) -> None:
        """Holds everything, until a new session's coordinator has said what to hold."""
        with self.lock:
            self.settings, self._frozen = settings, True
            self._write_settings()
            for slot in self._slots:
                slot.layout = ""

    def forget_deleted(self) -> int:
        """Drops the slots whose files someone else has deleted, and returns how many."""
        with self.lock:
            if not os.path.exists(self._folder / SETTINGS):
                self._folder.mkdir(exist_ok=True)
                self._write_settings()
            deleted = [slot for slot in self._slots if not os.path.lexists(slot.path)]
            for slot in deleted:
                self._delete(slot)
            return len(deleted)

    def obey(self, status: SessionStatus, users: Collection[int]) -> None:
        with self.lock:
            self._status, self._frozen, self._users = status, False, users
            for slot in self._slots.copy():
                stray = slot.user not in users and time.monotonic() - slot.used > _STRAY_S
                recent = slot.seal and slot.seal.id >= SnapshotId(status.attempt, status.whole - _IDLE_SAVES, 0)
                if (stray or (slot.extra and not recent)) and self._free(slot):
                    self._delete(slot)

    def seals(self, only: SnapshotId | None = None) -> list[Seal]:
        """A file in an extra slot is listed once for each snapshot that names its group, without an offset."""
        with self.lock:
            seals = [s.seal for s in self._slots if s.seal and not s.extra and only in (None, s.seal.id)]
            extras = {file.name: file for s in self._slots if s.seal and s.extra for file in s.seal.files}
        if not extras:
            return seals
        seals.sort(key=lambda seal: seal.rank is None)
        first = {(seal.history, seal.id, group): seal for seal in reversed(seals) for group in seal.groups}
        more = [[f for f in extras.values() if first.get((s.history, s.id, f.group)) is s] for s in seals]
        return [replace(seal, files=(*seal.files, *files)) for seal, files in zip(seals, more, strict=True)]

    def mark_stored(self) -> None:
        with self.lock:
            for slot in self._slots:
                if slot.seal:
                    with self._noting():
                        slot.set_seal(replace(slot.seal, stored=True))

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        """Around a write that only a later agent needs. Any process may fill shared memory, if only for a moment."""
        try:
            yield
        except OSError as error:
            if "noting" not in self._said:
                self._said.add("noting")
                self._emit(
                    "warning",
                    f"cannot write to {self._folder.parent.parent} ({error.strerror}): saves go on, but if this "
                    "node's agent dies meanwhile, the job falls back to the mirror or the last commit",
                )

    def paths(self, user: int) -> list[str]:
        with self.lock:
            return [str(slot.path) for slot in self._slots if slot.user == user]

    def pin(self, history: str, snapshot: SnapshotId, name: str) -> tuple[Slot, int, int] | None:
        """The slot that has a file, with the file's offset and size. Give it back with `unpin`."""
        with self.lock:
            for slot in self._slots:
                if (seal := slot.seal) and (slot.extra or (seal.id == snapshot and seal.history == history)):
                    for file, offset in zip(seal.files, seal.offsets, strict=True):
                        if file.name == name:
                            slot.pins += 1
                            return slot, offset, file.size
        return None

    def pin_extras(self, names: Collection[str]) -> dict[str, Slot]:
        """Those of the files that lie in extra slots. Give each back with `unpin`."""
        with self.lock:
            slots = {file.name: slot for slot in self._slots if slot.extra and slot.seal for file in slot.seal.files}
            found = {name: slots[name] for name in names if name in slots}
            for slot in found.values():
                slot.pins += 1
            return found

    def unpin(self, slot: Slot, seal: Seal | None = None) -> None:
        with self.lock:
            slot.pins, slot.idle = slot.pins - 1, False
            if seal:
                with self._noting():
                    slot.set_seal(seal)
            self.lock.notify_all()

    @contextlib.contextmanager
    def reading(
        self, history: str, snapshot: SnapshotId, name: str, start: int = 0, length: int | None = None
    ) -> Iterator[memoryview]:
        if not (found := self.pin(history, snapshot, name)):
            raise CheckpointError(f"{name} of step {snapshot.step} is no longer in memory")
        slot, offset, size = found
        try:
            length = size - start if length is None else length
            if not 0 <= start <= start + length <= size:
                raise CheckpointError(f"bytes {start} to {start + length} are outside {name} ({size} bytes)")
            yield slot.view(offset + start, length)
        finally:
            self.unpin(slot)

    def take(
        self, size: int, user: int | None, *, optional: bool = False, wait: bool = True, extra: bool = False
    ) -> Slot | None:
        """A pinned slot without a seal. An `optional` one is had only where there is room to spare.

        Without `wait`, a new one's room may still be in the making: see `Slot.await_room`, and `discard`.
        """
        if slot := self._take(size, user, optional=optional, wait=wait, extra=extra):
            slot.extra = extra
        return slot

    def _take(self, size: int, user: int | None, *, optional: bool, wait: bool, extra: bool) -> Slot | None:
        with self.lock:
            if slot := self._reuse(size, user, extra=extra, pressed=False):
                return slot
        if slot := self._create(size, user, times=2 if optional else 1, wait=wait):
            return slot
        if optional:
            self._short(size, "mirroring to this node is off, so losing a node falls back to the last commit")
            return None
        with self.lock:
            if slot := self._reuse(size, user, extra=extra, pressed=True):
                return slot
        if slot := self._create(size, user):
            return slot
        in_folder = not is_url(self.settings.dir)
        spill = self.settings.spill_dir or (self.settings.dir if in_folder else tempfile.gettempdir())
        left = "If this node is lost, delete its .slurmflash-*.slot files there by hand"
        self._short(size, f"saves go straight to files in {spill} (ckpt.spill_dir), which is slower. {left}")
        try:
            return self._add(Slot.create(self._folder, _padded(size), spill), user)
        except OSError as error:
            raise CheckpointError(
                f"no room for {human(size)} in {self._folder.parent.parent}, and none in {spill} "
                f"({error.strerror}); ask for more memory, or set ckpt.shm_dir or ckpt.spill_dir"
            ) from None

    def discard(self, slot: Slot) -> None:
        """One that nobody touches any more. Its memory is free at once, even if it is still mapped."""
        os.truncate(slot.path, 0)
        with self.lock:
            self._delete(slot)

    def take_ahead(self, size: int, user: int) -> Slot | None:
        """As `take`, for a rank's next save. Only a slot that the rank has, and that is free now.

        It cannot be taken back for a rank that is short of room. So there is none unless all have their slots.
        """
        with self.lock:
            owners = [slot.user for slot in self._slots if not (slot.spilled or slot.extra)]
            if any(owners.count(rank) < PREPARED for rank in self._users):
                return None
            for slot in self._slots:
                if slot.user == user and slot.size >= size and not (slot.spilled or slot.extra) and self._free(slot):
                    slot.set_seal(None)
                    slot.pins, slot.idle = 1, True
                    return slot
        return None

    def prepare(self, size: int, user: int, count: int) -> None:
        """Makes sure of `count` slots for a rank's coming saves, as far as there is room to spare."""
        with self.lock:
            ready = sum(slot.user == user and slot.size >= size and not slot.extra for slot in self._slots)
        deadline = time.monotonic() + _GIVE_WAY_S

        def give_way() -> None:
            """A copy on all cores is as slow as the thread that has to share one."""
            with self.lock:
                self.lock.wait_for(lambda: not self._being_written(), deadline - time.monotonic())

        if ready < count and (slot := self._create(size, user, 1 + len(self._users), give_way)):
            self.unpin(slot)

    def trim(self, user: int) -> None:
        """Deletes a rank's slots that hold nothing."""
        with self.lock:
            for slot in [slot for slot in self._slots if slot.user == user and not (slot.seal or slot.pins)]:
                self._delete(slot)

    def _write_settings(self) -> None:
        with self._noting():
            (self._folder / SETTINGS).write_bytes(msgspec.json.encode(self.settings))

    def _reuse(self, size: int, user: int | None, *, extra: bool, pressed: bool) -> Slot | None:
        def own(slot: Slot) -> bool:
            return user is not None and slot.user == user and slot.extra == extra

        def suits(slot: Slot) -> bool:
            stray = slot.user not in self._users and slot.size <= 2 * _padded(size)
            return slot.size >= size and (stray or own(slot))

        free = [slot for slot in self._slots if self._free(slot, pressed=pressed)]
        choices = sorted(filter(suits, free), key=lambda slot: (slot.spilled, slot.user != user, not slot.layout))
        ahead = [s for s in self._slots if own(s) and self._unconfirmed(s) and not self._held(s)]
        ahead.sort(key=lambda slot: slot.used)
        if not choices and len(ahead) > (0 if pressed else _UNCONFIRMED):
            victim = ahead[-2:][0]
            choices, free = [victim] if suits(victim) else [], [*free, victim]
        if not choices:
            for slot in free:  # too small for what this rank saves now, or in the way
                if pressed or own(slot):
                    self._delete(slot)
            return None
        slot = choices[0]
        slot.set_seal(None)
        slot.layout = slot.layout if own(slot) else ""
        slot.user = user
        slot.pins += 1
        return slot

    def _create(
        self,
        size: int,
        user: int | None,
        times: int = 1,
        give_way: Callable[[], None] | None = None,
        *,
        wait: bool = True,
    ) -> Slot | None:
        if room(str(self._folder))[0] >= times * _padded(size):
            with contextlib.suppress(OSError):  # another process took the room first
                return self._add(Slot.create(self._folder, _padded(size), give_way=give_way, wait=wait), user)
        return None

    def _add(self, slot: Slot, user: int | None) -> Slot:
        slot.user, slot.pins = user, 1
        with self.lock:
            self._slots.append(slot)
        return slot

    def _delete(self, slot: Slot) -> None:
        if slot in self._slots:
            self._slots.remove(slot)
        slot.delete()

    def _being_written(self) -> bool:
        return any(slot.pins and not (slot.seal or slot.idle) and slot.user is not None for slot in self._slots)

    def _free(self, slot: Slot, *, pressed: bool = False) -> bool:
        if slot.extra and slot.seal and not slot.pins:
            groups = {file.group for file in slot.seal.files}
            naming = [s for s in self._slots if s.seal and not s.extra and not groups.isdisjoint(s.seal.groups)]
            return not self._frozen and all(self._free(other, pressed=pressed) for other in naming)
        mirrored = self._status and slot.seal and slot.seal.id in self._status.mirror_holds and not pressed
        return not (self._held(slot) or self._unconfirmed(slot) or mirrored)

    def _held(self, slot: Slot) -> bool:
        seal, status = slot.seal, self._status
        if slot.pins or (seal and self._frozen):
            return True
        if not seal or not status:
            return False
        awaits_persist = seal.persist and seal.id.attempt == status.attempt and seal.id.serial > status.seen
        return seal.history == status.history and (awaits_persist or seal.id in status.holds)

    def _unconfirmed(self, slot: Slot) -> bool:
        seal, status = slot.seal, self._status
        if not seal or not status or seal.rank is None or slot.extra or seal.history != status.history:
            return False
        return seal.id.attempt == status.attempt and seal.id.serial > status.whole

    def _short(self, size: int, consequence: str) -> None:
        if consequence not in self._said:
            self._said.add(consequence)
            free, limit = room(str(self._folder))
            self._emit(
                "warning",
                f"a slot needs {human(size)}, but {self._folder.parent.parent} has room for {human(free)} "
                f"more, given {limit}: {consequence}",
            )


def _padded(size: int) -> int:
    """Plain values vary in length from save to save."""
    return aligned(size + (32 << 10))
