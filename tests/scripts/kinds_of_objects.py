"""More of kinds.py: containers, generators and other objects."""

import argparse
import collections
import copy
import dataclasses
import enum
import random
import types

import numpy as np
import torch
import torch.distributed as dist
from kinds import kind, network, training
from omegaconf import OmegaConf
from torch import nn


class Mean:
    """Its entries begin as one tensor, and it takes what it is given."""

    def __init__(self):
        self.total = self.count = torch.zeros(())

    def state_dict(self):
        return {"total": self.total, "count": self.count}

    def load_state_dict(self, saved):
        self.total, self.count = saved["total"], saved["count"]


@kind("Entries that share a tensor")
def aliases():
    zeros, flat, mean, model = torch.zeros(2), torch.zeros(4), Mean(), network()
    state, train = training(model, torch.optim.SGD(model.parameters(), 0.1), mean=mean, hidden=(zeros, zeros))
    state |= {"best": model.state_dict(), "bias": model[0].bias.detach(), "flat": flat, "half": flat[2:], "last": None}

    def step(number):
        loss, weights = train(number)
        state["hidden"], state["last"] = (state["hidden"][1] + 1, state["hidden"][0] * 2), state["last"] or [flat[:1]]
        mean.total, mean.count = mean.total + loss.detach(), mean.count + 1
        flat.add_(loss.detach())
        if number == 4:  # equal to the model at the save, and yet apart from it
            state["best"] = copy.deepcopy(model.state_dict())
        return weights, mean.state_dict(), flat, [state[key] for key in ("hidden", "best", "bias", "half", "last")]

    return state, step


class Queue:
    def __init__(self):
        self.items = torch.zeros(3)

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, saved):
        self.items.zero_().add_(saved["items"])


class QueueModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("items", torch.zeros(3))

    def _load_from_state_dict(self, *arguments):
        self.items.zero_()
        super()._load_from_state_dict(*arguments)


class InPlaceQueue(Queue):
    """As for DCP, which fills the tensors of `state_dict`."""

    def load_state_dict(self, saved):
        pass


@kind("Objects with their own `load_state_dict`")
def own_loaders():
    queues = [Queue(), QueueModule(), InPlaceQueue(), Queue()]
    shared = queues[-1].items
    return {"queues": queues, "shared": shared}, lambda _: [shared, *(q.items.add_(torch.rand(3)) for q in queues)]


@kind("The script's own generators")
def own_generators():
    seed = dist.get_rank()
    ours, python, legacy = torch.Generator().manual_seed(seed), random.Random(seed), np.random.RandomState(seed)
    numpys = [np.random.Generator(bits(seed)) for bits in (np.random.PCG64, np.random.MT19937, np.random.Philox)]
    loader = torch.utils.data.DataLoader(range(5), 5, shuffle=True, generator=ours)
    state = {"current": None, "torch": ours, "python": python, "numpy": numpys, "legacy": legacy}

    def step(number):
        state["current"] = state["current"] or numpys[1]
        draws = [each.random() for each in (state["current"], *numpys, numpys[0].spawn(1)[0])]
        return next(iter(loader)), python.gauss(), legacy.randn(), draws

    return state, step


class Phase(enum.Enum):
    WARM, MAIN = "warm", "main"


Record = collections.namedtuple("Record", "step loss")


@dataclasses.dataclass(frozen=True, slots=True)
class Mark:
    step: int


@dataclasses.dataclass
class Progress:
    model: nn.Module
    tokens: int = 0
    phase: Phase = Phase.WARM
    best: Record | None = None
    marks: set = dataclasses.field(default_factory=set)


@kind("Dataclasses, namespaces, named tuples and enums")
def records():
    progress, space, args = Progress(network()), types.SimpleNamespace(seen=0), argparse.Namespace(lr=0.1)
    _, train = training(progress.model, optim := torch.optim.Adam(progress.model.parameters()))

    def step(number):
        loss, weights = train(number)
        progress.tokens, space.seen, args.lr = progress.tokens + 5, space.seen + 1, args.lr / 2
        if number == 2:
            progress.phase, progress.best, space.late = Phase.MAIN, Record(number, loss.detach()), Mark(2)
        progress.marks.add(Mark(number))
        marks = sorted(mark.step for mark in progress.marks)
        return weights, progress.tokens, progress.phase, progress.best, marks, sorted(vars(space).items()), args

    return {"progress": progress, "optim": optim, "space": space, "args": args}, step


@kind("OmegaConf configs")
def omegaconf():
    config = OmegaConf.create({"optim": {"lr": 0.1, "cuts": [1]}, "lr": "${optim.lr}", "data": "???"})
    OmegaConf.set_struct(config, True)
    options = config.optim

    def step(number):
        options.lr /= 2
        options.cuts.append(number)
        return config.lr, OmegaConf.to_yaml(config), OmegaConf.is_struct(config)

    return {"config": config}, step


class Counted:
    def __init__(self):
        self.count = 0


@kind("Pickled objects", allow_pickle=True)
def pickled():
    counted = Counted()

    def step(number):
        counted.count += number
        return counted.count

    return {"counted": counted}, step


@kind("Containers and tensors that grew or shrank")
def growth():
    pool, waiting, table = [torch.zeros(1)], [torch.ones(2) for _ in range(9)], {"first": torch.zeros(1)}
    lists, module = collections.defaultdict(list), nn.Module()
    module.register_buffer("seen", torch.zeros(1)), module.register_buffer("first", None)
    state = {"pool": pool, "waiting": waiting, "table": table, "lists": lists, "module": module, "log": torch.zeros(1)}

    def step(number):
        pool.append(new := torch.rand(number)), waiting.pop(), lists[number % 3].append(new)
        table[number] = table.pop("first", None)
        state["log"], module.seen = torch.cat([state["log"], new]), torch.cat([module.seen, new])
        module.first = new if module.first is None else module.first
        return pool, waiting, table, lists, state["log"], module.state_dict(), state.setdefault("late", number)

    return state, step
