"""What coordination asks of the store: up to 4,096 simulated agents, and then 64 real ones."""

import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import HERE, SLURMFLASH, running, until

from slurmflash.rendezvous.driver import newest_state
from slurmflash.store import open_store

sys.path.insert(0, str(HERE.parent / "tests"))
from simulation.scale import Cost, Fleet

SIZES = (4, 64, 512, 4096)
REAL = 64
REST_S = 15
DOLLARS_PER_GET, DOLLARS_PER_OTHER = 0.0004 / 1000, 0.005 / 1000  # S3 Standard, us-east-1; deleting is free
PROGRAM = """#!/bin/sh
echo "attempt $SLURMFLASH_ATTEMPT is up: $RANK of $WORLD_SIZE"
exec sleep 600
"""


def measure(folder: Path) -> Iterator[str]:
    for size in SIZES:
        yield from simulated(size)
    yield from real(folder)


def simulated(size: int) -> Iterator[str]:
    def line(name: str, cost: Cost) -> str:
        requests, nodes = cost.requests.total(), size + 1
        return (
            f"  {name:16} {cost.seconds:5.1f} s {requests:8} requests ({requests / nodes:4.1f} a node) "
            f"{cost.names:8} names listed ({cost.names / nodes:5.1f} a node)  ${dollars(cost):.4f}"
        )

    yield f"{size} simulated nodes and a spare (simulated seconds; heartbeats are counted too)"
    fleet = Fleet(size)
    yield line("first rendezvous", fleet.form())
    fleet.wait(size / 64 + 3)  # the joins are pruned
    cost, median, most = fleet.rest(REST_S)
    daily = dollars(cost) / REST_S * 86400 / (size + 1)
    yield f"  at rest: {median:.2f} requests a node a second (busiest node {most:.2f}); ${daily:.2f} a node a day"
    yield line("a worker fails", fleet.restart())
    yield line("node 0 is lost", fleet.lose([0])[0])
    yield line("the job finishes", fleet.finish())


def dollars(cost: Cost) -> float:
    others = sum(cost.requests[method] for method in ("list", "put", "stamp", "create"))
    return cost.requests["get"] * DOLLARS_PER_GET + others * DOLLARS_PER_OTHER


def real(folder: Path) -> Iterator[str]:
    (program := folder / "worker.sh").write_text(PROGRAM)
    program.chmod(0o755)
    log = folder / "log"
    settings = [f"run.dir={folder}/run", f"nodes.local={REAL}", "worker.warm=false", "check.on_start=false"]

    def all_up(attempt: int) -> float:
        began = time.monotonic()
        pattern = rf"attempt {attempt} is up: (\d+) of {REAL}"
        until(lambda: len(set(re.findall(pattern, log.read_text()))) == REAL, f"attempt {attempt}", 300)
        return time.monotonic() - began

    with running([*SLURMFLASH, "run", *settings, "--", program], log, cwd=folder) as job:
        yield f"{REAL} real agents on a folder, with cold workers and no torch"
        yield f"  from the command to all workers running: {all_up(0):.1f} s"
        time.sleep(3)
        next(process for process in job.children(recursive=True) if process.name() == "sleep").kill()
        yield f"  from a killed worker to all running again: {all_up(1):.1f} s"
        state = newest_state(open_store(f"{folder}/run"))
        assert state and len(state.members) == REAL and state.failures == 1, state
