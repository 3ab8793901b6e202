"""Commits every step until it is stopped, and pins the second step of each start: pinned.py PIN"""

import itertools
import os
import sys
import time

import torch

from slurmflash import Checkpointer

assert "SLURMFLASH_JOB" not in os.environ, "it holds the token"
ckpt, state = Checkpointer(), {"count": torch.zeros(4)}
done = ckpt.load(state) or 0
assert state["count"].eq(done).all()
print(f"starts after step {done}", flush=True)
for step in itertools.count(done + 1):
    time.sleep(0.3)
    state["count"] += 1
    ckpt.save(step, state, persist=True, pin=sys.argv[1] if step == done + 2 else None)
