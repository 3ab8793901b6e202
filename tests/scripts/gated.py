"""Runs a script, and holds it after a save as in a long evaluation: gated.py GATE SCRIPT [ARGS...]

The file GATE has the step to wait at. Rank 0 says when all ranks are there, after 2 MB of other output
if the file GATE.chatty exists.
"""

import os
import runpy
import sys
import time
from pathlib import Path

import torch.distributed as dist

from slurmflash import Checkpointer

gate, *sys.argv = sys.argv[1:]
real_load, real_save = Checkpointer.load, Checkpointer.save


def hold(step):
    wanted = int(Path(gate).read_text())
    if step >= wanted:
        dist.barrier()
        if os.path.exists(f"{gate}.chatty"):
            print(("x" * 99 + "\n") * 20_000, end="")
        if dist.get_rank() == 0:
            print(
                f"attempt {os.environ['SLURMFLASH_ATTEMPT']} of run {os.environ['SLURMFLASH_RUN_ID']} holds at {step}"
            )
        while int(Path(gate).read_text()) == wanted:
            time.sleep(0.1)


def load(self, state, **options):
    step = real_load(self, state, **options)
    hold(step or 0)
    return step


def save(self, step, state, **options):
    real_save(self, step, state, **options)
    hold(step)


Checkpointer.load, Checkpointer.save = load, save
runpy.run_path(sys.argv[0], run_name="__main__")
