"""Writes `progress` events: the first node now and then, and every node when its workers have ended."""

from slurmflash import progress
from slurmflash.agent.crew import Crew
from slurmflash.agent.duties import Duty
from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.rendezvous.records import State

_SHORTEST_S, _LONGEST_S = 2, 30  # between events; a tenth of the attempt's age


class Progress(Duty):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._crew: Crew | None = None
        self._due = 0.0  # the crew's age
        self._before = progress.Reading()

    def may_start(self, state: State) -> bool:
        self.close(state)  # the boards are about to be wiped
        return True

    def poll(self, state: State, crew: Crew | None) -> None:
        if crew is not self._crew:
            self.close(state)
            self._crew, self._due, self._before = crew, _SHORTEST_S, progress.Reading()
        if crew and state.members[:1] == (self._node.me,) and crew.age >= self._due:
            self._due = crew.age + min(max(crew.age / 10, _SHORTEST_S), _LONGEST_S)
            self._tell(crew, final=False)

    def close(self, state: State | None) -> None:
        if self._crew:
            self._tell(self._crew, final=True)
        self._crew = None

    def _tell(self, crew: Crew, *, final: bool) -> None:
        now, before = progress.of_node(self._node.home.path, len(crew.workers)), self._before
        steps, since = (before.steps, before.step_at) if before.steps else (1, now.first_step_at)
        rate = (now.steps - steps) / (now.step_at - since) if now.step_at > since else 0
        if rate or not before.steps:
            self._before = now
        self._node.console.emit(
            "progress",
            attempt=crew.attempt,
            final=final,
            steps=now.steps,
            first_step_at=now.first_step_at,
            step_at=now.step_at,
            rate=round(rate, 5),
            saved=now.saved,
            saved_at=now.saved_at,
            unsaved=now.unsaved,
            saves=now.saves,
            stalled=round(now.stalled, 5),
        )


def create(job: Job, node: Node) -> Duty:
    return Progress(node)
