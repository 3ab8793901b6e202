"""Keeps `save` and `load` from running other ranks into the process group's timeout, or else says why they do.

Ranks meet in torch's key-value store. A collective could be matched with one of the script's own.
"""

import contextlib
import os
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from slurmflash.errors import CheckpointError, SlurmflashError
from slurmflash.net.client import Client
from slurmflash.snapshot.format.model import About, name_ranks
from slurmflash.snapshot.memory.home import digest
from slurmflash.snapshot.server import messages

_SAVER_GRACE_S = 30  # a script may load on its ranks in turn, with a barrier in between
_READER_GRACE_S = 0.1  # a rank that does not save may never load
_LOOK_S = 0.25
_SAVER, _ANY, _INSIDE = 1 << 40, 1 << 20, 1  # three counts in one number: of arrivals, and of ranks still loading
_REASONS: dict[type, str] = {
    messages.OpenFolder: "for storage and the other nodes to open the checkpoint folder (ckpt.timeout)",
    messages.GetSource: "for the checkpoint to be read from storage (ckpt.timeout)",
    messages.LocateFiles: "for files from another node's memory",
    messages.LeaseSlot: "for a slot in shared memory, or for storage to finish the persist before (ckpt.max_wait)",
    messages.AwaitCommits: "for storage to finish a persist (ckpt.timeout)",
}
_loads: Counter[str] = Counter()  # of this process, for each folder
_unattended: set[str] = set()  # folders whose savers have been seen not to load together
_calls: dict[int, tuple[float, Callable[[float, float], None]]] = {}  # in progress, by thread: since when; its report
_watcher: list[threading.Thread] = []
os.register_at_fork(after_in_child=_calls.clear)
os.register_at_fork(after_in_child=_watcher.clear)


def group_timeout() -> float | None:
    """The shortest of any process group, in seconds."""
    found = []
    for group in list(dist.distributed_c10d._world.pg_map) if _grouped() else ():
        for device in group._device_types:
            with contextlib.suppress(AttributeError, RuntimeError):  # MPI's has no options
                found.append(group._get_backend(device).options._timeout.total_seconds())
    return min(found, default=None)


@contextlib.contextmanager
def explained(call: str, rank: int, client: Client, warn: Callable[[str], None]) -> Iterator[None]:
    """If the block takes half the process group's timeout, another thread says what it is waiting for."""
    thread = threading.get_ident()

    def report(seconds: float, timeout: float) -> None:
        if (request := client.pending.get(thread)) is not None:
            why = "waiting " + _REASONS.get(type(request), f"for {client.who} to answer `{type(request).__name__}`")
        else:
            place = traceback.extract_stack(sys._current_frames()[thread], 1)[0]
            why = f"now in {place.name} ({place.filename}:{place.lineno})"
        key = f"slurmflash/said/{time.time() // timeout}/{why}"
        if (store := _store()) is None or _add(store, key, 1) <= 2:  # thousands of ranks may wait for the same
            limit = f"A collective that waits for it fails after {timeout:g} s, the process group's timeout"
            warn(f"rank {rank} has been in {call} for {seconds:.0f} s, {why}. {limit}")

    if not _watcher and _grouped():
        _watcher.append(threading.Thread(target=_watch, name="slurmflash-waits", daemon=True))
        _watcher[0].start()
    outermost = _calls.setdefault(thread, (time.monotonic(), report))[1] is report
    try:
        yield
    finally:
        if outermost:
            _calls.pop(thread, None)


def _watch() -> None:
    while True:
        time.sleep(_LOOK_S)
        for thread, (began, report) in list(_calls.items()):
            seconds = time.monotonic() - began
            with contextlib.suppress(KeyError, SlurmflashError):  # the call has ended meanwhile
                if seconds > _LOOK_S and (timeout := group_timeout()) and seconds > timeout / 2:
                    del _calls[thread]
                    report(seconds, timeout)


class LoadBarrier:
    """Holds the ranks in one `load` until none is still loading. For one that has not begun, it waits only a while."""

    def __init__(self, folder: str, generation: int, rank: int, about: About) -> None:
        self._store = _store() if about.world_size > 1 else None
        self._folder, self._rank, self._about = folder, rank, about
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        series = f"slurmflash/{restart}/{digest(folder)}/{generation}/load"
        self._key = f"{series}/{_loads[series]}"
        self._saves = rank in about.ranks
        self._expects_savers = self._saves or not _loads[series]  # one that only reads may do so again at any time
        self._began = time.monotonic()
        _loads[series] += 1
        self._note("began", _SAVER * self._saves + _ANY + _INSIDE)

    def leave(self) -> None:
        self._note("ended", -_INSIDE)

    def wait(self, limit: float, warn: Callable[[str], None]) -> None:
        if self._store is None:
            return
        began, timeout = time.monotonic(), group_timeout() or limit
        grace = min(timeout / 2, _SAVER_GRACE_S) if self._expects_savers and self._folder not in _unattended else 0
        told = False
        while counts := _add(self._store, self._key, 0):
            now, savers, arrived, inside = time.monotonic(), counts // _SAVER, counts % _SAVER // _ANY, counts % _ANY
            absent = savers < len(self._about.ranks)
            if inside and now - began > limit:
                raise CheckpointError(
                    f"{self._loading()} had not finished loading {limit:g} s after rank {self._rank} (ckpt.timeout)"
                )
            if inside and not told and now - began > timeout / 2:
                told = True
                if _add(self._store, f"{self._key}/told", 1) == 1:
                    warn(f"the ranks that have loaded have waited {now - began:.0f} s in load for {self._loading()}")
            expected = absent and now - began < grace
            expected |= arrived < self._about.world_size and now - self._began < _READER_GRACE_S
            if not (inside or expected):
                if absent and grace:
                    _unattended.add(self._folder)
                    late = name_ranks(sorted(set(self._about.ranks) - self._ranks("began")))
                    if _add(self._store, f"{self._key}/left", 1) == 1:
                        warn(f"{late} did not call load within {grace:g} s of rank {self._rank}, which goes on")
                return
            time.sleep(min(max((now - began) / 10, 0.001), 1))

    def _note(self, what: str, change: int) -> None:
        if self._store is not None:
            with contextlib.suppress(dist.DistError):
                self._store.append(f"{self._key}/{what}", f"{self._rank} ")
            _add(self._store, self._key, change)

    def _ranks(self, what: str) -> set[int]:
        assert self._store is not None
        return set(map(int, self._store.get(f"{self._key}/{what}").split()))

    def _loading(self) -> str:
        return name_ranks(sorted(self._ranks("began") - self._ranks("ended")))


def _grouped() -> bool:
    return dist.is_available() and dist.is_initialized()


def _store() -> Any:
    return dist.distributed_c10d._get_default_store() if _grouped() and dist.get_backend() != "fake" else None


def _add(store: Any, key: str, amount: int) -> int:
    """0 if the store has gone, as it does when the rank that hosts it has finished."""
    try:
        return int(store.add(key, amount))
    except dist.DistError:
        return 0
