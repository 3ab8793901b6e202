"""What modules and optimizers are called in a checkpoint, and which of their tensors DDP replicates."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slurmflash.errors import StateError

Ranks = tuple[int, ...]
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True, eq=False)
class _Facts:
    keys: list[str]  # of the state dict, as the module gives them
    names: list[str]  # without wrappers
    replicas: list[Ranks | None]  # for a key inside DDP, the ranks of its group


_facts: weakref.WeakKeyDictionary[nn.Module, _Facts] = weakref.WeakKeyDictionary()


class ModuleView:
    def __init__(self, module: nn.Module) -> None:
        try:
            self.state = module.state_dict(keep_vars=True)
        except TypeError:  # an override without arguments
            self.state = module.state_dict()
        keys = list(self.state)
        if (facts := _facts.get(module)) is None or facts.keys != keys:
            traced = [_trace(module, key) for key in keys]
            facts = _facts[module] = _Facts(keys, [name for name, _ in traced], [ranks for _, ranks in traced])
        self.facts = facts
        self.names = facts.names
        self.replicas = facts.replicas


def _trace(module: nn.Module, key: str) -> tuple[str, Ranks | None]:
    """Follows a key through the modules, so that a layer that is really called `module` keeps its name."""
    kept, ranks = [], None
    parts = key.split(".")
    current: Any = module
    for position, part in enumerate(parts):
        parallel = isinstance(current, DistributedDataParallel | nn.DataParallel) and part == "module"
        if parallel and isinstance(current, DistributedDataParallel):
            if ".".join(parts[position + 1 :]) not in current.parameters_to_ignore:
                ranks = tuple(sorted(dist.get_process_group_ranks(current.process_group)))
        if not parallel and part not in WRAPPED:
            kept.append(part)
        current = getattr(current, part, None)
    return ".".join(kept), ranks


def resizes_itself(module: nn.Module, key: str) -> bool:
    """Whether the key's own module may take any shape, as a quantization observer does."""
    owner: Any = module
    for part in key.split(".")[:-1]:
        owner = getattr(owner, part, None)
    loader = getattr(type(owner), "_load_from_state_dict", nn.Module._load_from_state_dict)
    return not loader.__module__.startswith("torch.nn.") and not isinstance(
        getattr(owner, key.rpartition(".")[2], None), nn.Parameter
    )


@dataclass(frozen=True, eq=False)
class Naming:
    """Of an optimizer's parameters, in its order. While nothing changes, it is the same object."""

    names: list[str]
    replicas: list[Ranks | None]


class _Known:
    """Tensors by their `id`, so that a cached one keeps none of them alive."""

    def __init__(self, modules: tuple[tuple[str, _Facts, tuple[int, ...]], ...]) -> None:
        self.tensors: dict[int, tuple[str, str, Ranks | None]] = {}
        for path, facts, ids in modules:
            for tensor, name, ranks in zip(ids, facts.names, facts.replicas, strict=True):
                self.tensors.setdefault(tensor, (path, name, ranks))


_known = functools.lru_cache(4)(_Known)


@functools.lru_cache(8)
def _naming(known: _Known, ids: tuple[int, ...]) -> Naming:
    found = [known.tensors.get(tensor) or ("", str(position), None) for position, tensor in enumerate(ids)]
    uses = Counter(name for _, name, _ in found)
    names = [name if uses[name] == 1 else f"{path}.{name}" for path, name, _ in found]
    return Naming(names, [ranks for _, _, ranks in found])


class Parameters:
    """The modules of one state, and from them the name and the replicas of each parameter."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._state = state
        self._views: dict[int, ModuleView] = {}
        self._known: _Known | None = None

    def view(self, module: nn.Module) -> ModuleView:
        if id(module) not in self._views:
            self._views[id(module)] = ModuleView(module)
        return self._views[id(module)]

    def naming(self, optimizer: torch.optim.Optimizer) -> Naming:
        """A parameter of no module in the state is named by its position."""
        if self._known is None:
            views = [(path, self.view(module)) for path, module in find(self._state, nn.Module)]
            self._known = _known(tuple((path, v.facts, tuple(map(id, v.state.values()))) for path, v in views))
        return _naming(self._known, tuple(map(id, _parameters(optimizer))))

    def of(self, optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, str, Ranks | None]]:
        naming = self.naming(optimizer)
        return list(zip(_parameters(optimizer), naming.names, naming.replicas, strict=True))


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return chain.from_iterable(group["params"] for group in optimizer.param_groups)


def find(node: Any, kind: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The objects of a kind in nested containers, with their dotted paths."""
    if isinstance(node, kind):
        yield path, node
    elif isinstance(node, Replicated):
        yield from find(node.value, kind, path)
    elif isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            if type(child) not in _LEAVES or isinstance(child, kind):
                yield from find(child, kind, f"{path}.{key}" if path else str(key))


_LEAVES = (torch.Tensor, int, float, str)


def local_optimizer(optimizer: Any) -> Any:
    """The one that has this rank's state: for a ZeroRedundancyOptimizer its inner one, else itself."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    if module is None or not isinstance(optimizer, module.ZeroRedundancyOptimizer):
        return optimizer
    if optimizer._overlap_with_ddp:
        raise StateError("a ZeroRedundancyOptimizer with overlap_with_ddp=True keeps state that cannot be saved")
    return optimizer.optim


def state_of(optimizer: torch.optim.Optimizer) -> list[Any]:
    """The values that it keeps for this rank's parameters."""
    entries = getattr(local_optimizer(optimizer), "state", {}).values()
    return [value for entry in entries if isinstance(entry, dict) for value in entry.values()]


def stateful(node: Any) -> bool:
    return callable(getattr(node, "state_dict", None)) and callable(getattr(node, "load_state_dict", None))


@dataclass
class Replicated:
    value: Any


def replicated(value: Any) -> Any:
    """Declares that the tensors in `value` are equal on all ranks, so that they are kept only once.

    It wraps a tensor, an object or a container, where that stands in the state. `load` fills it in place.
    """
    return Replicated(value)
