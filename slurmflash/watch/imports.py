"""Runs in a worker: notes on its board how long its imports take, up to its first step.

It only looks on, so tracebacks and warnings have no frame of it. Python holds a lock for each module while it
imports that, and drops the lock afterwards. The lifetime of the outermost one is the time that counts.
"""

import importlib._bootstrap
import os
import sys
import threading
import time
import weakref

from slurmflash import progress


class ImportTimer:
    """A finder that finds nothing."""

    def __init__(self) -> None:
        self._importing: object = None

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if self._importing or threading.current_thread() is not threading.main_thread():
            return
        held = getattr(importlib._bootstrap, "_module_locks", {}).get(name)
        if lock := held and held():
            began = time.perf_counter()
            self._importing = weakref.ref(lock, lambda _: self._ended(began))

    def _ended(self, began: float) -> None:
        self._importing = None
        cells = progress.board().cells
        if cells[progress.PID] == os.getpid() and not cells[progress.STEPS]:
            cells[progress.IMPORTING] += time.perf_counter() - began


def install() -> None:
    progress.board().cells[progress.STARTED_AT] = time.time()
    if not any(isinstance(finder, ImportTimer) for finder in sys.meta_path):
        sys.meta_path.insert(0, ImportTimer())
