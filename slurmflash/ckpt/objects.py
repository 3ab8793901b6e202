"""What modules and optimizers are called in a checkpoint, and which of their tensors DDP replicates."""

import sys
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slurmflash.errors import StateError

Ranks = tuple[int, ...]
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True)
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


class Parameters:
    """The modules of one state, and from them the name and the replicas of each parameter."""

    def __init__(self, state: Mapping[Any, Any]) -> None:
        self._state = state
        self._views: dict[int, ModuleView] = {}
        self._known: dict[int, tuple[str, str, Ranks | None]] | None = None

    def view(self, module: nn.Module) -> ModuleView:
        if id(module) not in self._views:
            self._views[id(module)] = ModuleView(module)
        return self._views[id(module)]

    def of(self, optimizer: torch.optim.Optimizer) -> list[tuple[torch.Tensor, str, Ranks | None]]:
        """In the optimizer's order. A parameter of no module in the state is named by its position."""
        if self._known is None:
            self._known = {}
            for path, module in find(self._state, nn.Module):
                view = self.view(module)
                for tensor, name, ranks in zip(view.state.values(), view.names, view.replicas, strict=True):
                    self._known.setdefault(id(tensor), (path, name, ranks))
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        found = [self._known.get(id(p)) or ("", str(position), None) for position, p in enumerate(parameters)]
        uses = Counter(name for _, name, _ in found)
        return [
            (parameter, name if uses[name] == 1 else f"{path}.{name}", ranks)
            for parameter, (path, name, ranks) in zip(parameters, found, strict=True)
        ]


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
