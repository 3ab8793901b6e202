"""A small GPT with a slow set-up, or compiled: prepared_job.py STEPS SET_UP_SECONDS [compile]"""

import os
import sys
import time

sys.path.append(os.path.join(os.path.dirname(__file__), "../examples"))

import torch
import torch.distributed as dist
import toy

import slurmflash

steps, set_up = int(sys.argv[1]), float(sys.argv[2])
data = toy.rows()
if set_up:
    print(f"set-up of rank {os.environ['RANK']}")
    time.sleep(set_up)
    slurmflash.restart_point()

dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(toy.Model(64, 2))
forward = torch.compile(model) if sys.argv[3:] else model
optim = torch.optim.AdamW(model.parameters())
state = {"model": model, "optim": optim}
with slurmflash.Checkpointer() as ckpt:
    for step in range((ckpt.load(state) or 0) + 1, steps + 1):
        began = time.perf_counter()
        (loss := forward(toy.batch(data, step, dist.get_rank()))).backward()
        optim.step()
        optim.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step} loss {loss.item():.4f} took {time.perf_counter() - began:.4f}")
        ckpt.save(step, state)
        time.sleep(0.02)
if dist.get_rank() == 0:
    print("weights", toy.fingerprint(model.parameters()))
dist.destroy_process_group()
