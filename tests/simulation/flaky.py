"""How long a dead node takes to be replaced while the store fails a share of all requests.

`python -m simulation.flaky NODES SCHEDULES [SHARE [DEAD_AFTER]]` in tests/ prints the distribution.
"""

import math
import sys

from simulation.world import World, sharing_records
from slurmflash.rendezvous.records import Phase, Policy

KINDS = ("refused request", "request that times out")
_LONGEST = 20  # times dead_after


def replace_a_node(seed, size, kind, share=0.05, dead_after=30):
    """The seconds from a member's loss of power until all others are in a full generation without it, and the world.

    No ping is answered, as behind a firewall, so only its heartbeats keep a live node in the job.
    """
    names = tuple(f"n{index}" for index in range(size + 1))
    world = World(Policy(least=size, most=size, expected=names, dead_after=dead_after), seed, saves=False)
    for name in names:
        world.at(world.random.random(), world.start, name)

    def trains():
        head = world.head
        if not head or head.phase is not Phase.RUNNING:
            return False
        placed = all(world.agents[member.id].alive for member in head.members)
        return placed and all(agent.state and agent.state.seq == head.seq for agent in world.living())

    with sharing_records():
        world.until(trains, "the first generation", 60)
        world.odds = {kind: share, "lost ping": 1}
        world.run(dead_after * world.random.uniform(0.1, 0.5))
        victim = world.agents[world.random.choice(world.head.members).id]
        victim.powered = False
        victim.exit()
        died = world.now
        while not trains():
            if world.now - died > _LONGEST * dead_after:
                return math.inf, world
            world.run(0.1)
    return world.now - died, world


if __name__ == "__main__":
    size, count, *more = sys.argv[1:]
    for kind in KINDS:
        times = sorted(replace_a_node(seed, int(size), kind, *map(float, more))[0] for seed in range(int(count)))
        median, most = (times[math.ceil(part * len(times)) - 1] for part in (0.5, 0.99))
        print(f"{kind}: least {times[0]:.1f} s, median {median:.1f} s, 99% {most:.1f} s, longest {times[-1]:.1f} s")
