"""A run's id and token, which the first agent ever to start chooses."""

import secrets
import time
from typing import TypeVar

from slurmflash.errors import DamagedError
from slurmflash.store import Store
from slurmflash.store.records import Record, decode, encode

R = TypeVar("R", bound=Record)


class Run(Record, frozen=True, kw_only=True):
    id: str
    created: float


class Token(Record, frozen=True, kw_only=True):
    secret: str


def run_id(store: Store) -> str:
    return _settle(store, "run.json", Run(id=secrets.token_hex(8), created=time.time()), private=False).id


def token(store: Store) -> str:
    return _settle(store, "token", Token(secret=secrets.token_hex(32)), private=True).secret


def _settle(store: Store, key: str, proposal: R, *, private: bool) -> R:
    if (data := store.get(key)) is None:
        if store.create(key, encode(proposal), private=private):
            return proposal
        data = store.get(key)
    try:
        return decode(type(proposal), data, store.url(key))
    except DamagedError as error:
        raise DamagedError(f"{error}; with no job running, delete it, and the next one makes a new one") from None
