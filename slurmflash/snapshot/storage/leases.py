"""Leases that keep retention away from a step while someone reads it.

A reader writes its lease and then reads the commit record; retention deletes the record and then looks for
leases before it touches the files. So a reader that has seen the record also finds the files. A lease's name
says when it ends, which frees the step if its reader dies.
"""

import contextlib
import copy
import re
import secrets
import threading
import time
from collections.abc import Iterator

from slurmflash.errors import StoreError
from slurmflash.store import Store

FOLDER = ".readers"
_LEASE_S = 900  # far more than clocks differ
_RENEW_S = 120


def take(store: Store, step: int, seconds: float = 0) -> str:
    """A lease for at least that long. A reader that may not write goes without, and does not notice."""
    key = f"{FOLDER}/{step}-{int(time.time() + seconds) + _LEASE_S}-{secrets.token_hex(4)}"
    with contextlib.suppress(StoreError):
        _impatient(store).put(key, b"")
    return key


def end(store: Store, lease: str) -> None:
    with contextlib.suppress(StoreError):
        _impatient(store).delete(lease)


@contextlib.contextmanager
def reading(store: Store, step: int) -> Iterator[None]:
    """Holds a lease, and renews it, for as long as the context is open."""
    held, done = [take(store, step)], threading.Event()

    def renew() -> None:
        while not done.wait(_RENEW_S):
            held.append(take(store, step))

    threading.Thread(target=renew, name="lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        for lease in held:
            end(store, lease)


def _impatient(store: Store) -> Store:
    store = copy.copy(store)
    store.retry_for = 0
    return store


def being_read(store: Store) -> set[int]:
    """The steps. Also clears away the leases that have ended."""
    steps = set()
    for name in store.list(FOLDER):
        if match := re.fullmatch(r"(\d+)-(\d+)-[0-9a-f]{8}", name, re.ASCII):
            if int(match[2]) > time.time():
                steps.add(int(match[1]))
            else:
                store.delete(f"{FOLDER}/{name}")
    return steps
