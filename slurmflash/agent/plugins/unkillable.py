"""Starts no worker beside a process of an earlier one. If that outlives SIGKILL for long, the node is faulty."""

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.check.policy import removal
from slurmflash.proc import descendants
from slurmflash.rendezvous.core import StopRequest
from slurmflash.rendezvous.records import State

_PATIENCE_S = 50  # freeing much pinned memory takes a while


class Unkillable(Plugin):
    def __init__(self, name: str) -> None:
        self._name = name
        self._group: WorkerGroup | None = None

    def may_start(self, state: State) -> bool:
        return not self._stuck()

    def poll(self, state: State, group: WorkerGroup | None) -> StopRequest | None:
        self._group = last = group or self._group
        if group or not (last and state.training and state.member(self._name)) or last.stopping_for < _PATIENCE_S:
            return None
        if not (stuck := ", ".join(self._stuck()[:3])):
            return None
        why = f"faulty: {stuck} cannot be killed, and may be stuck in a driver or a file system"
        return removal(state, f"{self._name} is {why}", {self._name: why})

    def _stuck(self) -> list[str]:
        return list(filter(None, map(descendants.describe, self._group.survivors()))) if self._group else []


def create(job: Job, node: Node) -> Plugin:
    return Unkillable(node.me.name)
