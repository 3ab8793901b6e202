"""Deletes old commits and the remains of failed persists. Files that others put there stay."""

import re

from slurmflash.errors import DamagedError
from slurmflash.snapshot import catalog
from slurmflash.store import Store

_OURS = re.compile(r"(rank-\d+|shared-\w+-\d+|values)\.(distcp|json)|done-.+\.json|metadata")


def retire(store: Store, keep: int) -> list[int]:
    """Call it after a commit, which is then known to be good. Returns the steps that went.

    A record goes before its files, so a crash leaves no commit that lacks them. The next call finishes up.
    """
    listing = catalog.scan(store)
    if not listing.commits:
        return []
    kept = listing.commits[-keep:]
    steps = {snapshot.step for snapshot in kept}
    for snapshot in listing.records:
        if snapshot not in kept:
            store.delete(catalog.commit_key(snapshot))
    for snapshot, folder in listing.persists:
        if snapshot > kept[-1]:
            continue  # it may still be being written
        if snapshot in kept:
            if sum(other == snapshot for other, _ in listing.persists) == 1:
                continue
            try:
                if folder.endswith("/" + catalog.read_commit(store, snapshot).folder):
                    continue
            except DamagedError:
                continue
        discard(store, folder, whole_step=snapshot.step not in steps)
    return sorted({snapshot.step for snapshot in listing.records} - steps)


def discard(store: Store, folder: str, *, whole_step: bool) -> None:
    step = folder.partition("/")[0]
    if whole_step and not any(name.endswith(".distcp") for name in store.list(step)):
        store.delete(f"{step}/.metadata")
    for name in sorted(store.list(folder)):  # markers first
        if _OURS.fullmatch(name):
            store.delete(f"{folder}/{name}")
    store.discard_folder(folder)
    if whole_step:
        store.discard_folder(step)
