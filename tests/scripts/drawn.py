"""Draws a training from a seed, and compares a resume with one by `torch.save` on every rank.

A training has a model, a wrapper, an optimizer, a scheduler, objects with their own `load_state_dict`, and a tree of
containers, tensors and generators that each step changes at random. All but the first three differ between ranks.
"""

import argparse
import collections
import copy
import dataclasses
import enum
import io
import random
import types

import numpy as np
import torch
import torch.distributed as dist
from kinds import steady_ddp
from kinds_of_objects import Phase, Record
from kinds_of_optimizers import ConvertedMoments, Counting, Lookahead, Moments, alone, flat, library, sharded
from torch import nn
from torch.distributed.tensor import DTensor


@dataclasses.dataclass
class Pair:
    a: object
    b: object


class Settings(dict):
    pass


class Holder:
    """Loads in one of the ways that scripts do."""

    def __init__(self, way, value):
        self.way, self.items, self.counts = way, [value], torch.zeros(2)

    def state_dict(self):
        return {"items": self.items, "counts": self.counts}

    def load_state_dict(self, saved):
        if self.way == "takes":
            self.items, self.counts = saved["items"], saved["counts"]
        elif self.way == "copies":
            self.items, self.counts = copy.deepcopy([saved["items"], saved["counts"]])
        else:
            self.items.clear(), self.items.extend(saved["items"]), self.counts.zero_().add_(saved["counts"])


def local_sgd(model):
    """The replicas drift apart."""
    model = steady_ddp(model)
    model.require_backward_grad_sync = False
    return model


ELEMENTWISE = [
    *(getattr(torch.optim, name) for name in ("AdamW", "Adagrad", "NAdam", "RMSprop", "Adamax", "ASGD", "Adadelta")),
    lambda groups: torch.optim.SGD(groups, 0.1, 0.9),
    lambda groups: torch.optim.Adam(groups, torch.tensor(0.1), amsgrad=True),
    *(Counting, Lookahead, lambda groups: Moments(groups, torch.float64)),
    lambda groups: ConvertedMoments(groups, torch.bfloat16),
]
OTHERS = [torch.optim.Adafactor, library("prodigyopt", "Prodigy"), library("schedulefree", "SGDScheduleFree")]
WRAPPERS = [alone, steady_ddp, local_sgd, sharded, flat(), flat(use_orig_params=True)]
DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.complex64]


