"""The first step of a compiled model: cold, on a spare that takes over, and after a restart on the same node.

Each agent has its own temporary folder, and so its own caches of torch, as a node has.
"""

from collections.abc import Iterator
from pathlib import Path

from common import HERE, row
from scripts import Script, new_folder, same_weights, under_slurmflash, without_a_launcher

SCRIPT = [HERE / "prepared_job.py", 400, 0, "compile"]
SETTINGS = ["worker.per_node=1", "nodes.max=1", "agent.address=127.0.0.1"]


def _took(job: Script, index: int) -> list[float]:
    job.step_at(index)
    return [float(job.find(r"loss \S+ took (\S+)")[index])]


def measure(folder: Path) -> Iterator[str]:
    disks = {name: new_folder(folder) for name in "ab"}

    def agent(name: str) -> Script:
        return under_slurmflash(folder, SCRIPT, *SETTINGS, f"agent.name={name}", TMPDIR=disks[name], OMP_NUM_THREADS=1)

    with agent("a") as first:
        first.wait_for(lambda: first.find("attempt 0"), "its start")
        with agent("b") as spare:
            cold = _took(first, 0)
            yield row("first step, a cold compile", cold)
            first.wait_for(lambda: first.events("compile_cache"), "its caches were stored")
            first.process.terminate()
            yield row("first step, on a spare that takes over", _took(spare, 0), cold, "a cold compile")
            spare.step_at(5)
            spare.kill_to_step()
            seconds = max(map(float, spare.find(r"loss \S+ took (\S+)")[5:]))
            yield row("first step, after a restart on that node", [seconds], cold, "a cold compile")
            weights = spare.weights()
    with without_a_launcher(new_folder(folder), SCRIPT, 1, TMPDIR=disks["a"]) as calm:
        yield f"it {same_weights(calm.weights(), weights)}"
