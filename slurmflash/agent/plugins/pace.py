"""Under Slurm: measures how long saves and persists take, so that the job can stop in time before its limit."""

import collections
import threading
import time
from typing import Any

from msgspec.structs import replace

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.errors import SlurmflashError
from slurmflash.rendezvous.records import State
from slurmflash.slurm.pace import read_pace
from slurmflash.slurm.timing import PACE, Pace
from slurmflash.store.records import encode

_RECENT = 8
_WORTH_WRITING = 1.2
_RETRY_S = 5
_CLOSE_S = 2


class PaceMeter(Plugin):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._pace = Pace()
        self._persists: collections.deque[float] = collections.deque(maxlen=_RECENT)
        self._save: tuple[int, int | None, float | None] = (-1, None, None)  # generation, step, and since when
        self._news = threading.Event()
        self._writing = threading.Lock()
        node.console.listeners.append(self._overhear)
        threading.Thread(target=self._write, name="pace", daemon=True).start()

    def poll(self, state: State, group: WorkerGroup | None) -> None:
        if not group or not state.training or state.members[0] != self._node.me:
            return
        checkpoints, now = self._node.checkpoints, time.monotonic()
        generation, step, since = self._save
        if generation != group.generation:
            self._save = (group.generation, checkpoints.highest_step, None)
        elif step != checkpoints.highest_step:
            self._save = (generation, checkpoints.highest_step, now)
            if since and now - since > _WORTH_WRITING * (self._pace.save_gap_s or 0):
                self._note(save_gap_s=now - since)
        if checkpoints.asked and not self._pace.listens:
            self._note(listens=True)

    def close(self, state: State | None) -> None:
        deadline = time.monotonic() + _CLOSE_S  # the last persist may be the only one that was measured
        while (self._news.is_set() or self._writing.locked()) and time.monotonic() < deadline:
            time.sleep(0.01)

    def _overhear(self, kind: str, text: str = "", /, **fields: Any) -> None:
        if kind == "commit":
            self._persists.append(fields["seconds"])
            slowest, known = max(self._persists.copy()), self._pace.persist_s or 0
            if not known / _WORTH_WRITING <= slowest <= known:
                self._note(persist_s=slowest)

    def _note(self, **measured: Any) -> None:
        self._pace = replace(self._pace, **measured)
        self._news.set()

    def _write(self) -> None:
        while self._news.wait():
            try:
                with self._writing:
                    self._news.clear()
                    new, old = self._pace, read_pace(self._node.store)
                    merged = Pace(
                        persist_s=new.persist_s or old.persist_s,
                        save_gap_s=new.save_gap_s or old.save_gap_s,
                        listens=new.listens or old.listens,
                    )
                    self._node.store.put(PACE, encode(merged))
            except SlurmflashError:
                time.sleep(_RETRY_S)
                self._news.set()


def create(job: Job, node: Node) -> Plugin | None:
    return PaceMeter(node) if job.launch.series else None
