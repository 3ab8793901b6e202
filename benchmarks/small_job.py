"""A small DDP job that notes when each step ends: small_job.py slurmflash|torch FOLDER STEP_SECONDS"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

tool, folder, pause = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)))
optim = torch.optim.AdamW(model.parameters())
state = {"model": model, "optim": optim}
step = 0
if tool == "slurmflash":
    from slurmflash import Checkpointer

    ckpt = Checkpointer()
    step = ckpt.load(state) or 0
elif (folder / "last.pt").exists():
    step, saved = torch.load(folder / "last.pt")
    for key, value in saved.items():
        state[key].load_state_dict(value)

with open(folder / f"steps-{dist.get_rank()}.txt", "a", buffering=1) as notes:
    while True:
        step += 1
        time.sleep(pause)
        model(torch.randn(16, 64)).square().mean().backward()
        optim.step()
        optim.zero_grad()
        notes.write(f"{os.getpid()} {step} {time.time()}\n")
        if tool == "slurmflash":
            ckpt.save(step, state)
        elif dist.get_rank() == 0:
            torch.save((step, {key: value.state_dict() for key, value in state.items()}), folder / "next.pt")
            (folder / "next.pt").replace(folder / "last.pt")
