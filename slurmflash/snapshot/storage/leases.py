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


@contextlib.contextmanager
def reading(store: Store, step: int) -> Iterator[None]:
    """A reader that may not write goes without a lease."""
    store = copy.copy(store)
    store.retry_for = 0
    keys: list[str] = []
    done = threading.Event()

    def renew() -> None:
        key = f"{FOLDER}/{step}-{int(time.time()) + _LEASE_S}-{secrets.token_hex(4)}"
        keys.append(key)  # a request that fails may have taken effect
        with contextlib.suppress(StoreError):
            store.put(key, b"")

    def keep() -> None:
        while not done.wait(_RENEW_S):
            renew()

    renew()
    threading.Thread(target=keep, name="lease", daemon=True).start()
    try:
        yield
    finally:
        done.set()
        with contextlib.suppress(StoreError):
            for key in keys:
                store.delete(key)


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
