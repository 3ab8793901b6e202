"""Takes a state apart into a JSON tree and a flat list of tensors. It runs at every save, so it is lean."""

import functools
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from slurmflash.ckpt.state import values
from slurmflash.ckpt.state.objects import Naming, Parameters, Ranks, Replicated, local_optimizer, stateful
from slurmflash.ckpt.state.shards import Box, Boxes
from slurmflash.errors import StateError
from slurmflash.snapshot.format.index import TAG

BUFFER: Ranks = ()  # stands in place of replicas for a buffer inside DDP
_PLAIN = frozenset([int, float, str, bool, type(None)])
_MANY = 8
_TEXT = frozenset([str])
_TAGS: dict[type, str] = {OrderedDict: "OrderedDict", Counter: "Counter"}
_TENSOR = {TAG: "tensor"}
_ARRAY = {TAG: "ndarray"}


class Walk:
    def __init__(self, state: Mapping[Any, Any], world_size: int, allow_pickle: bool) -> None:
        if not isinstance(state, Mapping):
            raise StateError(f'the state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
        self.keys: list[str] = []
        self.tensors: list[torch.Tensor] = []
        self.placed: dict[int, tuple[tuple[int, ...], Box]] = {}  # for a leaf of `Boxes`: the whole shape, and its box
        self.replicas: list[Ranks | None] = []
        self.partitioned: list[str] = []  # optimizers of whose state each rank has some parameters'
        self.optimizers: list[torch.optim.Optimizer] = []
        self._world_size = world_size
        self._allow_pickle = allow_pickle
        self._parameters = Parameters(state)
        try:
            self.tree = self._mapping(state, "", None)
        except RecursionError:
            raise StateError("the state contains itself, or is nested too deeply") from None

    def _node(self, node: Any, path: str, replicas: Ranks | None) -> Any:
        kind = type(node)
        if kind in _PLAIN:
            return node
        if isinstance(node, torch.Tensor):
            self.keys.append(path)
            self.tensors.append(node)
            self.replicas.append(replicas)
            return _TENSOR
        if kind is Replicated:
            return self._node(node.value, path, tuple(range(self._world_size)))
        if kind is dict:
            return self._mapping(node, path + ".", replicas)
        if kind is list and _PLAIN.issuperset(map(type, node)):
            return node.copy()
        if kind in (list, tuple, deque):
            items = [
                item if type(item) in _PLAIN else self._node(item, f"{path}.{position}", replicas)
                for position, item in enumerate(node)
            ]
            if kind is deque:
                return {TAG: "deque", "v": items, "maxlen": node.maxlen}
            return items if kind is list else {TAG: "tuple", "v": items}
        if kind in (set, frozenset):  # sorted, so that equal sets look equal on all ranks
            return {TAG: kind.__name__, "v": [self._node(item, path, None) for item in sorted(node, key=repr)]}
        if isinstance(node, nn.Module):
            return self._module(node, path, replicas)
        if isinstance(node, torch.optim.Optimizer):
            return self._optimizer(node, path, replicas)
        if stateful(node):
            return self._node(node.state_dict(), path, replicas)
        if isinstance(node, Mapping):
            return self._mapping(node, path + ".", replicas)
        if kind is np.ndarray and node.dtype.kind in "biufc" and node.dtype.isnative:
            self._node(torch.from_numpy(np.require(node, requirements=["C", "W"])), path, replicas)
            return _ARRAY
        if kind is Boxes:
            for box, tensor, ranks in node.parts:
                self.placed[len(self.keys)] = (node.shape, box)
                self._node(tensor, path, ranks)
            return _TENSOR
        return values.encode(node, path, self._allow_pickle)

    def _mapping(self, node: Mapping[Any, Any], prefix: str, replicas: Ranks | None) -> Any:
        if len(node) > _MANY and _TEXT.issuperset(map(type, node)) and _all_tensors(node.values()):
            tree = self._leaves(prefix, tuple(node), node.values(), [replicas] * len(node))
        else:
            tree = {key: self._node(child, f"{prefix}{key}", replicas) for key, child in node.items()}
        tag = _TAGS.get(type(node), "dict")
        if tag == "dict" and TAG not in tree and _TEXT.issuperset(map(type, tree)):
            return tree
        return {TAG: tag, "v": [[self._key(key, prefix), child] for key, child in tree.items()]}

    def _leaves(
        self,
        prefix: str,
        names: tuple[str, ...],
        tensors: Iterable[torch.Tensor],
        replicas: Iterable[Ranks | None],
        fields: tuple[str, ...] = (),
    ) -> dict[Any, Any]:
        """Many tensors at once: one for each name, or one for each field of each name."""
        self.keys += _dotted(prefix, names, fields)
        self.tensors += tensors
        self.replicas += [ranks for ranks in replicas for _ in fields] if fields else replicas
        return dict.fromkeys(names, dict.fromkeys(fields, _TENSOR) or _TENSOR)

    def _key(self, key: Any, prefix: str) -> Any:
        if type(key) is tuple:
            return {TAG: "tuple", "v": [self._key(part, prefix) for part in key]}
        if type(key) is bytes:
            return values.encode(key, prefix, False)
        if type(key) not in _PLAIN:
            raise StateError(f"cannot save {prefix}{key}: a key must be text, a number or a tuple of those")
        return key

    def _module(self, module: nn.Module, path: str, declared: Ranks | None) -> Any:
        view = self._parameters.view(module)
        held = view.state.values()
        replicas = [
            declared or (BUFFER if ranks and not isinstance(value, nn.Parameter) else ranks)
            for value, ranks in zip(held, view.replicas, strict=True)
        ]
        if _all_tensors(held):
            return self._leaves(path + ".", tuple(view.names), held, replicas)
        each = zip(held, view.names, replicas, strict=True)
        return {name: self._node(value, f"{path}.{name}", ranks) for value, name, ranks in each}

    def _optimizer(self, optimizer: torch.optim.Optimizer, path: str, declared: Ranks | None) -> Any:
        """In the form of `torch.distributed.checkpoint.state_dict.get_optimizer_state_dict`."""
        self.optimizers.append(optimizer)
        if (inner := local_optimizer(optimizer)) is not optimizer:
            return self._partitioned(optimizer, inner, path)
        saved = optimizer.state_dict()
        if not {"state", "param_groups"} <= saved.keys():
            return self._node(saved, path, declared)
        numbers = tuple(chain.from_iterable(group["params"] for group in saved["param_groups"]))
        name_of, order, names, replicas = _ordered(self._parameters.naming(optimizer), numbers, (*saved["state"],))
        entries = list(map(saved["state"].__getitem__, order))
        state = self._entries(path + ".state.", names, entries, [declared] * len(names) if declared else replicas)
        groups = [{**group, "params": [*map(name_of.get, group["params"])]} for group in saved["param_groups"]]
        rest = {key: value for key, value in saved.items() if key != "state"} | {"param_groups": groups}
        return {"state": state, **self._mapping(rest, path + ".", declared)}

    def _entries(self, prefix: str, names: tuple[str, ...], entries: list[Any], replicas: list[Ranks | None]) -> Any:
        if set(map(type, entries)) == {dict} and len(forms := set(map(tuple, entries))) == 1:
            fields, held = forms.pop(), list(chain.from_iterable(map(dict.values, entries)))
            if fields and TAG not in fields and _TEXT.issuperset(map(type, fields)) and _all_tensors(held):
                return self._leaves(prefix, names, held, replicas, fields)
        each = zip(names, entries, replicas, strict=True)
        return {name: self._node(entry, prefix + name, ranks) for name, entry, ranks in each}

    def _partitioned(self, optimizer: torch.optim.Optimizer, inner: torch.optim.Optimizer, path: str) -> Any:
        """The same form, without the gathering on one rank that its own `state_dict` needs."""
        self.partitioned.append(path)
        names = {parameter: name for parameter, name, _ in self._parameters.of(optimizer)}
        state = {name: inner.state[parameter] for parameter, name in names.items() if parameter in inner.state}
        groups = [{**group, "params": [names[p] for p in group["params"]]} for group in optimizer.param_groups]
        return self._mapping({"state": state, "param_groups": groups}, path + ".", None)


def _all_tensors(found: Iterable[Any]) -> bool:
    return all(issubclass(kind, torch.Tensor) for kind in set(map(type, found)))


@functools.lru_cache(8)
def _ordered(
    naming: Naming, numbers: tuple[Any, ...], keys: tuple[Any, ...]
) -> tuple[dict[Any, str], list[Any], tuple[str, ...], list[Ranks | None]]:
    """Each parameter's name by its number; and the keys of an optimizer's state in order, with names and replicas."""
    name_of = dict(zip(numbers, naming.names, strict=True))
    replicas = dict(zip(numbers, naming.replicas, strict=True))
    order = sorted(keys, key=lambda key: (key not in name_of, str(key)))
    return name_of, order, tuple(name_of.get(key, str(key)) for key in order), [*map(replicas.get, order)]


@functools.lru_cache(64)
def _dotted(prefix: str, names: tuple[str, ...], fields: tuple[str, ...]) -> list[str]:
    return [f"{prefix}{name}{end}" for name in names for end in [f".{field}" for field in fields] or [""]]
