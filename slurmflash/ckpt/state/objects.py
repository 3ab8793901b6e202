"""What modules and optimizers are called in a checkpoint, and which of their tensors DDP replicates."""

import functools
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from slurmflash.ckpt.state import fsdp1
from slurmflash.ckpt.state.containers import Visits, children
from slurmflash.ckpt.state.fsdp1 import FlatShard
from slurmflash.ckpt.state.shards import Ranks as Ranks
from slurmflash.errors import StateError

WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


@dataclass(frozen=True, eq=False)
class _Facts:
    keys: list[str]  # of the state dict, as the module gives them
    names: list[str]  # without wrappers
    replicas: list[Ranks | None]  # for a key inside DDP, the ranks of its group
    sharded: bool  # by FSDP1


_facts: weakref.WeakKeyDictionary[nn.Module, _Facts] = weakref.WeakKeyDictionary()


class ModuleView:
    """A module's `own` state dict, and the `state` that is stored. They differ only for the parameters of FSDP1."""

    def __init__(self, module: nn.Module, gathered: bool) -> None:
        facts = _facts.get(module)
        self.units = fsdp1.units(module) if not gathered and (facts is None or facts.sharded) else []
        with fsdp1.ungathered(self.units):
            try:
                self.own = module.state_dict(keep_vars=True)
            except TypeError:  # an override without arguments
                self.own = module.state_dict()
        self.state = self.own
        if self.units:
            shards = {_unwrapped(key): shard for key, shard in fsdp1.shards_of(self.units).items()}
            rest = [key for key in self.own if _unwrapped(key) not in shards and not key.endswith("._flat_param")]
            self.state = shards | {key: self.own[key] for key in rest}
        keys = list(self.state)
        if facts is None or facts.keys != keys:
            traced = [_trace(module, key) for key in keys]
            names, replicas = [name for name, _ in traced], [ranks for _, ranks in traced]
            facts = _facts[module] = _Facts(keys, names, replicas, bool(fsdp1.units(module)))
        self.facts = facts
        self.names = facts.names
        self.replicas = facts.replicas

    def tensors(self) -> Iterable[Any]:
        """As an optimizer knows them."""
        held = self.state.values()
        return [value.parameter if isinstance(value, FlatShard) else value for value in held] if self.units else held


def _unwrapped(key: str) -> str:
    return ".".join(part for part in key.split(".") if part not in WRAPPED)


def name_in(module: nn.Module, key: str) -> str:
    """What a key of its state dict, or a prefix of one, is stored as."""
    return _trace(module, key)[0]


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

    def __init__(self, state: Mapping[Any, Any], *, gathered: bool = False) -> None:
        """With `gathered`, FSDP1 gives its own state dict."""
        self._state = state
        self._gathered = gathered
        self._views: dict[int, ModuleView] = {}

    def view(self, module: nn.Module) -> ModuleView:
        if id(module) not in self._views:
            self._views[id(module)] = ModuleView(module, self._gathered)
        return self._views[id(module)]

    @functools.cached_property
    def modules(self) -> list[tuple[str, ModuleView]]:
        return [(path, self.view(module)) for path, module in find(self._state, nn.Module)]

    @functools.cached_property
    def _known(self) -> _Known:
        return _known(tuple((path, view.facts, tuple(map(id, view.tensors()))) for path, view in self.modules))

    @functools.cached_property
    def flat_shards(self) -> dict[int, dict[FlatShard, str]]:
        """Under FSDP1: by the `id` of what an optimizer has, the original parameters in it and their names."""
        found: dict[int, dict[FlatShard, str]] = {}
        for _, view in self.modules:
            for name, shard in zip(view.names, view.state.values(), strict=True) if view.units else ():
                if isinstance(shard, FlatShard):
                    found.setdefault(id(shard.parameter), {}).setdefault(shard, name)
        return found

    def naming(self, parameters: Iterable[torch.Tensor]) -> Naming:
        """Of an optimizer's parameters. One of no module in the state is named by its position."""
        return _naming(self._known, tuple(map(id, parameters)))

    def stored_as(self, parameter: torch.Tensor, name: str) -> dict[str, FlatShard | None]:
        """The names that a parameter's optimizer state is stored under: its own, or those of all that it holds."""
        if not (shards := self.flat_shards.get(id(parameter))):
            return {name: None}
        prefix = name.removesuffix(next(iter(shards.values())))
        return {prefix + own: shard for shard, own in shards.items()}


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return list(chain.from_iterable(group["params"] for group in getattr(optimizer, "param_groups", ())))


def find(node: Any, kind: Any, path: str = "", visits: Visits | None = None) -> Iterator[tuple[str, Any]]:
    """The objects of a kind in nested containers, with their dotted paths."""
    if isinstance(node, kind):
        yield path, node
    elif isinstance(node, Replicated):
        yield from find(node.value, kind, path, visits)
    elif not stateful(node) and (below := children(node)):
        passed, visits = [leaf for leaf in _LEAVES if not issubclass(leaf, kind)], visits or Visits()
        for key, child in () if set(map(type, below.values())).issubset(passed) else visits.enter(node, below):
            if type(child) not in passed:
                yield from find(child, kind, f"{path}.{key}" if path else str(key), visits)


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
