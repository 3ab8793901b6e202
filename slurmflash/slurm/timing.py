"""When to stop ahead of a time limit. Pure: no file, process or clock."""

from dataclasses import dataclass

from slurmflash.store.records import Record

PACE = "slurm/pace.json"
_MARGIN_S = 60
_GUESS_S = 300
_MOST_OF_LIMIT = 0.75
_PERSISTS = 3  # one that is under way, the last one, and as much again as one for a bad day


class Pace(Record, frozen=True, kw_only=True):
    """What the run has measured of itself, in this allocation or an earlier one."""

    persist_s: float | None = None  # the slowest of the last few
    save_gap_s: float | None = None  # the longest time between two saves
    listens: bool = False  # the script calls `should_stop`


@dataclass(frozen=True)
class Leads:
    """Seconds before the limit."""

    ask: float  # the workers stop at their next save
    force: float  # they are ended, and the newest whole step in memory is committed


def leads(limit_s: float, pace: Pace, margin_s: float | None) -> Leads:
    """They always leave time to train. Else one very slow persist would stop every later allocation at its start."""
    guess = min(_GUESS_S, limit_s / 8)
    margin = min(_MARGIN_S, limit_s / 4) if margin_s is None else margin_s
    most = max(_MOST_OF_LIMIT * limit_s - margin, 0)
    force = margin + (guess if pace.persist_s is None else min(_PERSISTS * pace.persist_s, most))
    wait = guess if pace.save_gap_s is None else min(2 * pace.save_gap_s + 2, limit_s / 8)
    return Leads(ask=force + wait, force=force)
