"""Divides a run's wall time among its uses. Pure.

The spans are laid end to end from the first event to the last, so they add up to the wall time whatever the
nodes' clocks say. Save stalls are too short to be spans, and are taken out of their attempt's training.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from slurmflash.rendezvous.records import Phase
from slurmflash.report.history import Attempt, LaunchHistory, active_at

USES = {
    "training": "steps that were kept",
    "queue": "between jobs, or waiting for nodes or an edit",
    "startup": "rendezvous, node checks, imports and the script's own set-up",
    "detection": "from the last step until a fault was acted on",
    "restore": "loading the checkpoint",
    "redone": "steps that were lost, and taken again",
    "stalls": "inside the calls of save",
    "shutdown": "from the last step to a planned end, with the last commit",
}


@dataclass
class Span:
    use: str
    start: float
    end: float
    blame: int | None = None  # the attempt whose end this is a cost of


class TimeBreakdown:
    def __init__(self, launches: list[LaunchHistory], *, running: bool) -> None:
        self.spans: list[Span] = []
        self.seconds = dict.fromkeys(USES, 0.0)
        attempts = [attempt for launch in launches for attempt in launch.attempts]
        self.sees_steps = any(attempt.furthest for attempt in attempts)
        self.sees_saves = any(attempt.saves or attempt.restore for attempt in attempts)
        self._now = launches[0].began if launches else 0.0
        self._blame: int | None = None
        self._next = dict(pairwise(attempt.number for attempt in attempts))
        self._resumed = {attempt.number: attempt.resumed for attempt in attempts}
        self._kept = self._kept_steps(attempts)
        for launch in launches:
            self._until("queue", launch.began)
            for attempt, following in pairwise([*launch.attempts, None]):
                assert attempt
                going_on = running and launch is launches[-1] and not following
                self._attempt(attempt, following.began if following else launch.ended, going_on=going_on)
            self._until("shutdown" if launch.attempts and launch.closed else "startup", launch.ended)

    def _kept_steps(self, attempts: list[Attempt]) -> dict[int, float]:
        """For each attempt, the lowest step that any later one went back to."""
        kept, floor = {}, math.inf
        for attempt in reversed(attempts):
            kept[attempt.number] = floor
            floor = min([floor, *(step for _, step in attempt.rollbacks)])
            if attempt.resumed is not None:
                floor = min(floor, attempt.resumed)
            elif attempt.furthest and self.sees_saves:  # it began again from nothing
                floor = -1
        return kept

    def _until(self, use: str, end: float, blame: int | None = None) -> None:
        if end <= self._now:
            return
        blame = None if use == "training" else self._blame if blame is None else blame
        if self.spans and (self.spans[-1].use, self.spans[-1].blame) == (use, blame):
            self.spans[-1].end = end
        else:
            self.spans.append(Span(use, self._now, end, blame))
        self.seconds[use] += end - self._now
        self._now = end

    def _attempt(self, attempt: Attempt, limit: float, *, going_on: bool) -> None:
        """`limit` is the start of the next one, or the end of the launch."""
        after = [state for state in attempt.states if state.attempt == attempt.number]
        noticed = next((state.time for state in after if state.phase in (Phase.FORMING, Phase.SAVING)), None)
        ended = min(filter(None, [noticed, attempt.dismissed, limit]))
        self._until("startup", attempt.began)
        if attempt.restore:
            self._until("startup", min(attempt.restored_at - attempt.restore_s, ended))
            self._until("restore", min(attempt.restored_at, ended))
        if attempt.furthest:
            self._train(attempt, ended)
        else:
            self._until("startup" if self.sees_steps else "training", ended)
        if going_on and not noticed:
            self._until("training" if attempt.furthest else "startup", limit)
            return
        self._blame, cause = attempt.number, attempt.cause()
        planned = cause and cause.kind not in ("failure", "lost")
        self._until("shutdown" if planned else "detection", ended)
        if short := next((s.time for s in after if s.phase is Phase.SAVING and not s.outcome), None):
            self._until("startup", min(short, limit))
            self._until("queue", limit)

    def _train(self, attempt: Attempt, ended: float) -> None:
        seen = attempt.furthest
        assert seen
        step_s = (seen.step_at - seen.first_step_at) / (seen.count - 1) if seen.count > 1 else 0
        self._until("startup", min(seen.first_step_at - step_s, ended))
        saved = sorted({*attempt.saved, *([] if seen.saved is None else [(seen.saved_at, seen.saved)])})
        last = active_at(seen)
        # A node that died has told only of its last look. The step that the next attempt found tells of more.
        found = self._resumed.get(self._next.get(attempt.number, -1))
        if saved and found is not None and found > (step := attempt.step or 0):
            last += (found - step) * step_s
            saved.append((last, found))
        last, before = min(last, ended), {use: self.seconds[use] for use in ("training", "redone")}
        at, step = self._now, attempt.resumed or 0
        for time, reached in [*sorted([*saved, *attempt.rollbacks]), (last, None)]:
            later = [target for when, target in attempt.rollbacks if when >= time]
            floor = min([self._kept[attempt.number], *later])
            if reached is None or reached <= step:  # steps after the save at `step`
                share = float(step < floor)
            else:
                share = min(max((floor - step) / (reached - step), 0), 1)
            self._until("training", min(at + share * (time - at), last))
            self._until("redone", min(time, last), attempt.number)
            at, step = time, step if reached is None else reached
        spent = {use: self.seconds[use] - seconds for use, seconds in before.items()}
        if total := sum(spent.values()):
            stalled = min(attempt.stalled, total)
            self.seconds["stalls"] += stalled
            for use, seconds in spent.items():
                self.seconds[use] -= stalled * seconds / total
