"""Numbers each start of the workers, in the checkpoint folder, so that two starts never share an id.

The records also carry the folder's `history`, a random name. When a folder is deleted and made again, its
history changes, and whatever an earlier run left in memory is not taken for its own.
"""

import re
import secrets

from slurmflash.errors import DamagedError, StoreDenied, StoreError
from slurmflash.snapshot.storage import catalog
from slurmflash.store import Store
from slurmflash.store.records import Record, decode, encode

FOLDER = ".attempts"
_KEPT = 8
_TRIES = 20


class AttemptRecord(Record, frozen=True, kw_only=True):
    number: int
    history: str
    nonce: str = ""


def newest(store: Store) -> AttemptRecord | None:
    return _newest(store, _numbers(store))


def begin(store: Store, at_least: int | None) -> tuple[AttemptRecord, str]:
    """A session's attempt, and why it may not write, if so. Without `at_least`, it is only a last flush."""
    if at_least is None:
        last = newest(store)
        return AttemptRecord(number=-1, history=last.history if last else ""), ""
    try:
        store.ensure()
        if newest(store) is None:  # commits may have been copied here without the rest
            listing = catalog.scan(store)
            used = [*(record.attempt for record in listing.records), *(void.attempt for void in listing.voids)]
            at_least = max(at_least, max(used, default=-1) + 1)
        return open_attempt(store, at_least), ""
    except StoreDenied as error:  # loading needs no more than to read
        return AttemptRecord(number=-1, history=secrets.token_hex(8)), str(error)


def open_attempt(store: Store, at_least: int) -> AttemptRecord:
    for _ in range(_TRIES):
        numbers = _numbers(store)
        last = _newest(store, numbers)
        attempt = AttemptRecord(
            number=max([at_least, *(number + 1 for number in numbers)]),
            history=last.history if last else secrets.token_hex(8),
            nonce=secrets.token_hex(8),
        )
        if store.create(_key(attempt.number), encode(attempt)):
            for number in numbers[:-_KEPT]:
                store.delete(_key(number))
            return attempt
    raise StoreError(f"other jobs keep opening {store.root}; gave up after {_TRIES} tries")


def _key(number: int) -> str:
    return f"{FOLDER}/{number:08}.json"


def _numbers(store: Store) -> list[int]:
    return sorted(int(name[:8]) for name in store.list(FOLDER) if re.fullmatch(r"\d{8}\.json", name, re.ASCII))


def _newest(store: Store, numbers: list[int]) -> AttemptRecord | None:
    for number in reversed(numbers):
        try:
            return decode(AttemptRecord, store.get(_key(number)), store.url(_key(number)))
        except DamagedError:
            continue  # the one before has the same history
    return None
