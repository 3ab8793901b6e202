"""Passes SIGUSR1 and SIGUSR2 on to the workers. Under cgroups, Slurm signals only the first process of a step."""

import queue

from slurmflash.agent.crew import Crew
from slurmflash.agent.duties import Duty
from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.proc.signals import on_script_signal
from slurmflash.rendezvous.records import State


class SignalRelay(Duty):
    def __init__(self, node: Node) -> None:
        self._node = node
        self._received: queue.SimpleQueue[int] = queue.SimpleQueue()  # safe to use in a signal handler
        on_script_signal(self._receive)

    def poll(self, state: State, crew: Crew | None) -> None:
        while not self._received.empty():
            number = self._received.get()
            if crew:
                self._node.spawner.signal([worker.child for worker in crew.workers], number)

    def _receive(self, number: int) -> None:
        self._received.put(number)
        self._node.wake()


def create(job: Job, node: Node) -> Duty:
    return SignalRelay(node)
