"""One rank raises while the others are in a collective. It closes its sockets first, so they fail earlier."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
try:
    dist.all_reduce(torch.ones(1))
    if dist.get_rank() == int(sys.argv[1]):
        raise ZeroDivisionError("the real cause")
    dist.all_reduce(torch.ones(1))
except ZeroDivisionError:
    dist.destroy_process_group()
    time.sleep(0.3)
    raise
