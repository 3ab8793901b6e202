"""One node's way through a check: it follows the plans, reports, and proposes the next plan when its turn comes.

No node is special, and any may die. Each task has a deadline on the node that does it, and the thread that does
it also beats. So waiting for a node for as long as it beats is a bounded wait.
"""

import itertools
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from msgspec.structs import replace

from slurmflash.check import verdict
from slurmflash.check.records import CHECKS, PairAddress, Plan, Report, Reports, Task, Verdict
from slurmflash.check.work import Work
from slurmflash.config.check import Check
from slurmflash.store import Store
from slurmflash.store.records import decode, encode

_TURN_S = 0.5  # between the looks of the second proposer; the third takes twice that, and so on
_QUICKEST_S, _SLOWEST_S = 0.01, 0.5
_UNORDERED_TURNS = 4
_MISSES = 4


class Abandoned(Exception):
    """The check's answer is no longer wanted."""


@dataclass(frozen=True, kw_only=True)
class CheckGroup:
    id: str  # new for each check, so that no verdict rests on another check's results
    names: tuple[str, ...]  # none on bare metal, where only the count is known
    count: int
    wait: float  # for the roll call
    dead_after: float


def verdict_key(check_id: str) -> str:
    return f"{CHECKS}/{check_id}/verdict.json"


class CheckParticipant:
    def __init__(self, store: Store, check_group: CheckGroup, name: str, settings: Check) -> None:
        self.abandoned = threading.Event()
        self.last_beat = time.monotonic()
        self._store = store
        self._check_group = check_group
        self._name = name
        self._settings = settings
        self._folder = f"{CHECKS}/{check_group.id}"
        self._beats = itertools.count()
        self._heard: dict[str, tuple[bytes | None, int, float]] = {}  # a beat, looks since it was new, the last look
        self._plans = [Plan(stage="roll", nodes=check_group.names)]
        self._reports: dict[int, Reports] = {}

    def run(self, work: Work) -> tuple[Verdict, bool]:
        """The verdict, and whether this node proposed it."""
        self._beat()
        self._store.create(self._key(0, self._name), encode(Report()))
        while True:
            self._plans.append(plan := self._next_plan())
            if plan.verdict:
                if plan.by == self._name or plan.nodes[:1] == (self._name,):
                    self._store.create(verdict_key(self._check_group.id), encode(plan.verdict))
                return plan.verdict, plan.by == self._name
            if task := plan.tasks.get(self._name):
                self._store.create(self._key(self._round, self._name), encode(self._do(work, plan, task)))

    def overtaken(self) -> Verdict | None:
        """After `Abandoned`: the verdict, if the job moved on only because others saw it first."""
        while data := self._store.get(key := f"{self._folder}/plan-{self._round + 1}.json"):
            self._plans.append(decode(Plan, data, self._store.url(key)))
        return self._plans[-1].verdict

    def pause(self, seconds: float) -> None:
        """Every wait of a check goes through here."""
        if self.abandoned.wait(seconds):
            raise Abandoned
        if time.monotonic() - self.last_beat > min(1, self._check_group.dead_after / 5):
            self._beat()

    @property
    def _round(self) -> int:
        return len(self._plans) - 1

    def _key(self, number: int, name: str, what: str = "round") -> str:
        return f"{self._folder}/{what}-{number}/{name}.json"

    def _beat(self) -> None:
        self._store.stamp(f"{self._folder}/beats/{self._name}", b"%020d\n" % next(self._beats))
        self.last_beat = time.monotonic()

    def _polls(self) -> Iterator[float]:
        """Yields the time waited, less and less often."""
        began = time.monotonic()
        while True:
            yield (waited := time.monotonic() - began)
            self.pause(min(max(waited / 20, _QUICKEST_S), _SLOWEST_S))

    def _silent(self, name: str) -> bool:
        """Counts looks, not seconds, so that a store that hangs for everyone silences nobody."""
        beat, misses, read = self._heard.setdefault(name, (None, 0, time.monotonic()))
        if time.monotonic() - read > self._check_group.dead_after / _MISSES:
            newest = self._store.get(f"{self._folder}/beats/{name}")
            misses = misses + 1 if newest == beat else 0
            self._heard[name] = (newest, misses, time.monotonic())
        return misses >= _MISSES

    def _do(self, work: Work, plan: Plan, task: Task) -> Report:
        if plan.stage == "start":
            return work.start()
        for name in task.after:
            self._await(name, self._key(self._round, name))
        if plan.stage == "devices":
            return work.devices(task)
        self._store.create(self._key(self._round, self._name, "meet"), encode(ours := work.listen()))
        key = self._key(self._round, task.partner, "meet")
        data = self._await(task.partner, key)
        return work.link(task, ours, decode(PairAddress, data, key) if data else None, self._round)

    def _await(self, name: str, key: str) -> bytes | None:
        polls = self._polls()
        while (data := self._store.get(key)) is None and not self._silent(name):
            next(polls)
        return data

    def _next_plan(self) -> Plan:
        key, order = f"{self._folder}/plan-{self._round + 1}.json", self._plans[-1].nodes
        unordered = len(order) or zlib.crc32(self._name.encode()) % min(self._check_group.count, _UNORDERED_TURNS)
        interval = _TURN_S * (order.index(self._name) if self._name in order else unordered)
        due, polls = interval if self._round or order else 0, self._polls()
        while (data := self._store.get(key)) is None:
            if (waited := next(polls)) >= due:
                due = waited + interval
                if proposal := self._propose(waited):
                    self._store.create(key, encode(replace(proposal, by=self._name)))
        return decode(Plan, data, self._store.url(key))

    def _propose(self, waited: float) -> Plan | None:
        check_group = self._check_group
        reported = self._reported(self._round)
        if not self._round:
            if len(reported) < check_group.count and waited < check_group.wait:
                return None
            return verdict.after_roll_call(reported, check_group.names, check_group.count, check_group.wait)
        tasks = self._plans[-1].tasks
        if not all([self._silent(name) for name in tasks if name not in reported]):  # noqa: C419 (time them all)
            return None
        for number in range(1, self._round):
            if number not in self._reports:  # the plan that followed says whose reports counted
                counted = self._plans[number].tasks.keys() - self._plans[number + 1].absent.keys()
                self._reports[number] = self._read(number, counted)
        newest = self._read(self._round, reported & tasks.keys())
        reports = [*(self._reports[number] for number in range(1, self._round)), newest]
        return verdict.after_round(check_group.id, list(zip(self._plans[1:], reports, strict=True)), self._settings)

    def _reported(self, number: int) -> set[str]:
        files = self._store.list(f"{self._folder}/round-{number}")
        return {file.removesuffix(".json") for file in files if file.endswith(".json")}

    def _read(self, number: int, names: Collection[str]) -> Reports:
        keys = [self._key(number, name) for name in names]
        found = zip(names, keys, self._each(self._store.get, keys), strict=True)
        return {name: decode(Report, data, self._store.url(key)) for name, key, data in found}

    def _each(self, request: Callable[[str], bytes | None], keys: Sequence[str]) -> Iterator[bytes | None]:
        with ThreadPoolExecutor(16, "check") as pool:
            for data in pool.map(request, keys):
                self.pause(0)
                yield data
