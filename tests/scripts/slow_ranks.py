"""Two ranks with a short timeout, of which one is slow to load or to save: slow_ranks.py FOLDER"""

import sys
import time
from datetime import timedelta

import torch.distributed as dist

from slurmflash import Checkpointer

TIMEOUT_S = 3


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        time.sleep(self.seconds)


class Announced(Slow):
    """Whether a rank that does not save will load is known only once it has begun. So rank 0 waits for that."""

    def load_state_dict(self, state):
        begun = dist.barrier(async_op=True)
        if rank == 0:
            begun.wait()
        super().load_state_dict(state)


def saved(name, **options):
    with Checkpointer(f"{sys.argv[1]}/{name}", **options) as ckpt:
        ckpt.save(1, {"slow": Slow(0)})
    dist.barrier()
    ckpt = Checkpointer(f"{sys.argv[1]}/{name}", **options)
    dist.barrier()
    return ckpt


dist.init_process_group("gloo")
rank = dist.get_rank()
dist.barrier()
hasty = dist.new_group(timeout=timedelta(seconds=TIMEOUT_S))

for name, ranks in [("all save", None), ("one saves", [0])]:
    with saved(name, ranks=ranks) as ckpt:
        began = time.monotonic()
        assert ckpt.load({"slow": (Announced if ranks else Slow)((TIMEOUT_S + 1.5) * rank)}) == 1
        assert time.monotonic() - began > TIMEOUT_S
        dist.barrier(hasty)
        print(f"{name}: rank {rank} met the other", flush=True)

with saved("one loads", ranks=[0]) as ckpt:
    assert rank or ckpt.load({"slow": Slow(0)}) == 1
    dist.barrier()

with saved("in turn") as ckpt:
    for turn in range(2):
        assert turn != rank or ckpt.load({"slow": Slow(0)}) == 1
        dist.barrier()

with Checkpointer(f"{sys.argv[1]}/slow storage", ranks=[0]) as ckpt:
    for step in (1, 2):
        ckpt.save(step, {}, persist=True)
dist.barrier()
dist.destroy_process_group()
