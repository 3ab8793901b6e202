"""The layout of a checkpoint folder, and finding what is in it.

    step-120/commit-3.20.json           the commit record of attempt 3's save 20. Write-once
    step-120/.metadata                  what stock DCP reads
    step-120/3.20-9f2c41d0/             one persist's files. No other persist ever writes here
    step-120/3.20-9f2c41d0/done-n1.json a node's marker: its files are whole

Where a step has several commit records, the greatest counts.
"""

import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from slurmflash.errors import DamagedError
from slurmflash.snapshot.model import About, File, Name, SnapshotId
from slurmflash.store import FOLDER, Store
from slurmflash.store.records import Record, decode

LONGEST_RECORD = 256 << 20


class Marker(Record, frozen=True, kw_only=True):
    id: SnapshotId
    about: About
    files: tuple[File, ...]
    writers: int  # markers in all


class Commit(Record, frozen=True, kw_only=True):
    id: SnapshotId
    about: About
    time: float
    folder: Name
    files: tuple[File, ...]
    derived: tuple[File, ...]  # for other loaders; slurmflash does not read them


@dataclass(frozen=True)
class Listing:
    records: list[SnapshotId]  # oldest first
    persists: list[tuple[SnapshotId, str]]  # every persist's folder, committed or not

    @property
    def commits(self) -> list[SnapshotId]:
        return sorted({snapshot.step: snapshot for snapshot in self.records}.values())


def step_folder(step: int) -> str:
    return f"step-{step}"


def commit_key(snapshot: SnapshotId) -> str:
    return f"{step_folder(snapshot.step)}/commit-{snapshot.attempt}.{snapshot.serial}.json"


def new_persist_folder(snapshot: SnapshotId) -> str:
    return f"{step_folder(snapshot.step)}/{snapshot.attempt}.{snapshot.serial}-{secrets.token_hex(4)}"


def scan(store: Store, steps: list[int] | None = None) -> Listing:
    if steps is None:
        found = [re.fullmatch(r"step-(0|[1-9]\d*)", name, re.ASCII) for name in store.list()]
        steps = [int(match[1]) for match in found if match]
    records, persists = [], []
    with ThreadPoolExecutor(16) as threads:
        listings = (threads.map if len(steps) > 4 else map)(store.list, map(step_folder, steps))
        for step, names in zip(steps, listings, strict=True):
            for name, size in names.items():
                if match := re.fullmatch(r"commit-(\d+)\.(\d+)\.json", name, re.ASCII):
                    records.append(SnapshotId(int(match[1]), int(match[2]), step))
                elif size == FOLDER and (match := re.fullmatch(r"(\d+)\.(\d+)-[0-9a-f]{8}", name, re.ASCII)):
                    snapshot = SnapshotId(int(match[1]), int(match[2]), step)
                    persists.append((snapshot, f"{step_folder(step)}/{name}"))
    return Listing(sorted(records), sorted(persists))


def read_commit(store: Store, snapshot: SnapshotId) -> Commit:
    where = store.url(commit_key(snapshot))
    data = store.get(commit_key(snapshot), 0, LONGEST_RECORD + 1)
    if data and len(data) > LONGEST_RECORD:
        raise DamagedError(f"{where} is over the limit of {LONGEST_RECORD >> 20} MiB")
    commit = decode(Commit, data, where)
    if commit.id != snapshot:
        raise DamagedError(f"{where} describes another snapshot, of step {commit.id.step}")
    return commit
