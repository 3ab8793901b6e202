"""The save intervals that lose the least time, by Young's formula: sqrt(2 x cost x time between faults). Pure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from slurmflash.report.history import Attempt, RunHistory
from slurmflash.report.incidents import FAULTS, Incident

_COMMITS_APART = 2  # persists closer than this many commit times would hold up `save`


@dataclass
class Interval:
    setting: str
    cost: float  # seconds, of one save or commit
    faults: int  # that it has to protect against; with none, the advice assumes one
    between_faults: float
    now: float  # the mean interval so far
    best: float


def intervals(
    history: RunHistory, attempts: Sequence[Attempt], incidents: Sequence[Incident], worked: float
) -> list[Interval]:
    """`worked` is the time in which steps were taken."""
    faults = [incident for incident in incidents if incident.kind in FAULTS and incident.kind != "excluded"]
    found = []
    if worked and (saves := sum(attempt.saves for attempt in attempts)):
        stall = sum(attempt.stalled for attempt in attempts) / saves
        found.append(_interval("ckpt.every", stall, len(faults), worked, saves))
    if worked and history.commits:
        # Training goes on beside a commit, so its whole time is an upper bound of its cost.
        forgot = [fault for fault in faults if fault.source == "storage" or fault.kind == "died"]
        persist = _interval(
            "ckpt.persist_every", history.commit_s / history.commits, len(forgot), worked, history.commits
        )
        persist.best = max(persist.best, _COMMITS_APART * persist.cost)
        found.append(persist)
    return found


def _interval(setting: str, cost: float, faults: int, worked: float, count: int) -> Interval:
    between = worked / max(faults, 1)
    return Interval(setting, cost, faults, between, worked / count, math.sqrt(2 * max(cost, 0) * between))
