"""Keeps its own checkpoint, and trains until the file `enough` appears."""

import time
from pathlib import Path

import torch.distributed as dist

import slurmflash

dist.init_process_group("gloo")
checkpoint = Path("own.txt")
step = int(checkpoint.read_text()) if checkpoint.exists() else 0
while not Path("enough").exists():
    step += 1
    time.sleep(0.05)
    print(f"step {step} on {dist.get_world_size()}")
    if slurmflash.should_stop():
        if dist.get_rank() == dist.get_world_size() - 1:
            time.sleep(0.5)  # the other node exits first, which must not cut this one short
            checkpoint.write_text(str(step))
            print(f"saved at {step}")
        break
