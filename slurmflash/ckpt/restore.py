"""Fills a state from a snapshot, in two passes, so that a mismatch is found before anything is changed."""

from collections.abc import Callable, Collection, Mapping, MutableMapping, MutableSequence, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from slurmflash.ckpt import shards, values
from slurmflash.ckpt.objects import Parameters, Replicated, stateful
from slurmflash.ckpt.reader import Read, Reader
from slurmflash.ckpt.saved import Saved
from slurmflash.errors import StateError
from slurmflash.snapshot import index

_NAMED = 5


class Restore:
    def __init__(self, reader: Reader, skip: Collection[str], allow_pickle: bool) -> None:
        self._reader = reader
        self._skip = skip
        self._allow_pickle = allow_pickle
        self._reads: list[Read] = []
        self._afterwards: list[Callable[[], Any]] = []
        self._parameters = Parameters({})

    def into(self, state: MutableMapping[Any, Any]) -> None:
        self._parameters = Parameters(state)
        if state:
            self._container(state, Saved.root(self._reader))
        self._finish()

    def value(self, saved: Saved) -> Any:
        value = self._build(saved, None)
        self._finish()
        return value

    def _finish(self) -> None:
        self._reader.execute(self._reads)
        for action in self._afterwards:
            action()

    def _fill(self, node: Any, saved: Saved) -> Any:
        """What stands in the node's place afterwards: the node itself, if it is filled in place."""
        if isinstance(node, Replicated):
            self._afterwards.append(partial(setattr, node, "value", self._fill(node.value, saved)))
        elif isinstance(node, torch.Tensor):
            self._tensor(node, saved)
        elif isinstance(node, nn.Module):
            self._module(node, saved)
        elif isinstance(node, torch.optim.Optimizer) and saved.has("param_groups"):
            self._optimizer(node, saved)
        elif stateful(node):
            self._afterwards.append(partial(node.load_state_dict, self._build(saved, node.state_dict())))
        elif _has_objects(node):
            return self._container(node, saved)
        else:
            value = self._build(saved, node)
            if not self._refill(node, value):
                return value
        return node

    def _refill(self, node: Any, value: Any) -> bool:
        """Plain containers and arrays keep their identity, as the script may have other names for them."""
        if isinstance(node, dict | set) and isinstance(value, dict if isinstance(node, dict) else set):
            self._afterwards += [node.clear, partial(node.update, value)]
        elif isinstance(node, MutableSequence) and type(value) is type(node):
            self._afterwards += [node.clear, partial(node.extend, value)]
        elif isinstance(node, np.ndarray) and isinstance(value, np.ndarray) and node.flags.writeable:
            if (node.shape, node.dtype) != (value.shape, value.dtype):
                return False
            self._afterwards.append(partial(np.copyto, node, value))
        else:
            return False
        return True

    def _container(self, node: Any, saved: Saved) -> Any:
        children = dict(node) if isinstance(node, Mapping) else dict(enumerate(node))
        filled = {key: self._fill(children[key], saved.child(key)) for key in self._match(children, saved)}
        changed = {key: value for key, value in filled.items() if value is not children[key]}
        if isinstance(node, tuple):
            return tuple((children | changed).values()) if changed else node
        self._afterwards += [partial(node.__setitem__, key, value) for key, value in changed.items()]
        return node

    def _match(self, keys: Collection[Any], saved: Saved) -> list[Any]:
        """The keys to fill. Raises unless the state and the checkpoint have the same."""
        wanted = [key for key in keys if not self._skipped(saved, key)]
        missing = [key for key in wanted if not saved.has(key)]
        extra = [key for key in saved.due_names() if key not in keys and not self._skipped(saved, key)]
        if missing or extra:
            sides = {"the state, but not in the checkpoint": missing, "the checkpoint, but not in the state": extra}
            told = [
                f"in {side}: {_listed([saved.path_of(k) for k in found])}" for side, found in sides.items() if found
            ]
            raise self._mismatch(f"{'; '.join(told)}. To leave keys out, use load(state, skip=[...])")
        return wanted

    def _skipped(self, saved: Saved, key: Any) -> bool:
        return bool(self._skip) and saved.path_of(key) in self._skip

    def _tensor(self, tensor: torch.Tensor, saved: Saved) -> None:
        if saved.tag != "tensor":
            raise self._mismatch(f"{saved.path} is a tensor in the state, but not in the checkpoint")
        item = self._reader.describe(saved.path)
        if item.shape != tuple(tensor.shape):
            shapes = f"{list(item.shape)} in the checkpoint, but {list(tensor.shape)} in the state"
            raise self._mismatch(f"{saved.path} has shape {shapes}")
        if item.dtype != (dtype := values.dtype_name(tensor.dtype)):
            raise self._mismatch(f"{saved.path} is {item.dtype} in the checkpoint, but {dtype} in the state")
        if (box := shards.box_of(tensor, saved.path)) and (target := shards.local(tensor).detach()).numel():
            self._reads += self._reader.reads(saved.path, box, target)

    def _build(self, saved: Saved, like: Any) -> Any:
        """The saved value, in its own structure. Where `like` has a tensor in the same place, that is used."""
        tag = saved.tag
        if tag == "tensor" and isinstance(like, torch.Tensor) and like.numel():
            self._tensor(like, saved)
            return like
        if tag in ("tensor", "ndarray"):
            item = self._reader.describe(saved.path)
            device = like.device if isinstance(like, torch.Tensor) and tag == "tensor" else "cpu"
            tensor = torch.empty(item.shape, dtype=values.dtype_of(item.dtype), device=device)
            if tensor.numel():
                self._reads += self._reader.reads(saved.path, shards.Box((0,) * tensor.ndim, item.shape), tensor)
            return tensor if tag == "tensor" else tensor.numpy()
        if stateful(like):
            return self._fill(like, saved)
        if index.children(saved.node) is None or tag in ("set", "frozenset"):
            decode = partial(values.decode, path=saved.path, allow_pickle=self._allow_pickle)
            return index.value(saved.leaf(), decode)
        known = like if isinstance(like, Mapping) else dict(enumerate(like)) if isinstance(like, list | tuple) else {}
        built = {}
        for key in saved.names():
            if not self._skipped(saved, key):
                built[key] = self._build(saved.child(key), known.get(key))
            elif key in known:
                built[key] = known[key]
        return index.container(saved.node, built)

    def _module(self, module: nn.Module, saved: Saved) -> None:
        view = self._parameters.view(module)
        keys = dict(zip(view.names, view.state, strict=True))
        state: Any = view.state.copy()
        if hasattr(view.state, "_metadata"):
            state._metadata = view.state._metadata
        for name in self._match(keys, saved):
            if isinstance(current := state[keys[name]], torch.Tensor) and not name.endswith("_extra_state"):
                self._tensor(current, saved.child(name))
            else:
                state[keys[name]] = self._build(saved.child(name), None)
        # The tensors are in place by then. This runs the module's hooks, and sets its extra state.
        self._afterwards.append(partial(module.load_state_dict, state))

    def _optimizer(self, optimizer: torch.optim.Optimizer, saved: Saved) -> None:
        """A fresh optimizer has no state to load into, so its tensors are made here, like its parameters."""
        named = self._parameters.of(optimizer)
        entries = saved.child("state")
        known = {name for _, name, _ in named}
        if extra := [entries.path_of(name) for name in entries.due_names() if name not in known]:
            if extra := [path for path in extra if path not in self._skip]:
                raise self._mismatch(f"in the checkpoint, but not among the optimizer's parameters: {_listed(extra)}")
        # A parameter that this rank had before, but without state, has none now: it never had a gradient.
        own = set(entries.due_names())
        listed = {name for group in saved.own("param_groups") or () for name in group["params"]}
        state = {}
        for position, (parameter, name, _) in enumerate(named):
            if self._skipped(saved, "state") or self._skipped(entries, name):
                if parameter in optimizer.state:
                    state[position] = optimizer.state[parameter]
            elif name in own or (name not in listed and entries.has(name)):
                entry = entries.child(name)
                like = {key: self._like(parameter, entry.child(key)) for key in entry.names()}
                state[position] = self._build(entry, like)
        rest = {
            key: self._build(saved.child(key), None) for key in saved.names() if key not in ("state", "param_groups")
        }
        loaded = {**rest, "state": state, "param_groups": self._groups(optimizer, saved)}
        self._afterwards.append(partial(_load_optimizer, optimizer, [parameter for parameter, _, _ in named], loaded))

    def _like(self, parameter: torch.Tensor, saved: Saved) -> torch.Tensor | None:
        if saved.tag != "tensor" or (item := self._reader.describe(saved.path)).shape != tuple(parameter.shape):
            return None
        return torch.empty_like(parameter, dtype=values.dtype_of(item.dtype)) if parameter.ndim else None

    def _groups(self, optimizer: torch.optim.Optimizer, saved: Saved) -> list[dict[str, Any]]:
        stored = saved.child("param_groups")
        keep = self._skipped(saved, "param_groups")
        if not keep and len(stored.names()) != len(optimizer.param_groups):
            counts = f"{len(stored.names())} groups in the checkpoint, but {len(optimizer.param_groups)} in the state"
            raise self._mismatch(f"{stored.path} has {counts}")
        groups, count = [], 0
        for number, live in enumerate(optimizer.param_groups):
            group, options = stored.child(number), dict(live)
            for key in [] if keep else group.names():
                if key not in ("params", "param_names") and not self._skipped(group, key):
                    options[key] = self._build(group.child(key), live.get(key))
            groups.append(options | {"params": list(range(count, count := count + len(live["params"])))})
        return groups

    def _mismatch(self, what: str) -> StateError:
        return StateError(f"cannot load step {self._reader.source.id.step}: {what}. Nothing was changed")


def _load_optimizer(optimizer: torch.optim.Optimizer, parameters: Sequence[Any], loaded: dict[str, Any]) -> None:
    optimizer.load_state_dict(loaded)
    # That casts state to its parameter's type, which would round fp32 moments of bf16 weights.
    for position, entry in loaded["state"].items():
        live = optimizer.state.get(parameters[position], {})
        for key, value in entry.items():
            if key != "step" and isinstance(value, torch.Tensor) and isinstance(live.get(key), torch.Tensor):
                if live[key].dtype != value.dtype:
                    live[key] = value.to(live[key].device)


def _has_objects(node: Any) -> bool:
    if isinstance(node, Mapping | list | tuple):
        children = node.values() if isinstance(node, Mapping) else node
        return any(isinstance(c, torch.Tensor | Replicated) or stateful(c) or _has_objects(c) for c in children)
    return False


def _listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_NAMED]) + (f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else "")
