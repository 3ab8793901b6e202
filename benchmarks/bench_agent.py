"""What an idle agent costs: four nodes on a shared folder, whose workers have saved and now sleep."""

import time
from collections.abc import Iterator
from pathlib import Path

from common import HERE, SLURMFLASH, running, until

WATCH_S = 30
SCRIPT = """
import time, torch, slurmflash
ckpt = slurmflash.Checkpointer()
for step in range(5):
    ckpt.save(step, {"x": torch.ones(16 << 20)}, persist=True)
ckpt.wait()
print("asleep")
time.sleep(600)
"""


def measure(folder: Path) -> Iterator[str]:
    (script := folder / "sleeper.py").write_text(SCRIPT)
    log = folder / "log"
    with running(
        [*SLURMFLASH, "run", f"run.dir={folder}/run", "nodes.local=4", "check.on_start=false", "--", script],
        log,
        cwd=HERE,
    ) as job:
        until(lambda: log.read_text().count("asleep") == 4, "the workers to fall asleep")
        time.sleep(3)
        agents = job.children()
        before = [sum(agent.cpu_times()[:2]) for agent in agents]
        time.sleep(WATCH_S)
        shares = [(sum(agent.cpu_times()[:2]) - then) / WATCH_S for agent, then in zip(agents, before, strict=True)]
        yield f"largest resident memory of an agent: {max(agent.memory_info().rss for agent in agents) / 2**20:.0f} MiB"
        yield f"largest share of a core over {WATCH_S} s: {max(shares):.2%}"
