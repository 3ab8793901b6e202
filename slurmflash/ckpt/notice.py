"""Tells a script with its own checkpoints that the job wants to stop or resize."""

from functools import cache

import torch
import torch.distributed as dist

from slurmflash.ckpt import link
from slurmflash.snapshot.coordinator.messages import QUICK_S
from slurmflash.snapshot.server import messages

_client = cache(link.agent_client)


def should_stop() -> bool:
    """True when the script should save and exit with 0. It will be started again if work is left.

    Call it on every rank at the same point: with a process group, it is a collective. Always False
    without an agent.
    """
    if not (path := link.agent_socket()):
        return False
    stop = _client(path).call(messages.ShouldStop(told=False), QUICK_S)
    if dist.is_available() and dist.is_initialized():
        on_cpu = "gloo" in dist.get_backend_config()
        flag = torch.tensor(int(stop), device="cpu" if on_cpu else torch.accelerator.current_accelerator())
        dist.all_reduce(flag, dist.ReduceOp.MAX)
        stop = bool(flag)
    if stop:
        _client(path).call(messages.ShouldStop(told=True), QUICK_S)
    return bool(stop)
