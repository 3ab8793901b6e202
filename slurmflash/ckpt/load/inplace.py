"""How loaded values get into the script's own objects."""

from collections.abc import Callable, Mapping, MutableSequence, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slurmflash.ckpt.state import shards
from slurmflash.ckpt.state.objects import Replicated, local_optimizer, stateful

Address = tuple[int, torch.Size]


def refill(node: Any, value: Any, actions: list[Callable[[], Any]], seen: set[int]) -> bool:
    """Plain containers and arrays keep their identity, as the script may have other names for them."""
    if id(node) in seen:  # it stands in two places, which may have been saved with different values
        return False
    seen.add(id(node))
    if isinstance(node, dict | set) and isinstance(value, dict if isinstance(node, dict) else set):
        for key in [key for key in node if key in value] if isinstance(node, dict) else ():
            if refill(node[key], value[key], actions, seen):  # type: ignore[index]
                value[key] = node[key]  # type: ignore[index]
        actions += [node.clear, partial(node.update, value)]
    elif isinstance(node, MutableSequence) and type(value) is type(node):
        actions += [node.clear, partial(node.extend, value)]
    elif isinstance(node, np.ndarray) and isinstance(value, np.ndarray) and node.flags.writeable:
        if (node.shape, node.dtype) != (value.shape, value.dtype):
            return False
        actions.append(partial(np.copyto, node, value))
    else:
        return False
    return True


def load_optimizer(optimizer: torch.optim.Optimizer, parameters: Sequence[Any], loaded: dict[str, Any]) -> None:
    if (inner := local_optimizer(optimizer)) is not optimizer:
        positions = {id(parameter): position for position, parameter in enumerate(parameters)}
        for outer, own, group in zip(optimizer.param_groups, inner.param_groups, loaded["param_groups"], strict=True):
            outer.update({key: value for key, value in group.items() if key != "params"})
            group["params"] = [positions[id(parameter)] for parameter in own["params"]]
        optimizer = inner
    optimizer.load_state_dict(loaded)
    # That casts state to its parameter's type, which would round fp32 moments of bf16 weights.
    for position, entry in loaded["state"].items():
        live = optimizer.state.get(parameters[position], {})
        for key, value in entry.items():
            if key != "step" and isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                if live[key].dtype != value.dtype:
                    live[key] = value.to(live[key].device)


def has_data(value: Any) -> bool:
    dense = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value) and value.layout == torch.strided
    return dense and value.numel() > 0


def address(tensor: torch.Tensor) -> Address:
    return shards.local(tensor).data_ptr() or id(tensor), tensor.shape


def has_objects(node: Any) -> bool:
    if isinstance(node, Mapping | list | tuple):
        children = node.values() if isinstance(node, Mapping) else node
        return any(isinstance(c, torch.Tensor | Replicated) or stateful(c) or has_objects(c) for c in children)
    return False
