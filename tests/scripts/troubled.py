"""Training whose steps sleep, with planned trouble: troubled.py PLAN

PLAN is JSON. It has `steps`, `seconds` for each rank's step, and optionally:
  "pipeline": true    the ranks pass a tensor on, in place of DDP
  "faults": [{"attempt", "rank", "step", "what", "seconds"}]    see `trouble`
  "slow": {"node", "step"}    from that step on, that node takes 1.5 times as long
  "until": FILE    ends early once the file exists
"""

import contextlib
import ctypes
import json
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import slurmflash

plan = json.loads(sys.argv[1])
attempt, rank, size = (int(os.environ[name]) for name in ("SLURMFLASH_ATTEMPT", "RANK", "WORLD_SIZE"))


def trouble(step, *kinds):
    for fault in plan.get("faults", []):
        if (fault["attempt"], fault["rank"], fault["step"]) == (attempt, rank, step) and fault["what"] in kinds:
            print(f"fault {fault['what']} at step {step}")
            return fault["what"], fault.get("seconds", 600)
    return "", 0


class Samples:
    def __getitem__(self, step):
        time.sleep(trouble(step, "loader")[1])
        return torch.ones(4)


dist.init_process_group("gloo")
metrics = dist.new_group()  # within one group, gloo would abort on collectives that do not match
model = torch.nn.Linear(4, 4)
if not plan.get("pipeline"):
    model.register_buffer("statistics", torch.zeros(4))  # so that DDP waits in forward too
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
ckpt = slurmflash.Checkpointer()
state = {f"model{rank}": model}
first = (ckpt.load(state) or 0) + 1
print(f"attempt {attempt} begins at step {first}")
steps = range(first, plan["steps"] + 1)
for step, batch in zip(steps, DataLoader(Samples(), sampler=steps), strict=True):
    if plan.get("pipeline") and rank:
        dist.recv(batch, rank - 1)
    slow = plan.get("slow", {})
    slowed = slow.get("node") == os.environ["SLURMFLASH_NODE"] and step >= slow["step"]
    half = plan["seconds"][rank] * (1.5 if slowed else 1) / 2
    time.sleep(half)
    what, seconds = trouble(step, "pause", "eval", "late", "stop", "native")
    if what == "stop":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif what == "native":
        ctypes.PyDLL(None).system(b"sleep 600")  # holds the GIL
    with (
        slurmflash.phase(what, 1 if what == "late" else "1h") if what in ("eval", "late") else contextlib.nullcontext()
    ):
        time.sleep(seconds)
    if plan.get("pipeline") and rank + 1 < size:
        dist.send(batch, rank + 1)
    loss = model(batch).sum()
    time.sleep(half)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    done = torch.tensor(int(os.path.exists(plan.get("until", ""))))
    if not trouble(step, "skip")[0]:
        dist.all_reduce(done, dist.ReduceOp.MAX, metrics)
    ckpt.save(step, state)
    if rank == 0:
        print(f"step {step} done")
    if done:
        break
ckpt.close()
