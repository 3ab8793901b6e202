"""Finds what training plainly uses, but a state lacks: a resume would start it over without a word.

It looks once through the objects that Python's collector tracks. An object may be saved inside another's `state_dict`,
so a key that such an object would have put in the state counts for it. In doubt, it says nothing.
"""

import gc
import sys
from collections.abc import Iterator, Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from slurmflash.ckpt.state.objects import find
from slurmflash.ckpt.state.walk import Walk

_LOADERS = {"slurmflash.data.sampler": "ElasticSampler", "torchdata.stateful_dataloader": "StatefulDataLoader"}
_LOADER_KEYS = ("position", "_num_yielded", "_snapshot")


def missing(state: Mapping[Any, Any], walk: Walk) -> list[str]:
    if not _find(state, walk):
        return []
    gc.collect()  # slow, so only now: what was found may be garbage
    return _find(state, walk)


def _find(state: Mapping[Any, Any], walk: Walk) -> list[str]:
    loaders = tuple(getattr(sys.modules[module], name) for module, name in _LOADERS.items() if module in sys.modules)
    text = repr(walk.tree)
    modules, optimizers = dict(find(state, nn.Module)), dict(find(state, Optimizer))
    owners = {id(parameter): path for path, module in modules.items() for parameter in module.parameters()}
    stepped = {id(parameter): path for path, optimizer in optimizers.items() for parameter in _parameters(optimizer)}
    schedulers = [scheduler for _, scheduler in find(state, LRScheduler)]
    scheduled = {id(p) for scheduler in schedulers for p in _parameters(getattr(scheduler, "optimizer", None))}
    # Each class makes the search longer, so those that cannot be missing are left out.
    possible = {Optimizer: owners.keys() - stepped.keys(), LRScheduler: stepped.keys() - scheduled}
    alive = _instances(*filter(possible.get, possible), torch.amp.GradScaler, *loaders)
    found = [*_loose_parameters(optimizers, modules, owners, walk)]

    if text.count("'param_groups") <= len(optimizers):
        for optimizer in (each for each in alive if isinstance(each, Optimizer) and getattr(each, "state", None)):
            ids = set(map(id, _parameters(optimizer)))
            if ids.isdisjoint(stepped) and (paths := sorted(owners[each] for each in ids & owners.keys())):
                found.append(f"the {type(optimizer).__name__} that steps {paths[0]!r}")

    if text.count("last_epoch") <= sum(repr(scheduler.state_dict()).count("last_epoch") for scheduler in schedulers):
        for scheduler in (each for each in alive if isinstance(each, LRScheduler)):
            ids = set(map(id, _parameters(getattr(scheduler, "optimizer", None))))
            if ids.isdisjoint(scheduled) and (paths := sorted(stepped[each] for each in ids & stepped.keys())):
                found.append(f"the {type(scheduler).__name__} of {paths[0]!r}")

    if stepped and "_growth_tracker" not in text:
        found += [f"the {type(each).__name__}" for each in alive if _is_scaling(each)]
    if modules and not any(key in text for key in _LOADER_KEYS):
        found += [f"the {type(each).__name__}" for each in alive if isinstance(each, loaders) and _has_begun(each)]
    return list(dict.fromkeys(found))


def _loose_parameters(
    optimizers: dict[str, Optimizer], modules: dict[str, nn.Module], owners: dict[int, str], walk: Walk
) -> Iterator[str]:
    """Those that are in no saved module. Any other tensor of the same size in the state may be a copy of one."""
    inside = tuple(f"{path}." for path in (*optimizers, *modules))
    sizes = {tensor.numel() for key, tensor in zip(walk.keys, walk.tensors, strict=True) if not key.startswith(inside)}
    for path, optimizer in optimizers.items():
        if type(optimizer).state_dict is not Optimizer.state_dict:
            continue  # it may save master weights itself
        loose = [p for p in _parameters(optimizer) if p.requires_grad and id(p) not in owners]
        if loose := [parameter for parameter in loose if parameter.numel() not in sizes]:
            more = f" and {len(loose) - 1} more" if len(loose) > 1 else ""
            yield f"the parameter {_name(loose[0])}{more} that {path!r} steps"


def _name(parameter: torch.Tensor) -> str:
    for module in (each for each in gc.get_objects() if issubclass(type(each), nn.Module)):
        for name, own in vars(module).get("_parameters", {}).items():
            if own is parameter:
                return f"{type(module).__name__}.{name} of shape {list(parameter.shape)}"
    return f"of shape {list(parameter.shape)}"


def _parameters(optimizer: Any) -> Iterator[torch.Tensor]:
    return chain.from_iterable(group["params"] for group in getattr(optimizer, "param_groups", ()))


def _is_scaling(found: Any) -> bool:
    return isinstance(found, torch.amp.GradScaler) and getattr(found, "_scale", None) is not None


def _has_begun(loader: Any) -> bool:
    return any(vars(loader).get(name) for name in ("position", "epoch")) or vars(loader).get("_iterator") is not None


def _instances(*bases: type) -> list[Any]:
    """By their types alone, as `isinstance` would wake lazy modules and dead proxies.

    Each instance refers to its class. Unlike `gc.get_objects`, that search writes to no page of a forked worker.
    """
    kinds = [*bases]
    for kind in kinds:
        kinds += type.__subclasses__(kind)
    ids = set(map(id, kinds))
    return [each for each in gc.get_referrers(*kinds) if id(type(each)) in ids]
