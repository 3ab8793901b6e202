"""Passes SIGUSR1 and SIGUSR2 on to the workers. Under cgroups, Slurm signals only the first process of a step."""

import queue

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.proc.signals import on_script_signal
from slurmflash.rendezvous.records import State


class SignalRelay(Plugin):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe to use in a signal handler
        on_script_signal(self._receive)

    def poll(self, state: State, group: WorkerGroup | None) -> None:
        while not self._received.empty():
            number = self._received.get()
            if group:
                self._node.spawner.signal([worker.child for worker in group.workers], number)

    def _receive(self, number: int) -> None:
        self._received.put(number)
        self._node.wake()


def create(job: Job, node: Node) -> Plugin:
    return SignalRelay(node)
