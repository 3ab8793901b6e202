"""An optimizer's state by parameter name, in the form of DCP's `get_optimizer_state_dict`."""

import functools
from collections.abc import Mapping
from itertools import chain
from typing import Any, NamedTuple

import torch

from slurmflash.ckpt.state import composite
from slurmflash.ckpt.state.fsdp1 import FlatShard
from slurmflash.ckpt.state.objects import Naming, Parameters, Ranks, local_optimizer, parameters_of


class NamedState(NamedTuple):
    names: tuple[str, ...]  # of parameters; or the optimizer's own keys, for state that belongs to none
    entries: list[Any]
    replicas: list[Ranks | None]
    rest: dict[Any, Any]  # of the state dict


def state_dict(optimizer: torch.optim.Optimizer) -> Any:
    """For a ZeroRedundancyOptimizer this rank's part, without the gathering that its own method needs."""
    if (inner := local_optimizer(optimizer)) is optimizer:
        return optimizer.state_dict()
    numbers = {parameter: number for number, parameter in enumerate(parameters_of(optimizer))}
    groups = [{**group, "params": [numbers[p] for p in group["params"]]} for group in optimizer.param_groups]
    return {"state": {numbers.get(key, key): entry for key, entry in inner.state.items()}, "param_groups": groups}


def by_name(optimizer: torch.optim.Optimizer, own: Any, parameters: Parameters) -> NamedState | None:
    """None unless its `own` state dict has torch's form, and each entry gets a name of its own."""
    try:
        state, groups = own["state"], own["param_groups"]
        numbers = list(chain.from_iterable(group["params"] for group in groups))
        sizes = [[len(group["params"]) for group in each] for each in (groups, optimizer.param_groups)]
    except (LookupError, TypeError, AttributeError):
        return None
    if not isinstance(state, Mapping) or sizes[0] != sizes[1] or not all(type(key) is str for key in own):
        return None
    if set(map(type, numbers)) - {int} or numbers != list(range(len(numbers))):
        return None
    naming = parameters.naming(held := parameters_of(optimizer))
    if (ordered := _ordered(naming, tuple(state))) is None:
        return None
    order, names, replicas = ordered
    entries, listed = list(map(state.__getitem__, order)), [[name] for name in naming.names]
    if parameters.flat_shards:
        stored = [parameters.stored_as(*pair) for pair in zip(held, naming.names, strict=True)]
        listed, split = [list(each) for each in stored], dict[str, Any]()
        if len(set(chain(*listed))) < sum(map(len, listed)):
            return None
        for key, name, entry in zip(order, names, entries, strict=True):
            split |= _split(entry, stored[key] if type(key) is int else {name: None})
        names, entries, replicas = tuple(split), list(split.values()), [None] * len(split)
    groups = [{**group, "params": [name for number in group["params"] for name in listed[number]]} for group in groups]
    rest = {key: value for key, value in own.items() if key != "state"} | {"param_groups": groups}
    return NamedState(names, entries, replicas, rest)


@functools.lru_cache(8)
def _ordered(naming: Naming, keys: tuple[Any, ...]) -> tuple[list[Any], tuple[str, ...], list[Ranks | None]] | None:
    """The keys of an optimizer's state in order, with their names and replicas."""
    name_of, replicas = dict(enumerate(naming.names)), dict(enumerate(naming.replicas))
    others = [key for key in keys if type(key) is not int or key not in name_of]
    if any(type(key) is not str for key in others) or len({*naming.names, *others}) < len(name_of) + len(others):
        return None
    order = sorted(keys, key=lambda key: (key not in name_of, str(key)))
    return order, tuple(name_of.get(key, key) for key in order), [*map(replicas.get, order)]


def _split(entry: Any, shards: dict[str, FlatShard | None]) -> dict[str, Any]:
    """The entry of one of FSDP1's flat parameters, as one for each original. Each gets scalars such as `step`."""
    split: dict[str, Any] = {}
    for name, shard in shards.items():
        if shard is None or not isinstance(entry, dict):
            return {name: entry}
        first, split[name] = not split, {}
        for key, value in entry.items():
            if (
                isinstance(value, torch.Tensor)
                and value.shape == shard.data.shape
                and not composite.is_composite(value)
            ):
                split[name][key] = shard.boxes(value)
            elif isinstance(value, torch.Tensor) and not value.ndim:
                split[name][key] = value if first else value.clone()
            elif first or isinstance(value, int | float):
                split[name][key] = value
    return split


def converted(optimizer: torch.optim.Optimizer, own: Any) -> list[str]:
    """The fields that its `own` state dict gives in another dtype than it keeps them in."""
    if (
        type(optimizer).state_dict is torch.optim.Optimizer.state_dict
        and not optimizer._optimizer_state_dict_post_hooks
    ):
        return []
    fields, state = set(), getattr(local_optimizer(optimizer), "state", {})
    for number, parameter in enumerate(parameters_of(optimizer)):
        given, kept = own["state"].get(number), state.get(parameter)
        if given is not kept and isinstance(given, dict) and isinstance(kept, dict):
            fields |= {k for k, v in given.items() if getattr(v, "dtype", None) != getattr(kept.get(k), "dtype", None)}
    return sorted(map(str, fields))
