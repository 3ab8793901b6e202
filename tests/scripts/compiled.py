"""Compiles, and trains until the file `end` exists: compiled.py FOLDER KIND

Each node of each job has its own cache folder, as on a cluster. KIND `kernels` builds C++ for a model. KIND `profile`
takes no C++ compiler: its only artifact is the profile of shapes, with which torch compiles once for all sizes.
"""

import os
import sys
import time
from pathlib import Path

import torch
from torch._dynamo.utils import counters

import slurmflash

folder, kind = Path(sys.argv[1]), sys.argv[2]
os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / f"cache-{os.environ['JOB']}-{os.environ['SLURMFLASH_NODE']}")
torch.compiler.reset()  # which removes all callbacks
torch.set_num_threads(1)  # which is part of torch's cache keys
torch.manual_seed(0)
if kind == "kernels":
    from torch._inductor.cpp_builder import CppBuilder

    build = CppBuilder.build
    CppBuilder.build = lambda self: (counters["built"].update([".main." in self.get_target_file_path()]), build(self))
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))
    (result := torch.compile(model)(torch.randn(4, 8)).square().sum()).backward()
    time.sleep(3)  # so that the bundle is made twice
    result = result + torch.compile(torch.cos)(model[0].weight.grad).sum()
    cold = counters["inductor"]["fxgraph_cache_miss"] + counters["built"][True]
else:
    torch.compiler.config.job_id = "job"
    function = torch.compile(lambda x: x.sin().sum(), backend="eager")
    result = function(torch.ones(2)) + function(torch.ones(3))
    cold = counters["stats"]["unique_graphs"] - 1
print(f"at {time.time()} compiled {'cold' if cold else 'warm'} on {os.environ['SLURMFLASH_NODE']}: {result.item()!r}")

ckpt = slurmflash.Checkpointer()
step = ckpt.load({}) or 0
while not (folder / "end").exists():
    time.sleep(0.1)
    ckpt.save(step := step + 1, {})
