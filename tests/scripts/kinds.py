"""The kinds of state that resume exactly: the rows of the table in docs/checkpoints.md. resume_kinds.py runs them.

A kind is a function that builds what a script has at its start. It returns the state, and a function that takes the
step's number, trains that step and returns what the script would see of it: nested tensors and plain values.
As a script would, that function uses its own names for the objects, so a `load` that replaces one is noticed.
"""

import collections
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

KINDS = {}


def kind(title, **options):
    """`title` is the first cell of its row in the manual, and `options` go to the Checkpointer."""

    def register(build):
        KINDS[build.__name__] = (title, build, options)
        return build

    return register


def network(width=5):
    """Equal on all ranks, while what is drawn afterwards differs."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(0.2), nn.Linear(width, 4))
    torch.manual_seed(1 + dist.get_rank())
    return model


def training(model, optim, **more):
    """The usual loop, on data that differs between ranks."""

    def step(number):
        x = torch.randn(6, 4).to(next(model.parameters()).dtype)

        def closure():
            optim.zero_grad()
            (loss := (model(x) - x).square().mean()).backward()
            return loss

        loss = optim.step(closure)
        if "schedule" in more:
            more["schedule"].step()
        return loss, [*model.parameters(), *model.buffers()]

    return {"model": model, "optim": optim, **more}, step


@kind("Modules, optimizers and schedulers")
def usual():
    model = DistributedDataParallel(network().append(nn.BatchNorm1d(4)))
    optim = torch.optim.AdamW(model.parameters(), 0.01)
    return training(model, optim, schedule=torch.optim.lr_scheduler.OneCycleLR(optim, 0.1, 20))


@kind("Plain values and numpy arrays")
def plain_values():
    seen, recent, total = set(), collections.deque(maxlen=2), np.zeros(3)
    state = {"seen": seen, "recent": recent, "total": total, "tokens": 0}

    def step(number):
        seen.add(number), recent.append(b"x" * number), np.add(total, number, out=total)
        state["tokens"] += number + dist.get_rank()
        return sorted(seen), list(recent), total.tolist(), state["tokens"]

    return state, step


@kind("Global generators")
def global_generators():
    return {}, lambda number: (random.random(), np.random.randn(), torch.rand(1))
