"""A small DDP job that notes when each step ends: small_job.py HOW FOLDER STEP_SECONDS [SAVE_EVERY]

HOW it saves: `slurmflash`, `torch` (torch.save), `dcp` (async, with a cached stager) or `never`.
"""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

how, folder, pause = sys.argv[1], Path(sys.argv[2]), float(sys.argv[3])
every = int(sys.argv[4]) if sys.argv[4:] else 1
dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)))
optim = torch.optim.AdamW(model.parameters())
state = {"model": model, "optim": optim}
step = 0
if how == "slurmflash":
    from slurmflash import Checkpointer

    ckpt = Checkpointer()
    step = ckpt.load(state) or 0
elif how == "torch" and (folder / "last.pt").exists():
    step, saved = torch.load(folder / "last.pt")
    for key, value in saved.items():
        state[key].load_state_dict(value)
elif how == "dcp":
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    group, writing = dist.new_group(backend="gloo"), None
    stager = DefaultStager(StagingOptions(False, False, False, False))
    if step := max((int(found.parent.name) for found in folder.glob("dcp/*/.metadata")), default=0):
        saved = dict(zip(state, get_state_dict(model, optim), strict=True))
        dcp.load(saved, checkpoint_id=folder / f"dcp/{step}")
        set_state_dict(model, optim, model_state_dict=saved["model"], optim_state_dict=saved["optim"])

with open(folder / f"steps-{dist.get_rank()}.txt", "a", buffering=1) as notes:
    while True:
        step += 1
        time.sleep(pause)
        model(torch.randn(16, 64)).square().mean().backward()
        optim.step()
        optim.zero_grad()
        notes.write(f"{os.getpid()} {step} {time.time()}\n")
        if step % every:
            continue
        if how == "slurmflash":
            ckpt.save(step, state)
        elif how == "torch" and dist.get_rank() == 0:
            torch.save((step, {key: value.state_dict() for key, value in state.items()}), folder / "next.pt")
            (folder / "next.pt").replace(folder / "last.pt")
        elif how == "dcp":
            if writing:
                writing.result()
            saved = dict(zip(state, get_state_dict(model, optim), strict=True))
            writing = dcp.async_save(
                saved, checkpoint_id=folder / f"dcp/{step}", process_group=group, async_stager=stager
            )
