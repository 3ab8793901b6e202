"""Takes the kinds of kinds.py through a resume: resume_kinds.py [--seeds=FIRST,END] KIND...

The first attempt notes what an undisturbed run sees. It then trains again with a save at each step, and its last rank
is killed. Any later attempt resumes, and says whether it sees the same. Then the seeds are checked: see drawn.py.
"""

import datetime
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import drawn
import numpy as np
import torch
import torch.distributed as dist
from kinds import KINDS
from torch.utils._pytree import tree_map_only

from slurmflash import Checkpointer

SAVED, LAST = 4, 7
dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
rank = dist.get_rank()


def start(name):
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(rank)
    return KINDS[name][1]()


def bits(tensor):
    tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor.to_dense()
    data = tensor.detach().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    return tensor.dtype, tensor.shape, data.numpy().tobytes()


def watch(step, first):
    return [repr(tree_map_only(torch.Tensor, bits, step(number))) for number in range(first, LAST + 1)]


def resume(name):
    """Returns whether there was a checkpoint."""
    note = Path(f"undisturbed-{name}-{rank}.txt")
    if not note.exists():
        note.write_text("\n".join(watch(start(name)[1], 1)[SAVED:]))
    state, step = start(name)
    with Checkpointer(f"checkpoints/{name}", **KINDS[name][2]) as ckpt:
        if (done := ckpt.load(state)) is None:
            for number in range(1, SAVED + 1):
                step(number)
                collectives = dist.group.WORLD._get_sequence_number_for_group()
                ckpt.save(number, state)
                assert dist.group.WORLD._get_sequence_number_for_group() == collectives, f"{name} gathers to save"
            return False
    same = done == SAVED and "\n".join(watch(step, SAVED + 1)) == note.read_text()
    print(f"{name} from {ckpt.resumed.source}: {'exact' if same else 'differs'}")
    return True


seeds = range(*map(int, sys.argv.pop(1)[8:].split(","))) if sys.argv[1].startswith("--seeds=") else ()
resumed = [resume(name) for name in sys.argv[1:]]
dist.barrier()
if not all(resumed) and rank == dist.get_world_size() - 1:
    os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
for seed in seeds:
    print(f"seed {seed}: {'compared' if drawn.check(seed, partial(Checkpointer, f'drawn/{seed}')) else 'loaded'}")
