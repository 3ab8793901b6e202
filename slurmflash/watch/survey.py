"""Asks every node for its workers' stacks, through the store. A newer request replaces an older one."""

import contextlib
import re
import secrets
import time
from dataclasses import dataclass

from slurmflash.errors import DamagedError, StoreError
from slurmflash.rendezvous.records import State
from slurmflash.store import Store
from slurmflash.store.records import decode, encode
from slurmflash.watch.records import ANSWERS, ASK, Answer, Rank

_POLL_S, _POLL_S_PER_NODE = 0.1, 0.002
_REQUEST = b"%012d %s\n"  # of constant size, as it is overwritten in place


@dataclass(frozen=True)
class Survey:
    ranks: list[Rank]
    silent: list[str]  # nodes that have not answered


def prepare(store: Store) -> None:
    """Makes the file that all nodes poll, since a folder takes several requests to be sure that one is missing."""
    with contextlib.suppress(StoreError):  # all works without it
        store.create(ASK, _REQUEST % (0, b"-" * 16))


def ask(store: Store, generation: int) -> str:
    store.stamp(ASK, _REQUEST % (generation, (token := secrets.token_hex(8)).encode()))
    return token


def asked(store: Store, generation: int) -> str:
    """The token of the newest request in a generation, if there is one."""
    match = re.fullmatch(rb"(\d{12}) ([0-9a-f]{16})\n", store.get(ASK) or b"")
    return match[2].decode() if match and int(match[1]) == generation else ""


def answer(store: Store, token: str, node: str, ranks: list[Rank]) -> None:
    store.put(f"{ANSWERS}/{token}/{node}", encode(Answer(ranks=tuple(ranks))))


def gather(store: Store, state: State, token: str, patience: float) -> Survey | None:
    """The answers, once all are there or none has come for `patience` seconds. None if it has been replaced."""
    silent = dict.fromkeys(member.name for member in state.members)
    ranks: list[Rank] = []
    heard = time.monotonic()
    while True:
        for name in silent.keys() & store.list(f"{ANSWERS}/{token}").keys():
            with contextlib.suppress(DamagedError):
                ranks += decode(Answer, store.get(key := f"{ANSWERS}/{token}/{name}"), key).ranks
                del silent[name]
                heard = time.monotonic()
        if not silent or time.monotonic() > heard + patience:
            return Survey(sorted(ranks, key=lambda rank: rank.rank), list(silent))
        if asked(store, state.generation) not in (token, ""):
            return None
        time.sleep(_POLL_S + _POLL_S_PER_NODE * len(state.members))


def tidy(store: Store, generation: int) -> None:
    """Deletes the answers to all but the newest request."""
    tokens = store.list(ANSWERS).keys()  # first, so that a request which is made meanwhile is spared
    for token in tokens - {asked(store, generation)}:
        for name in store.list(f"{ANSWERS}/{token}"):
            store.delete(f"{ANSWERS}/{token}/{name}")
        store.discard_folder(f"{ANSWERS}/{token}")
