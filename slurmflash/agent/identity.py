"""A run's id, which its first agent ever chooses, and the token that admits one job's agents to their peer ports."""

import itertools
import os
import secrets
import stat
import time
from collections.abc import Callable
from typing import TypeVar

from slurmflash.errors import DamagedError, StoreDenied, StoreError
from slurmflash.rendezvous.driver import newest_state
from slurmflash.rendezvous.records import Launch, Phase
from slurmflash.snapshot.memory.home import digest
from slurmflash.store import Store
from slurmflash.store.folder import FolderStore
from slurmflash.store.records import Record, decode, encode

R = TypeVar("R", bound=Record)
_TOKENS = "tokens"
_OTHERS = stat.S_IRWXG | stat.S_IRWXO


class RunIdentity(Record, frozen=True, kw_only=True):
    id: str
    created: float


class Token(Record, frozen=True, kw_only=True):
    secret: str


def run_identity(store: Store) -> RunIdentity:
    return _settle(store, "run.json", RunIdentity(id=secrets.token_hex(8), created=time.time()), private=False)


def token(store: Store, launch: Launch, warn: Callable[[str], None]) -> str:
    """The secret that all agents of a launch share, from a file that only this user can read.

    It is for agents that no launcher has given one. On bare metal a launch's id is used again, and its file may have
    been opened to others meanwhile, or put there by them. So the files are numbered, and we take our newest.
    """
    stem = f"{_TOKENS}/{digest(launch.id)}"
    key = _choose_file(store, stem, launch, warn) if isinstance(store, FolderStore) else f"{stem}.0"
    return _settle(store, key, _new_token(), private=True).secret


def _new_token() -> Token:
    return Token(secret=secrets.token_hex(32))


def _choose_file(store: FolderStore, stem: str, launch: Launch, warn: Callable[[str], None]) -> str:
    owner, mode = _private_access(store)
    if mode & _OTHERS:
        warn(f"{store.root} cannot keep a file private, so whoever can read it can reach this job's peer ports")
    newest, exposed = "", False
    for number in itertools.count():
        key = f"{stem}.{number}"
        # Asked first, because whoever has begun the launch has by then made any newer file.
        will_do = bool(newest) and (not exposed or _is_open(store, launch))
        if not _exists(store, key):
            if will_do:
                break
            store.create(key, encode(_new_token()), private=True)
        if (found := _access(store, key))[0] == owner:
            newest, exposed = key, bool(found[1] & _OTHERS & ~mode)
    if exposed:  # a new one would cut us off from the agents that have this one
        warn(f"others can read {store.url(newest)}, which admits to this job's peer ports; the next job gets a new one")
    return newest


def _is_open(store: Store, launch: Launch) -> bool:
    state = newest_state(store)
    return state is not None and state.launch.id == launch.id and state.phase is not Phase.CLOSED


def _private_access(store: FolderStore) -> tuple[int, int]:
    """The owner and mode that a private file of ours has here. A mount may map the one and ignore the other."""
    store.create(key := f"{_TOKENS}/probe-{secrets.token_hex(8)}", b"", private=True)
    try:
        return _access(store, key)
    finally:
        store.delete(key)


def _access(store: FolderStore, key: str) -> tuple[int, int]:
    try:
        found = os.lstat(store.url(key))
    except OSError as error:
        raise StoreError(f"cannot read {store.url(key)}: {error.strerror}") from None
    return found.st_uid, found.st_mode


def _exists(store: FolderStore, key: str) -> bool:
    try:
        return store.size(key) is not None
    except StoreDenied:
        return True


def _settle(store: Store, key: str, proposal: R, *, private: bool) -> R:
    if (data := store.get(key)) is None:
        if store.create(key, encode(proposal), private=private):
            return proposal
        data = store.get(key)
    try:
        return decode(type(proposal), data, store.url(key))
    except DamagedError as error:
        raise DamagedError(f"{error}; with no job running, delete it, and the next one makes a new one") from None
