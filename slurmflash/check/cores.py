"""Times work on a CPU core, whose speed comes and goes with its neighbours: another thread on the same core, or
another virtual machine, slows it by a third for seconds on end.

So a repeat counts as the fastest one, unless it slept, was stopped or had to wait for a core.
"""

import contextlib
import os
import resource
import time
from collections.abc import Callable
from pathlib import Path

_REPEATS_PER_CORE = 8


class CoreTimer:
    """`shared`: other nodes use this machine, so a wait for a free core says nothing about this one."""

    def __init__(self, *, shared: bool) -> None:
        self._shared = shared
        self._cores = sorted(os.sched_getaffinity(0))
        self._repeats = 0
        self._fastest = float("inf")
        self._interrupted: list[float] = []

    @property
    def seconds(self) -> float:
        """For one repeat."""
        return self._fastest + sum(max(0, spent - self._fastest) for spent in self._interrupted) / self._repeats

    def time(self, work: Callable[[], object]) -> None:
        if self._shared:
            os.sched_setaffinity(0, [self._cores[self._repeats // _REPEATS_PER_CORE % len(self._cores)]])
        waited, sleeps = _waited_for_a_core(), _sleeps()
        began = time.perf_counter()
        work()
        spent = time.perf_counter() - began
        slept, waited = _sleeps() > sleeps, _waited_for_a_core() - waited
        os.sched_setaffinity(0, self._cores)
        self._repeats += 1
        self._fastest = min(self._fastest, spent)
        if slept or (waited and not self._shared):
            self._interrupted.append(spent - waited if self._shared else spent)


def _sleeps() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw


def _waited_for_a_core() -> float:
    with contextlib.suppress(OSError, IndexError, ValueError):
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    return 0
