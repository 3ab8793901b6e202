"""Bad nodes, remembered across jobs: one file for each, so that jobs need no lock."""

import contextlib
import os
import time
from urllib.parse import quote

from slurmflash.config.values import location
from slurmflash.errors import DamagedError, NewerFormatError
from slurmflash.store import open_store
from slurmflash.store.records import Record, decode, encode, printable


class BadNode(Record, frozen=True, kw_only=True):
    node: str
    cluster: str  # several may share a home folder, and their names for nodes
    reason: str
    job: str
    since: float
    until: float


class Memory:
    def __init__(self, folder: str) -> None:
        """`folder` is the setting slurm.nodes_dir."""
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self.folder = location("slurm.nodes_dir", folder or f"{state}/slurmflash/nodes")
        self._store = open_store(self.folder, retry_for=2, request_timeout=5)

    def remember(self, node: str, cluster: str, reason: str, job: str, seconds: float) -> None:
        now = time.time()
        bad = BadNode(node=node, cluster=cluster, reason=printable(reason), job=job, since=now, until=now + seconds)
        self._store.ensure()
        self._store.put(_key(node, cluster), encode(bad))

    def forgive(self, node: str, cluster: str) -> None:
        self._store.delete(_key(node, cluster))

    def recall(self, cluster: str | None = None) -> list[BadNode]:
        """Those that have not expired, the newest first."""
        found = []
        for name in self._store.list():
            if name.endswith(".json"):
                with contextlib.suppress(DamagedError, NewerFormatError):  # which must keep no job from starting
                    found.append(decode(BadNode, self._store.get(name), name))
        current = [bad for bad in found if bad.until > time.time() and cluster in (None, bad.cluster)]
        return sorted(current, key=lambda bad: -bad.since)


def _key(node: str, cluster: str) -> str:
    return f"{quote(node, safe='')}@{quote(cluster, safe='')}.json"
