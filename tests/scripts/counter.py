"""Every tensor is filled with the step's number: counter.py STEPS STEP_SECONDS PERSIST_EVERY [STAGES]

STAGES has a word such as "after:LeaseSlot" for each attempt. The last rank dies at that request, from
the attempt's third save on. Only a save that persists is sure to send LeaseSlot.
"""

import os
import signal
import sys
import time

import torch
import torch.distributed as dist

from slurmflash import Checkpointer, replicated
from slurmflash.net.client import Client

steps, pause, every = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
own, common = torch.zeros(1 << 16), torch.zeros(1 << 20)
state = {f"own{dist.get_rank()}": own, "common": replicated(common), "step": 0}
ckpt = Checkpointer()
done = step = ckpt.load(state) or 0
assert state["step"] == done and own.eq(done).all() and common.eq(done).all()
print(f"rank {dist.get_rank()} checked step {done}")


def deadly(client, request, *arguments, **options):
    name = type(request).__name__
    for moment in ("before", "after"):
        if f"{moment}:{name}" == stages[0] and step >= done + 3:
            print(f"dying {stages[0]} at step {step}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        if moment == "before":
            result = real_call(client, request, *arguments, **options)
    return result


stages = " ".join(sys.argv[4:]).split()[int(os.environ.get("SLURMFLASH_ATTEMPT", 0)) :]
if stages and dist.get_rank() == dist.get_world_size() - 1:
    real_call, Client.call = Client.call, deadly

for step in range(done + 1, steps + 1):
    time.sleep(pause)
    dist.barrier()
    own.fill_(step), common.fill_(step)
    state["step"] = step
    ckpt.save(step, state, persist=step % every == 0)
    if dist.get_rank() == 0:
        print(f"step {step} loss 0")
ckpt.close()