class Training:
    def __init__(self, seed, weights):
        common, rank = random.Random(seed), dist.get_rank() if dist.is_initialized() else 0
        self._seed, self._draw = (seed, rank), random.Random(f"{seed} {rank}")
        torch.manual_seed(weights)
        width = common.randint(1, 7)
        more = [nn.Dropout(0.2), nn.LayerNorm(width), nn.BatchNorm1d(width), nn.Linear(width, width), nn.PReLU()]
        model = nn.Sequential(nn.Linear(3, width), *common.sample(more, common.randint(0, 3)), nn.Linear(width, 3))
        model[0].bias.requires_grad_(common.random() < 0.8 or dist.is_initialized())
        wrap = common.choice(WRAPPERS) if dist.is_initialized() else alone
        model = wrap(model.to(common.choice([torch.float32, torch.float64])))
        parameters, cut = list(model.parameters()), common.randint(1, 3)
        groups = [{"params": part} for part in (parameters[:cut], parameters[cut:]) if part]
        optim = common.choice(ELEMENTWISE + (OTHERS if wrap in WRAPPERS[:3] else []))(groups)
        getattr(optim, "train", bool)()
        self.state = {"model": model, "optim": optim}
        if "lr" in optim.param_groups[0] and not isinstance(optim, Lookahead) and common.random() < 0.5:
            self.state["schedule"] = torch.optim.lr_scheduler.LinearLR(optim)
        self._known = []
        for number in range(self._draw.randint(0, 2)):
            self.state[f"holder{number}"] = Holder(self._draw.choice(["takes", "copies", "clears"]), self._value(1))
        self.state["tree"] = {key: self._value(2) for key in range(3)}

    def _value(self, depth):
        draw, size = self._draw, self._draw.randint(0, 3)
        if self._known and draw.random() < 0.25:
            value = draw.choice(self._known)
            is_matrix = isinstance(value, torch.Tensor) and value.ndim == 2 and value.numel() and not value.is_sparse
            return draw.choice([value, value[0], value.T, value.detach()]) if is_matrix else value
        leaves = [
            lambda: draw.choice([None, 1, 0.5, "text", b"x", 2**70, Phase.MAIN, torch.float16]),
            lambda: torch.randint(9, [draw.randint(0, 3) for _ in range(size)]).to(draw.choice(DTYPES)),
            lambda: torch.rand(2, 3),
            lambda: torch.rand(3, 2).T,
            lambda: torch.rand(2, 3).round().to_sparse(),
            lambda: np.full((size, 2), draw.random()),
            lambda: draw.choice([random.Random, np.random.default_rng, torch.Generator().manual_seed])(size),
            lambda: {draw.randint(0, 5) for _ in range(size)},
        ]
        items = [self._value(depth - 1) for _ in range(max(size, 2))] if depth else []
        keyed = {f"k{number}": item for number, item in enumerate(items[:size])}
        containers = [
            *(lambda kind=kind: kind(items[:size]) for kind in (list, tuple, lambda it: collections.deque(it, 4))),
            *(lambda kind=kind: kind(keyed) for kind in (dict, collections.OrderedDict, Settings)),
            *(lambda kind=kind: kind(**keyed) for kind in (types.SimpleNamespace, argparse.Namespace)),
            *(lambda kind=kind: kind(*items[:2]) for kind in (Pair, Record)),
            lambda: collections.defaultdict(list, keyed),
        ]
        value = draw.choice(containers if depth and draw.random() < 0.7 else leaves)()
        self._known.append(value)
        return value

    def step(self, number):
        self._draw = draw = random.Random(f"{self._seed} {number}")
        torch.manual_seed(draw.getrandbits(32))
        model, optim = self.state["model"], self.state["optim"]
        x = torch.randn(4, 3, dtype=next(model.parameters()).dtype)

        def closure():
            optim.zero_grad()
            (model(x) - x).square().mean().backward()

        optim.step(closure)
        if "schedule" in self.state:
            self.state["schedule"].step()
        holders = [each for each in self.state.values() if isinstance(each, Holder)]
        nodes = [
            n
            for root in [self.state["tree"], *(v for h in holders for v in h.state_dict().values())]
            for n in _nodes(root)
        ]
        for node in draw.sample(nodes, len(nodes) // 2):
            self._known = [known for known in nodes if not any(below is node for below in _nodes(known))]
            self._change(node)

    def _change(self, node):
        draw = self._draw
        if isinstance(node, torch.Tensor):
            node.mul_(2) if node.is_sparse else node.add_(1)
        elif isinstance(node, np.ndarray):
            node += 1
        elif isinstance(node, set):
            node ^= {draw.randint(0, 5)}
        elif isinstance(node, torch.Generator):
            torch.rand(1, generator=node)
        elif isinstance(node, random.Random | np.random.Generator):
            node.random()
        elif isinstance(node, list | collections.deque):
            node.__delitem__(0) if node and draw.random() < 0.3 else node.append(self._value(1))
        elif isinstance(node, Pair):
            node.a, node.b = self._value(1), node.a
        elif isinstance(node, dict | types.SimpleNamespace | argparse.Namespace):
            entries, key = node if isinstance(node, dict) else vars(node), f"k{draw.randint(0, 3)}"
            entries.pop(key, None) if draw.random() < 0.3 else entries.update({key: self._value(1)})

    def saved_by_torch(self):
        torch.save({k: v if k == "tree" else v.state_dict() for k, v in self.state.items()}, file := io.BytesIO())
        return file.getvalue()

    def load_by_torch(self, data):
        for key, value in torch.load(io.BytesIO(data), weights_only=False).items():
            self.state.update(tree=value) if key == "tree" else self.state[key].load_state_dict(value)

    def story(self, first):
        """All that a script could see of the steps from `first` on."""
        told = []
        for number in range(first, first + 2):
            self.step(number)
            rest = {k: v.state_dict() if isinstance(v, Holder) else v for k, v in self.state.items() if k[0] in "ht"}
            told.append(_told([[*self.state["model"].parameters(), *self.state["model"].buffers()], rest]))
        return told


def _parts(node):
    if isinstance(node, Pair | types.SimpleNamespace | argparse.Namespace):
        return dict(sorted(vars(node).items()))
    if isinstance(node, list | tuple | collections.deque):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else {}


def _nodes(node):
    yield node
    for child in _parts(node).values():
        yield from _nodes(child)


def _told(node):
    if isinstance(node, torch.Tensor):
        dense = node.to_local() if isinstance(node, DTensor) else node.to_dense()
        return node.dtype, node.layout, node.shape, repr(dense.tolist())
    if isinstance(node, torch.Generator):
        return hash(node.get_state().numpy().tobytes())
    if isinstance(node, random.Random | np.random.Generator):
        return copy.deepcopy(node).random()
    if isinstance(node, set | enum.Enum | np.ndarray | str | bytes | int | float | torch.dtype | None):
        return repr(sorted(node) if isinstance(node, set) else node)
    return type(node), [(key, _told(child)) for key, child in _parts(node).items()]


def check(seed, checkpointer):
    """Returns whether `torch.save` resumes exactly. If it does, so must a `checkpointer()`, and it must always load."""
    undisturbed, ours, stock, steps = Training(seed, 0), Training(seed, 1), Training(seed, 1), 1 + seed % 3
    with checkpointer() as ckpt:
        assert ckpt.load(undisturbed.state) is None
        for number in range(1, steps + 1):
            undisturbed.step(number)
            ckpt.save(number, undisturbed.state)
    stock.load_by_torch(undisturbed.saved_by_torch())
    with checkpointer() as ckpt:
        assert ckpt.load(ours.state) == steps
    expected, found, by_torch = (each.story(steps + 1) for each in (undisturbed, ours, stock))
    assert found == expected or by_torch != expected, f"seed {seed} loads and differs"
    return by_torch == expected
