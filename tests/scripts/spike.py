"""Calls save at each of 200 steps, at an uneven pace. At step 100 it rolls back, and then rank 1 dies once."""

import os
import random
import signal
import time

import torch
import torch.distributed as dist

from slurmflash import Checkpointer

dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["SLURMFLASH_ATTEMPT"])
state = {"count": torch.zeros(()), "poisoned": True}  # all that is saved before the rollback
ckpt, saved = Checkpointer(), []
step = ckpt.load(state) or 0
while step < 200:
    if ckpt.resumed and ckpt.resumed.rollback and ckpt.resumed.step == step:
        assert state["count"] == step
        print(f"attempt {attempt} skips from {step} to {ckpt.resumed.abandoned}", flush=True)
        state["poisoned"] = False
        dist.barrier()
        if rank == 1 and not attempt:
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()
    time.sleep(random.SystemRandom().uniform(0, 0.01))
    if step % 11 == 0:  # also just before the rollback
        dist.barrier()
    if step == 99 and state["poisoned"]:
        step = ckpt.rollback(to=80)
        continue
    step += 1
    state["count"] += 1
    if ckpt.save(step, state, persist=step in (50, 90)):
        saved.append(step)
ckpt.close()
print(f"saved {saved}")
