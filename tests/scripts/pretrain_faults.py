"""Runs examples/pretrain_megatron.py: pretrain_faults.py MODE [ARGS...]

MODE is "stock" for no slurmflash, "flash", or a step after which the last rank is killed in the first attempt.
"""

import hashlib
import os
import signal
import sys

import pretrain_megatron as example
import torch
import torch.distributed as dist
from megatron.training import training

from slurmflash.integrations import megatron as flash

mode = sys.argv.pop(1)
attempt = int(os.environ.get("SLURMFLASH_ATTEMPT") or os.environ["TORCHELASTIC_RESTART_COUNT"])
if mode != "stock":
    flash.enable(memory_steps=1)
real = training.checkpoint_and_decide_exit


def after_step(model, optimizer, scheduler, iteration, *arguments, **options):
    weights = torch.cat([parameter.detach().float().flatten() for chunk in model for parameter in chunk.parameters()])
    digests = [b""] * dist.get_world_size()
    dist.all_gather_object(digests, hashlib.sha256(weights.numpy()).digest())
    if dist.get_rank() == 0:
        print(f"after {iteration} weights {hashlib.sha256(b''.join(digests)).hexdigest()[:16]}", flush=True)
    leave = real(model, optimizer, scheduler, iteration, *arguments, **options)
    dist.barrier()
    if (mode, attempt, dist.get_rank()) == (str(iteration), 0, dist.get_world_size() - 1):
        print("killing the last rank", flush=True)  # torchrun may report only what that does to another
        os.kill(os.getpid(), signal.SIGKILL)
    return leave


training.checkpoint_and_decide_exit = after_step
example.main()
