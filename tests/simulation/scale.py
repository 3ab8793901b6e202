"""What jobs of many simulated nodes ask of the store."""

import statistics
from collections import Counter
from dataclasses import dataclass

from simulation.world import World, sharing_records
from slurmflash.rendezvous.records import Phase, Policy


@dataclass
class Cost:
    seconds: float
    requests: Counter
    names: int


class Fleet:
    """`size` nodes and a spare, with the default settings, on a store that answers in 2 to 20 ms."""

    def __init__(self, size, *, least=None, dead_after=30):
        names = tuple(f"n{index}" for index in range(size + 1))
        policy = Policy(least=least or size, most=size, expected=names, dead_after=dead_after)
        self.world = world = World(policy, saves=False)
        self.agents = []
        for name in names:
            world.at(world.random.random(), lambda name=name: self.agents.append(world.start(name)))

    def form(self):
        """Runs until every agent is in the next generation."""
        world = self.world
        before = world.head.generation if world.head else -1

        def formed():
            head = world.head
            running = head and head.phase is Phase.RUNNING and head.generation > before
            return running and all(agent.state and agent.state.seq == head.seq for agent in world.living())

        return self._cost(lambda: world.until(formed, "a new generation", 600, step=0.05))

    def rest(self, seconds):
        """The cost, and the requests per second of the median and of the busiest agent."""
        before = {agent: agent.requests for agent in self.world.living()}
        cost = self.wait(seconds)
        rates = [(agent.requests - count) / seconds for agent, count in before.items()]
        return cost, statistics.median(rates), max(rates)

    def wait(self, seconds):
        return self._cost(lambda: self.world.run(seconds))

    def restart(self):
        self.world.failures += self.member(1).fail("ValueError")
        return self.form()

    def lose(self, ranks):
        """The cost from the moment that the first of them is missed, and the seconds until then."""
        world, before, began = self.world, self.world.head, self.world.now
        for agent in map(self.member, ranks):
            agent.powered = False
            agent.exit()
        self._cost(lambda: world.until(lambda: world.head is not before, "the loss to be noticed", 600, step=0.01))
        noticed = world.now - began
        return self.form(), noticed

    def finish(self):
        self.world.work_is_done = True
        return self._cost(lambda: self.world.until(lambda: not self.world.living(), "the end", 600, step=0.05))

    def member(self, rank):
        return self.world.agents[self.world.head.members[rank].id]

    def _cost(self, work):
        store = self.world.store
        began, requests, names = self.world.now, store.requests.copy(), store.names_listed
        with sharing_records():
            work()
        return Cost(self.world.now - began, store.requests - requests, store.names_listed - names)
