"""What a script's object holds, and how one takes on the value of another."""

import contextlib
import copy
import copyreg
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from slurmflash.ckpt.load.aliases import has_data
from slurmflash.ckpt.state import composite, containers, shards
from slurmflash.ckpt.state.fsdp1 import FlatShard
from slurmflash.ckpt.state.objects import Parameters, local_optimizer, parameters_of, state_of, stateful

_MOST = 10_000  # a longer list is a data set


def by_name(node: nn.Module | Optimizer, parameters: Parameters) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors of a module or an optimizer, by the keys that they are stored under."""
    if isinstance(node, nn.Module):
        view = parameters.view(node)
        found = zip(view.names, [v.data if isinstance(v, FlatShard) else v for v in view.state.values()], strict=True)
        return ((name, value) for name, value in found if isinstance(value, torch.Tensor))
    state, trained = local_optimizer(node).state, parameters_of(node)
    dicts = {f"param_groups.{number}": group for number, group in enumerate(node.param_groups)}
    dicts |= {f"state.{name}": state.get(p) for p, name in zip(trained, parameters.naming(trained).names, strict=True)}
    dicts["state"] = {key: value for key, value in state.items() if isinstance(key, str)}
    entries = [(path, each) for path, each in dicts.items() if isinstance(each, dict)]
    return ((f"{path}.{key}", v) for path, each in entries for key, v in each.items() if isinstance(v, torch.Tensor))


def _attributes(node: Any) -> dict[tuple[Any, ...], Any]:
    """With the items of those that are containers."""
    found: dict[tuple[Any, ...], Any] = {}
    for name, value in getattr(node, "__dict__", {}).items():
        found[name,] = value
        if isinstance(value, dict | list | tuple) and len(value) <= _MOST:
            found |= {(name, key): child for key, child in containers.children(value).items()}
    return found


def optimizers(node: Any) -> list[Optimizer]:
    return [each for each in [node, *_attributes(node).values()] if isinstance(each, Optimizer)]


def _tensors(node: Any) -> Iterator[tuple[tuple[Any, ...], torch.Tensor]]:
    for where, value in _attributes(node).items():
        if isinstance(value, nn.Module):
            yield from (((*where, name), t) for name, t in [*value.named_parameters(), *value.named_buffers()])
        elif isinstance(value, torch.Tensor):
            yield where, value


def sharded_storages(node: Any) -> set[int]:
    """Of the DTensors in the modules and optimizers that it has."""
    modules = [each for each in _attributes(node).values() if isinstance(each, nn.Module)]
    found = [p for module in modules for p in module.parameters()] + [t for o in optimizers(node) for t in state_of(o)]
    return {shards.storage_id(shards.local(t)) for t in found if isinstance(t, shards.dtensor_class())}


@contextlib.contextmanager
def filled_if_ignored(node: Any, copies: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[None]:
    """An object written for DCP may count on its tensors being filled in place, and ignore the `copies` it is given."""

    def addresses() -> dict[tuple[Any, ...], int]:
        return {where: shards.local(t).data_ptr() for where, t in _tensors(node) if has_data(t)} if copies else {}

    before, versions = addresses(), [own._version for own, _ in copies]
    yield
    after = addresses()
    kept = set(before.values()) - {address for where, address in before.items() if after.get(where) != address}
    for (own, new), version in zip(copies, versions, strict=True):
        if own._version == version and shards.local(own).data_ptr() in kept and own.shape == new.shape:
            shards.local(own).detach().copy_(shards.local(new).detach())


def holds_objects(node: Any, *, tensors: bool = True, visits: containers.Visits | None = None) -> bool:
    """Whether a container holds tensors or objects. Without `tensors`, only those tensors count that are trained."""
    visits = visits or containers.Visits()
    for _, child in visits.enter(node, containers.children(node)):
        if isinstance(child, torch.Tensor):
            if tensors or isinstance(child, nn.Parameter):
                return True
        elif type(child) not in (int, float, str):
            if stateful(child) or holds_objects(child, tensors=tensors, visits=visits):
                return True
    return False


def has_these(node: Any, parts: Any) -> bool:
    """Whether an immutable container has the very same parts."""
    own, new = containers.children(node), containers.children(parts)
    return bool(own) and list(own) == list(new) and all(own[key] is new[key] for key in own)


def array_takes(node: Any, new: np.ndarray) -> bool:
    return isinstance(node, np.ndarray) and node.flags.writeable and (node.shape, node.dtype) == (new.shape, new.dtype)


def takes(node: Any, new: torch.Tensor) -> bool:
    """Whether a composite tensor can be copied into the node with nothing lost."""

    def form(tensor: Any) -> Any:
        tensor = shards.local(tensor)
        context = repr(tensor.__tensor_flatten__()[1]) if composite.flattens(type(tensor)) else None
        parts = composite.inner(tensor) if composite.is_composite(tensor) and not tensor.is_sparse else {}
        return tensor.layout, tensor.shape, tensor.dtype, context, {name: form(part) for name, part in parts.items()}

    return isinstance(node, torch.Tensor) and bool(form(node) == form(new))


def copy_composite(node: Any, new: Any) -> None:
    node, new = shards.local(node), shards.local(new)
    if composite.flattens(type(node)):
        for pair in zip(composite.inner(node).values(), composite.inner(new).values(), strict=True):
            copy_composite(*pair)
    else:
        with torch.no_grad():
            node.copy_(new)


def filler(node: Any, new: Any, *, keeps_options: bool) -> Callable[[], Any] | None:
    """What makes the node equal to an unpickled object of its class, if that can be done."""
    if type(node) is not type(new) or node is new:
        return None
    if container := containers.container_of(node.__class__):
        if not container.fill:
            return None
        parts = copy.deepcopy(container.parts(new), {id(new): node})  # what refers back to it must mean the node
        return partial(container.fill, node, containers.with_own_options(node, parts) if keeps_options else parts)
    if isinstance(new, np.ndarray):
        return partial(np.copyto, node, new) if array_takes(node, new) else None
    try:
        make, arguments, state, items, pairs = (*new.__reduce_ex__(2), None, None, None)[:5]
    except TypeError:  # a class or a function
        return None
    if make is not vars(copyreg)["__newobj__"] or arguments != (type(new),):
        return None

    def fill() -> None:
        if hasattr(node, "__setstate__") and state is not None:
            node.__setstate__(state)
        else:
            attributes, slots = state if isinstance(state, tuple) else (state, None)
            getattr(node, "__dict__", {}).update(attributes or {})
            for name, value in (slots or {}).items():
                object.__setattr__(node, name, value)
        if items is not None:
            node[:] = new

    return fill if pairs is None and (items is None or isinstance(node, list)) else None
