"""Trains as a watched worker would, in one process, and prints its board: metered.py fsdp|compiled"""

import io
import json
import os
import sys
from pathlib import Path

from slurmflash import progress
from slurmflash.watch import worker

worker.attach()
assert "torch" not in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
if sys.argv[1] == "fsdp":
    forward, step = fully_shard(model), torch.optim.AdamW(model.parameters()).step
else:
    model.register_buffer("statistics", torch.zeros(4))
    forward = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
    step = torch.compile(torch.optim.AdamW(model.parameters()).step, backend="eager")
for _ in range(5):
    forward(torch.ones(4)).sum().backward()
    step()
if sys.argv[1] != "fsdp":
    torch.save(model, io.BytesIO())  # with our hooks on its parameters
print(json.dumps(vars(progress.read(Path(os.environ[progress.VARIABLE]).read_bytes(), 0))))
