"""From the freezing of a whole node to the next finished step, with a spare: three nodes, steps of 50 ms."""

import contextlib
import re
import time
from collections.abc import Iterator
from pathlib import Path

from common import HERE, SLURMFLASH, row, running, until

DEAD_AFTER_S = 5
NAMES = "abcd"


def measure(folder: Path) -> Iterator[str]:
    settings = [f"run.dir={folder}/run", "nodes.max=3", f"rdzv.dead_after={DEAD_AFTER_S}", "agent.address=127.0.0.1"]
    script = ["--", HERE / "small_job.py", "slurmflash", folder, 0.05]
    notes = folder / "steps-0.txt"
    notes.touch()

    def steps() -> list[tuple[str, float]]:
        return [(pid, float(at)) for pid, _, at in map(str.split, notes.read_text().splitlines())]

    beyond = []
    with contextlib.ExitStack() as stack:
        agents = {
            name: stack.enter_context(
                running([*SLURMFLASH, "run", *settings, f"agent.name={name}", *script], folder / name)
            )
            for name in NAMES
        }
        until(steps, "the first step")
        for number in range(6):
            time.sleep(3 + number / 6)  # at a different moment of the heartbeat each time
            members = re.findall(r"3 ranks on ([\w, ]+)", (folder / "a").read_text())[-1].split(", ")
            victim = agents[members[number % 3]]
            frozen, known = [victim, *victim.children(recursive=True)], {pid for pid, _ in steps()}
            for process in frozen:
                process.suspend()
            began = time.time()
            try:
                new = until(lambda: [at for pid, at in steps() if pid not in known], "training to go on")  # noqa: B023
            finally:
                for process in reversed(frozen):
                    process.resume()
            beyond.append(new[0] - began - DEAD_AFTER_S)
    yield row("lost node to next step, less rdzv.dead_after", beyond)
