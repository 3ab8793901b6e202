"""Which node is a straggler. Pure: step times go in, votes and verdicts come out.

The rules:

- Only a rank's own work counts, not its waiting. It must be slow in three quarters of a window's steps.
- Ranks that are known to do the same work are compared directly. Any other rank is compared with its own first
  steps, and is slow only as far as the voter's ranks have not slowed down too.
- What costs the job less than a tenth of a step is left alone.
- A node's jury is its nearest members, two on each side. More than half of them must vote against it.
"""

import statistics
from collections import deque
from collections.abc import Iterable, Mapping, Sequence

from slurmflash.config.watch import Straggler
from slurmflash.watch.records import StepPace, Timing, Vote

_LEAST_COST = 0.1
_REACH = 2


class Window:
    """One rank's recent steps."""

    def __init__(self, rank: int, settings: Straggler) -> None:
        self._rank = rank
        self._settings = settings
        self._steps: deque[tuple[float, float, float]] = deque()  # when seen, own work, whole step
        self._first: list[float] = []
        self._began: float | None = None

    def add(self, now: float, times: Iterable[tuple[float, float]]) -> None:
        for own, whole in times:
            self._began = now if self._began is None else self._began
            self._steps.append((now, own, whole))
            if len(self._first) < self._settings.steps:
                self._first.append(own)
        while len(self._steps) > self._settings.steps and self._steps[0][0] <= now - self._settings.window:
            self._steps.popleft()

    def timing(self, now: float, steps: int, replicas: int) -> Timing | None:
        """None until a whole window has been seen."""
        if self._began is None or now - self._began < self._settings.window or len(self._steps) < self._settings.steps:
            return None
        own = sorted(step[1] for step in self._steps)
        return Timing(
            rank=self._rank,
            replicas=replicas,
            steps=steps,
            count=len(own),
            low=own[len(own) // 4],
            usual=own[len(own) // 2],
            first=statistics.median(self._first),
            whole=statistics.median(step[2] for step in self._steps),
        )


def jury(names: Sequence[str], name: str) -> list[str]:
    """Also those whom `name` votes on. A node alone compares its own ranks."""
    place = names.index(name)
    near = (names[(place + offset) % len(names)] for offset in range(-_REACH, _REACH + 1))
    return sorted(set(near) - {name}) or [name]


def vote(own: Sequence[Timing], suspects: Sequence[Timing], ratio: float) -> Vote | None:
    """Against the slowest of another node's ranks, if it is slow beside the voter's own."""
    votes = [_compare(suspect, [peer for peer in own if _comparable(peer, suspect)]) for suspect in suspects]
    return max((found for found in votes if found and found.ratio >= ratio), key=lambda v: v.ratio, default=None)


def verdict(name: str, jurors: Sequence[str], paces: Mapping[str, StepPace]) -> tuple[Vote, int] | None:
    """The middle vote against a node and the number of votes, if they are a majority."""
    votes = [paces[juror].votes[name] for juror in jurors if juror in paces and name in paces[juror].votes]
    if 2 * len(votes) <= len(jurors):
        return None
    return sorted(votes, key=lambda vote: vote.ratio)[len(votes) // 2], len(votes)


def _comparable(peer: Timing, suspect: Timing) -> bool:
    """Their windows overlap by half. Those of a node that has lost the store grow old."""
    return peer.rank != suspect.rank and 2 * abs(peer.steps - suspect.steps) <= min(peer.count, suspect.count)


def _compare(suspect: Timing, peers: Sequence[Timing]) -> Vote | None:
    if twins := [peer.usual for peer in peers if peer.replicas and peer.replicas == suspect.replicas]:
        expected, basis = statistics.median(twins), "on ranks with the same work"
    elif drifts := [peer.usual / peer.first for peer in peers if peer.first]:
        expected, basis = suspect.first * max(1, statistics.median(drifts)), "going by its first steps"
    else:
        return None
    if expected <= 0 or suspect.low - expected < _LEAST_COST * suspect.whole:
        return None
    reason = (
        f"the own work of rank {suspect.rank} takes {1000 * suspect.usual:.0f} ms a step, against "
        f"{1000 * expected:.0f} ms {basis} ({suspect.usual / expected:.2f} x over {suspect.count} steps)"
    )
    return Vote(rank=suspect.rank, ratio=suspect.low / expected, reason=reason)
