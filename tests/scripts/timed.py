"""Steps that sleep, with planned faults, and a journal of how long each took: timed.py JOURNAL STEPS FAULTS

It saves every fourth step. FAULTS is a JSON list with a [step, what] for each attempt, which strikes the last rank.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from slurmflash import Checkpointer

NASTY = '<script>alert(1)</script> \x1b]0;title\x07 $(touch pwned) `touch pwned` "\\'

journal, steps, faults = sys.argv[1], int(sys.argv[2]), json.loads(sys.argv[3])
dist.init_process_group("gloo")
rank, attempt = dist.get_rank(), int(os.environ["SLURMFLASH_ATTEMPT"])
fault = faults[attempt] if attempt < len(faults) and rank == dist.get_world_size() - 1 else [0, ""]
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
ckpt, state = Checkpointer(), {"model": model}


def strike(what):
    print(f"last words before {what} {NASTY}", flush=True)
    if what == "raise":
        raise ValueError(f"bad sample {NASTY}")
    if what == "agent":  # output that it has not yet written dies with it
        log = Path(os.environ["SLURMFLASH_RUN_DIR"], f"logs/attempt-{attempt}/rank-{rank}.log")
        deadline = time.monotonic() + 30
        while not (log.exists() and "last words" in log.read_text()):
            assert time.monotonic() < deadline, f"waited 30 s for the last words to reach {log}"
            time.sleep(0.01)
        next(parent for parent in psutil.Process().parents() if "slurmflash.agent" in parent.cmdline()).kill()
        time.sleep(600)
    os.kill(os.getpid(), getattr(signal, what))


for step in range((ckpt.load(state) or 0) + 1, steps + 1):
    began = time.time()
    if step == fault[0]:
        strike(fault[1])
    time.sleep(0.1)
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    if rank == 0:
        with open(journal, "a") as file:
            print(step, time.time() - began, file=file)
    if step % 4 == 0:
        ckpt.save(step, state, persist=step % 20 == 0)
ckpt.close()
