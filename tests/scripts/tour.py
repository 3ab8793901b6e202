"""Runs one example after another in a single job, so that a framework is imported only once: tour.py PLAN

The plan has a stop for each attempt: `argv`, and optionally `env`, `alone` (only rank 0 runs it) and `kill` (the
step after which the last rank gets SIGKILL). Rank 0's output for stop N goes to PLAN-N.txt. Every stop but the
last ends in a failure, for the launcher to start the next.
"""

import contextlib
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch.distributed as dist

from slurmflash.ckpt.native import NativeCheckpointer

plan, number = Path(sys.argv[1]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
stops, rank = json.loads(plan.read_text()), int(os.environ["RANK"])
stop, due, reading = stops[number], NativeCheckpointer.due, NativeCheckpointer.reading


def due_or_die(self, step, **options):
    """In the next step, when all ranks have surely saved the one before."""
    if step > stop.get("kill", step) and rank == int(os.environ["WORLD_SIZE"]) - 1:
        Path(f"{plan}-{number}.killed").write_text(str(step))
        os.kill(os.getpid(), signal.SIGKILL)
    return due(self, step, **options)


@contextlib.contextmanager
def reading_aloud(self):
    with reading(self) as found:
        yield found
    print(f"resumed {self.resumed.step} {self.resumed.source}")


NativeCheckpointer.due, NativeCheckpointer.reading = due_or_die, reading_aloud
os.environ |= stop.get("env", {})
sys.argv = stop["argv"]
if sys.argv and not (stop.get("alone") and rank):
    sys.path.insert(0, os.path.dirname(sys.argv[0]))
    with open(f"{plan}-{number}.txt" if rank == 0 else os.devnull, "w", 1) as out, contextlib.redirect_stdout(out):
        runpy.run_path(sys.argv[0], run_name="__main__")
if not dist.is_initialized():
    dist.init_process_group("gloo")
if rank == 0:
    Path(f"{plan}-{number}.done").touch()
dist.barrier()
os._exit(int(number < len(stops) - 1))
