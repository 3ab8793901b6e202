"""Deletes old commits and the remains of failed persists. Files that others put there stay."""

import re
from collections.abc import Callable, Collection

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import DamagedError
from slurmflash.snapshot.format.model import SnapshotId, human
from slurmflash.snapshot.storage import catalog, leases, publishing
from slurmflash.snapshot.storage.catalog import Listing
from slurmflash.store import Store

_OURS = re.compile(r"(rank-\d+|shared-\w+-\d+|values)\.(distcp|json)|done-.+\.json|metadata(-.+)?|file-\d+-\d+(\.pt)?")


def chosen(listing: Listing, settings: Ckpt) -> set[SnapshotId]:
    """The commits that the settings and the pins keep."""
    every = settings.keep_every
    periodic = [commit for commit in listing.commits if every and commit.step % every == 0]
    return {*listing.commits[-settings.keep :], *periodic, *listing.pins.values()}


def staying(listing: Listing, settings: Ckpt, good: SnapshotId) -> set[SnapshotId]:
    """What stays beside `good`, the commit that was just made."""
    # What is later than `good` may be the work of a newer job, or still being written.
    later = [snapshot for snapshot in listing.records if snapshot > good]
    # Higher steps that no rollback has voided are from a run that this one did not resume.
    higher = [snapshot for snapshot in listing.commits if snapshot.step > good.step]
    return {good, *chosen(listing, settings), *later, *higher}


def retire(
    store: Store, settings: Ckpt, good: SnapshotId, needed: Callable[[Listing], Collection[SnapshotId]]
) -> list[int]:
    """`good` was just committed, and stays whatever else is there. Returns the steps that went.

    A record goes before its files, so a crash leaves no commit that lacks them. The next call finishes up.
    """
    listing = catalog.scan(store)
    if good not in listing.commits:
        return []
    kept = {*staying(listing, settings, good), *needed(listing)}
    for step in listing.empty:  # a crash came just before the last of its deleting
        if step < good.step:
            store.discard_folder(catalog.step_folder(step))
    if len(listing.persists) == len(listing.records) == len(kept):
        return []
    read = leases.being_read(store)
    kept |= {snapshot for snapshot in listing.records if snapshot.step in read}
    steps = {snapshot.step for snapshot in kept}
    for snapshot in listing.records:
        if snapshot not in kept:
            store.delete(catalog.commit_key(snapshot))
    for name, snapshot in listing.pin_marks:
        if snapshot.step not in steps and snapshot < good:
            store.delete(catalog.pin_key(name, snapshot))
    read = leases.being_read(store)
    busy = steps | {snapshot.step for snapshot, _ in listing.persists if snapshot > good}
    for snapshot, folder in listing.persists:
        if snapshot <= good and snapshot.step not in read:
            if snapshot not in kept or _left_over(store, listing, snapshot, folder):
                _discard(store, folder, None if snapshot.step in busy else good)
    return sorted({snapshot.step for snapshot in listing.records} - steps)


def _left_over(store: Store, listing: Listing, snapshot: SnapshotId, folder: str) -> bool:
    """Whether a commit's files are in another folder than this one, which is then from a failed try."""
    if sum(other == snapshot for other, _ in listing.persists) == 1:
        return False
    try:
        return folder != catalog.read_commit(store, snapshot).path
    except DamagedError:
        return False


def abandon(store: Store, snapshot: SnapshotId, folder: str) -> None:
    """Deletes a persist that seemed to fail, unless it was complete after all and another node has committed it.

    This deletes the markers and then looks for a record; a committer writes the record and then looks for the markers.
    """
    for name in store.list(folder):
        if name.startswith("done-"):
            store.delete(f"{folder}/{name}")
    if snapshot not in catalog.scan(store, [snapshot.step]).records:
        _discard(store, folder)


def _discard(store: Store, folder: str, newest: SnapshotId | None = None) -> None:
    """Deletes a persist. With `newest`, its step goes too, unless a later persist has begun there meanwhile."""
    step = folder.partition("/")[0]
    names = store.list(step) if newest else {}
    begun = [(int(match[1]), int(match[2])) for name in names if (match := re.match(r"(\d+)\.(\d+)-", name))]
    whole_step = newest and all(each <= (newest.attempt, newest.serial) for each in begun)
    if whole_step and not any(name.endswith(".distcp") for name in names):
        store.delete(f"{step}/.metadata")
    for name in names if whole_step else ():
        if re.fullmatch(r"unshown-\d+\.\d+", name):
            store.delete(f"{step}/{name}")
    for name in sorted(store.list(folder)):  # markers first
        if _OURS.fullmatch(name):
            store.delete(f"{folder}/{name}")
        elif name.startswith(publishing.STAGE):
            publishing.delete_tree(store, f"{folder}/{name}")
    store.discard_folder(folder)
    if whole_step:
        store.discard_folder(step)


def shortage(store: Store, settings: Ckpt, size: int, present: int) -> str:
    """A warning if commits of `size` will not fit, with `present` of them there already."""
    free, count = store.free(), settings.keep + 1
    if free is None or free >= size * (count - min(present, settings.keep)):
        return ""
    return (
        f"the checkpoints will not fit in {store.root}: ckpt.keep={settings.keep} and the one being written take "
        f"{count} x {human(size)} = {human(count * size)}, but {human(free)} are free"
    )
