"""A node's part in finding hangs. At rest it makes one request to the store per tick.

Every node answers requests for stacks. The first node judges the answers, since a job hangs only if that node's
ranks are quiet too. It asks when they are; any node asks when a phase of its own has run out, a rank of its own is
stopped, or one of its collectives is about to time out. Without an answer from every node there is no verdict.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from slurmflash.config.watch import Hang
from slurmflash.errors import NewerFormatError, StoreError
from slurmflash.rendezvous.core import StopRequest
from slurmflash.rendezvous.driver import impatient
from slurmflash.rendezvous.records import Blame, Cause, Failure, Phase
from slurmflash.store.records import encode, printable
from slurmflash.watch import diagnosis, survey
from slurmflash.watch.context import WatchContext
from slurmflash.watch.records import Answer, Rank

_ANSWERS_S = 15
_LONGEST_GLANCE_S = 30  # between two looks at the collectives of quiet workers
_STALL_S = 3  # beyond a tick
_OVERDUE_S = 0.5  # one request that times out is no stall of the store, and must not restart the timers


class HangWatcher:
    def __init__(self, context: WatchContext, settings: Hang) -> None:
        self._context = context
        self._store = impatient(context.store, _OVERDUE_S)
        self._settings = settings
        self._judges = context.state.members[0] == context.me
        self._tick = context.state.policy.tick
        self._look_after = min(filter(None, [settings.timeout, settings.start_timeout, settings.look_after]))
        self._answered = ""
        self._surveyed = -math.inf  # when
        self._pause = self._look_after  # until the first node asks again
        self._glanced, self._expiry = -math.inf, math.inf  # when; and when a verdict on its own collectives is due
        self._warned_at = -1  # the job's number of steps
        self._verdict: tuple[StopRequest, list[int]] | None = None

    @property
    def stop_request(self) -> StopRequest | None:
        """It lapses if the workers move on before it is granted, as they may while the store is away."""
        verdict = self._verdict
        return verdict[0] if verdict and verdict[1] == self._beats() else None

    def run(self) -> None:
        unprepared = self._judges
        while True:
            began = time.monotonic()
            if self._context.ended.wait(self._tick):
                return
            try:
                token = survey.asked(self._store, self._context.state.generation)
                if unprepared:
                    survey.prepare(self._store)
                    unprepared = False
                # Storage that was away, or a job that was suspended, has held up the workers as it did us.
                if time.monotonic() - began > self._tick + _STALL_S:
                    self._forget()
                self._round(token)
            except (StoreError, NewerFormatError):
                self._forget()

    def _forget(self) -> None:
        self._verdict = None
        for probe in self._context.probes:
            probe.forget()

    def _beats(self) -> list[int]:
        return [probe.read().beats for probe in self._context.probes]

    def _round(self, token: str) -> None:
        context = self._context
        ranks = [probe.glance() for probe in context.probes]
        if token in ("", self._answered):
            if not self._should_ask(ranks):
                return
            token = survey.ask(self._store, context.state.generation)
        beats = self._beats()
        with ThreadPoolExecutor(len(context.probes), "stacks") as pool:
            found = list(pool.map(lambda probe: probe.examine(), context.probes))
        ranks = [replace(probe.glance(), **fields) for probe, fields in zip(context.probes, found, strict=True)]
        survey.answer(self._store, token, context.me.name, ranks)
        self._answered, self._pause = token, self._look_after
        if self._judges and (answers := survey.gather(self._store, context.state, token, _ANSWERS_S)):
            if not answers.silent and context.state.phase is Phase.RUNNING and not context.ended.is_set():
                self._judge(answers.ranks, beats)
            survey.tidy(self._store, context.state.generation)
        self._surveyed = time.monotonic()

    def _should_ask(self, ranks: list[Rank]) -> bool:
        if self._context.state.phase is not Phase.RUNNING or self.stop_request:  # parked workers are not hung
            return False
        waited = time.monotonic() - self._surveyed
        if any(diagnosis.overdue(rank) and waited >= (rank.allowance or 0) / 2 for rank in ranks):
            return True
        if waited >= self._look_after and any(r.state == "stopped" and r.quiet >= self._look_after for r in ranks):
            return True
        if self._times_out(diagnosis.quiet_for(ranks)) and waited >= diagnosis.BRIEFLY_S:
            return True
        return self._judges and waited >= self._pause and diagnosis.quiet_for(ranks) >= self._look_after

    def _times_out(self, quiet: float) -> bool:
        now = time.monotonic()
        if quiet < diagnosis.BRIEFLY_S:
            self._glanced, self._expiry = -math.inf, math.inf
        elif now >= min(self._expiry, self._glanced + min(quiet / 2, _LONGEST_GLANCE_S)):
            left = diagnosis.until_timeout(one for probe in self._context.probes for one in probe.operations())
            self._glanced, self._expiry = now, now + (left if left > 0 else math.inf)
            return left <= 0
        return False

    def _judge(self, ranks: list[Rank], beats: list[int]) -> None:
        context, state = self._context, self._context.state
        left = diagnosis.time_left(ranks, self._settings)
        self._pause = min(left, self._look_after)
        if self.stop_request or all(rank.state == "exited" for rank in ranks):
            return
        headline, details = diagnosis.headline(ranks), diagnosis.describe(ranks)
        odd, _ = diagnosis.odd_ones(ranks)
        fields = {"attempt": state.attempt, "ranks": [rank.rank for rank in odd], "nodes": [rank.node for rank in odd]}
        if left <= 0 and beats == self._beats():
            self._store.put(key := f"watch/hang-{state.attempt}.json", encode(Answer(ranks=tuple(ranks))))
            context.emit("hang", f"the job hangs: {headline}\n{details}", **fields)
            failure = Failure(
                generation=state.generation,
                node=odd[0].node if odd else "",
                rank=odd[0].rank if odd else -1,
                helper="" if odd else "the attempt",
                blame=Blame.POSSIBLE if len({rank.node for rank in odd}) == 1 else Blame.NONE,
                time=time.time(),
                summary=f"hang: {headline}",
                details=details,
                log=printable(context.store.url(key)),
            )
            cause = Cause(kind="failure", text=str(failure), failure=failure)
            self._verdict = (StopRequest(generation=state.generation, cause=cause, now=True), beats)
            context.wake()
        elif diagnosis.quiet_for(ranks) >= self._settings.look_after:
            if self._warned_at != (steps := sum(rank.steps for rank in ranks)):
                self._warned_at = steps
                advice = "It may be at work, so it goes on; hang.timeout sets a limit"
                context.emit("quiet", f"the job is quiet: {headline}. {advice}\n{details}", **fields)
