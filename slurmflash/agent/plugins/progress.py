"""Writes `progress` events: the first node now and then, and every node when its workers have ended."""

from slurmflash import progress
from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.rendezvous.records import State

_SHORTEST_S, _LONGEST_S = 2, 30  # between events; a tenth of the attempt's age


class Progress(Plugin):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._group: WorkerGroup | None = None
        self._due = 0.0  # the worker group's age
        self._before = progress.Reading()

    def may_start(self, state: State) -> bool:
        self.close(state)  # the boards are about to be wiped
        return True

    def poll(self, state: State, group: WorkerGroup | None) -> None:
        if group is not self._group:
            self.close(state)
            self._group, self._due, self._before = group, _SHORTEST_S, progress.Reading()
        if group and state.members[:1] == (self._node.me,) and group.age >= self._due:
            self._due = group.age + min(max(group.age / 10, _SHORTEST_S), _LONGEST_S)
            self._tell(group, final=False)

    def close(self, state: State | None) -> None:
        if self._group:
            self._tell(self._group, final=True)
        self._group = None

    def _tell(self, group: WorkerGroup, *, final: bool) -> None:
        now, before = progress.of_node(self._node.boards.values()), self._before
        steps, since = (before.steps, before.step_at) if before.steps else (1, now.first_step_at)
        rate = (now.steps - steps) / (now.step_at - since) if now.step_at > since else 0
        if rate or not before.steps:
            self._before = now
        self._node.console.emit(
            "progress",
            attempt=group.attempt,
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


def create(job: Job, node: Node) -> Plugin:
    return Progress(node)
