"""Ranks with unequal state: uneven.py CASE STEPS. Rank 0 dies once, after it has saved step 3."""

import os
import signal
import sys

import torch
import torch.distributed as dist

from slurmflash import Checkpointer

case, steps = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()
# Large enough to be split among the ranks that save it.
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1024, 1024))
torch.nn.init.zeros_(model.module.weight)
own = torch.zeros(3)
state = {
    "only-rank-0-has-state": {"model": model} if rank == 0 else {},
    "only-rank-0-calls": {"model": model},
    "all-load-but-rank-0-saves": {"model": model},
    "half-have-none": {"model": model, "own": own} if rank % 2 == 0 else {},
    "different-keys": {f"tensor{rank}": own, f"nested{rank}": {"count": 0}},
    "silent-ranks": {"model": model},
    "other-steps": {},
}[case]

ckpt = Checkpointer(os.environ.get("CKPT_DIR"), ranks=[0] if case == "only-rank-0-calls" else None)
done = ckpt.load(state) or 0
if "model" in state:
    assert model.module.weight.eq(done).all()
if "own" in state or case == "different-keys":
    assert own.eq(done * (rank + 1)).all()
if case == "different-keys":
    assert state[f"nested{rank}"]["count"] == done
if state:
    print(f"rank {rank} checked step {done} from {ckpt.resumed and ckpt.resumed.source}")

for step in range(done + 1, steps + 1):
    dist.barrier()
    if rank == 0 and step == 4 and not done:
        os.kill(os.getpid(), signal.SIGKILL)
    model.module.weight.data += 1
    own += rank + 1
    if case == "different-keys":
        state[f"nested{rank}"]["count"] += 1
    if case == "other-steps":
        ckpt.save(step + 10 * rank, state)
    elif rank == 0 or case not in ("only-rank-0-calls", "silent-ranks"):
        ckpt.save(step, {} if rank and case == "all-load-but-rank-0-saves" else state, persist=step % 2 == 0)
    if case == "only-rank-0-calls" and step == 5:  # the others get what rank 0 has just saved, though it goes on
        dist.barrier()
        if rank:
            assert ckpt.load(state) == 5 and model.module.weight.eq(5).all()
ckpt.close()
dist.barrier()
