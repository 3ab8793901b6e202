"""What watching costs a step, and how soon a straggler is named."""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from common import HERE, SLURMFLASH, running, until

from slurmflash import events
from slurmflash.store import open_store

STEP_S, SLOW_FROM, RUNS = 0.05, 60, 3
# A step with next to no work, so that the hooks are not lost in the noise. It has three waits: DDP's and two more.
STEPS = """
import statistics, time, torch, torch.distributed as dist
torch.set_num_threads(1)
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer, batch, times = torch.optim.SGD(model.parameters(), lr=0), torch.ones(4), []
for step in range(3000):
    began = time.perf_counter()
    model(batch).sum().backward()
    optimizer.step()
    dist.all_reduce(batch)
    dist.barrier()
    times.append(time.perf_counter() - began)
print("median", statistics.median(times))
"""


def step_seconds(script: Path, run_dir: Path, watch: bool) -> float:
    command = [*SLURMFLASH, "run", f"run.dir={run_dir}", "check.on_start=false", f"hang.watch={watch}", "--", script]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return float(output.partition("median ")[2].split()[0])


def steps_until_named(folder: Path, window: float) -> int:
    plan = {"steps": 10_000, "seconds": [STEP_S] * 4, "slow": {"node": "local2", "step": SLOW_FROM}}
    settings = [f"run.dir={folder}", "nodes.local=4", "check.on_start=false", f"straggler.window={window}"]
    script = [HERE.parent / "tests/scripts/troubled.py", json.dumps(plan)]
    with running([*SLURMFLASH, "run", *settings, "--", *script], log := folder.with_suffix(".log")):
        until(lambda: "is a straggler" in log.read_text(), "a straggler to be named")
    (named,) = [event for event in events.read(open_store(str(folder))) if event["kind"] == "straggler"]
    if named["node"] != "local2":
        sys.exit(f"the wrong node was named: {named['text']}")
    return int(named["steps"]) - SLOW_FROM


def measure(folder: Path) -> Iterator[str]:
    (script := folder / "steps.py").write_text(STEPS)
    pairs = [[step_seconds(script, folder / f"{n}-{on}", on) for on in (False, True)] for n in range(RUNS)]
    plain, watched = (statistics.median(times) for times in zip(*pairs, strict=True))
    yield f"a step with no work: {plain * 1e6:.0f} us, and {watched * 1e6:.0f} us when watched (median of {RUNS} jobs)"
    yield f"watching costs {(watched - plain) / STEP_S:.2%} of a {STEP_S * 1000:.0f} ms step"
    steps = steps_until_named(folder / "slow", window=1.5)
    yield f"one of 4 nodes turns 1.5 x slower, with straggler.window=1.5: named after {steps} steps"
