"""Every tensor is filled with the step's number: counter.py STEPS STEP_SECONDS PERSIST_EVERY"""

import sys
import time

import torch
import torch.distributed as dist

from slurmflash import Checkpointer, replicated

steps, pause, every = int(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
dist.init_process_group("gloo")
own, common = torch.zeros(1 << 16), torch.zeros(1 << 20)
state = {f"own{dist.get_rank()}": own, "common": replicated(common), "step": 0}
ckpt = Checkpointer()
for step in range((ckpt.load(state) or 0) + 1, steps + 1):
    time.sleep(pause)
    dist.barrier()
    own.fill_(step), common.fill_(step)
    state["step"] = step
    ckpt.save(step, state, persist=step % every == 0)
    if dist.get_rank() == 0:
        print(f"step {step} loss 0")
ckpt.close()
