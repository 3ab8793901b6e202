"""Fills a state from a snapshot, in two passes, so that a mismatch is found before anything is changed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import nn

from slurmflash.ckpt.load.inplace import Address, address, has_data, has_objects, load_optimizer, refill
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.state import shards, values
from slurmflash.ckpt.state.objects import (
    Parameters,
    Replicated,
    find,
    local_optimizer,
    resizes_itself,
    state_of,
    stateful,
)
from slurmflash.errors import StateError
from slurmflash.snapshot.format import index

_NAMED = 5


class Tensors(Protocol):
    """Where the data comes from: see `reader.Reader`."""

    name: str

    @property
    def partitioned(self) -> Collection[str]: ...
    def describe(self, key: str) -> index.Item: ...
    def reads(self, key: str, box: shards.Box, target: torch.Tensor) -> list[Any]: ...
    def execute(self, reads: list[Any]) -> None: ...


class Restore:
    def __init__(
        self, reader: Tensors, skip: Collection[str], allow_pickle: bool, *, strict: bool = True, casts: bool = False
    ) -> None:
        """Unless `strict`, the checkpoint may have more than the state. `casts` admits other floating types."""
        self._reader = reader
        self._skip = skip
        self._allow_pickle = allow_pickle
        self._strict = strict
        self._casts = casts
        self._reads: list[Any] = []
        self._afterwards: list[Callable[[], Any]] = []
        self._trials: list[tuple[list[Any], Callable[[], Any]]] = []  # reads, and a `load_state_dict` that may refuse
        self._resized: list[str] | None = None  # within an object that loads itself: the shapes that differ
        self._parameters = Parameters({})
        self._owners: dict[Address, torch.Tensor | None] = {}  # the memory of modules and optimizers, and who fills it
        self._unclaimed: set[Address] = set()  # of the optimizers
        self._refilled: set[int] = set()

    def into(self, state: MutableMapping[Any, Any], saved: Saved) -> None:
        self._parameters = Parameters(state)
        views = [self._parameters.view(module) for _, module in find(state, nn.Module)]
        in_modules = {address(t) for view in views for t in view.state.values() if has_data(t)}
        held = [t for _, optimizer in find(state, torch.optim.Optimizer) for t in state_of(optimizer)]
        self._unclaimed = {address(t) for t in held if has_data(t) and t.ndim} - in_modules
        self._owners = dict.fromkeys(in_modules | self._unclaimed)
        if state:
            self._container(state, saved)
        self._finish()

    def value(self, saved: Saved) -> Any:
        value = self._build(saved, None)
        self._finish()
        return value

    def _finish(self) -> None:
        for reads, load in self._trials:
            self._reader.execute(reads)
            load()
        self._reader.execute(self._reads)
        for action in self._afterwards:
            action()

    def _fill(self, node: Any, saved: Saved) -> Any:
        """What stands in the node's place afterwards: the node itself, if it is filled in place."""
        if isinstance(node, Replicated):
            self._afterwards.append(partial(setattr, node, "value", self._fill(node.value, saved)))
        elif isinstance(node, torch.Tensor):
            self._tensor(node := self._unaliased(node), saved)
        elif isinstance(node, nn.Module):
            self._module(node, saved)
        elif isinstance(node, torch.optim.Optimizer) and saved.has("param_groups"):
            self._optimizer(node, saved)
        elif stateful(node):
            self._stateful(node, saved)
        elif has_objects(node):
            return self._container(node, saved)
        else:
            value = self._build(saved, node)
            if not refill(node, value, self._afterwards, self._refilled):
                return value
        return node

    def _unaliased(self, tensor: torch.Tensor) -> torch.Tensor:
        """An entry that begins as `model.state_dict()`, for the best weights so far, must not overwrite the model."""
        if has_data(tensor) and self._owners.get(address(tensor), tensor) is not tensor:
            return tensor if isinstance(tensor, nn.Parameter) else torch.empty_like(tensor)
        return tensor

    def _stateful(self, node: Any, saved: Saved) -> None:
        """Its tensors may have grown. Only the object knows whether that is right, so then it is asked first."""
        outer, first, resized = self._resized, len(self._reads), list[str]()
        self._resized = resized
        loaded = self._build(saved, node.state_dict())
        self._resized = outer

        def trial() -> None:
            try:
                node.load_state_dict(loaded)
            except (RuntimeError, ValueError, AssertionError) as error:
                raise StateError(
                    f"cannot load {self._reader.name}: {resized[0]}, and {saved.path} says: {error}"
                ) from None

        if resized:
            self._trials.append((self._reads[first:], trial))
            del self._reads[first:]
        else:
            self._afterwards.append(partial(node.load_state_dict, loaded))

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
        extra = [key for key in self._due(saved) if key not in keys and not self._skipped(saved, key)]
        if missing or extra:
            sides = {"the state, but not in the checkpoint": missing, "the checkpoint, but not in the state": extra}
            told = [f"in {side}: {listed([saved.path_of(k) for k in found])}" for side, found in sides.items() if found]
            raise self._mismatch(f"{'; '.join(told)}. To leave keys out, use load(state, skip=[...])")
        return wanted

    def _due(self, saved: Saved) -> list[Any]:
        return saved.due_names() if self._strict else []

    def _skipped(self, saved: Saved, key: Any) -> bool:
        return bool(self._skip) and saved.path_of(key) in self._skip

    def _tensor(self, tensor: torch.Tensor, saved: Saved) -> None:
        if saved.tag != "tensor":
            raise self._mismatch(f"{saved.path} is a tensor in the state, but not in the checkpoint")
        item = self._reader.describe(saved.path)
        if item.shape != tuple(tensor.shape):
            raise self._mismatch(self._other_shape(tensor, saved))
        cast = self._casts and tensor.is_floating_point() and values.dtype_of(item.dtype).is_floating_point
        if item.dtype != (dtype := values.dtype_name(tensor.dtype)) and not cast:
            raise self._mismatch(f"{saved.path} is {item.dtype} in the checkpoint, but {dtype} in the state")
        if (box := shards.box_of(tensor, saved.path)) and (target := shards.local(tensor).detach()).numel():
            self._reads += self._reader.reads(saved.path, box, target)

    def _other_shape(self, tensor: torch.Tensor, saved: Saved) -> str:
        """How a tensor's shape differs from the saved one, if it does."""
        if saved.tag != "tensor" or (shape := self._reader.describe(saved.path).shape) == tuple(tensor.shape):
            return ""
        return f"{saved.path} has shape {list(shape)} in the checkpoint, but {list(tensor.shape)} in the state"

    def _build(self, saved: Saved, like: Any) -> Any:
        """The saved value, in its own structure. Where `like` has a tensor in the same place, that is used."""
        tag = saved.tag
        if tag == "tensor" and isinstance(like, torch.Tensor) and like.numel():
            sharded = isinstance(like, shards.dtensor_class())
            if self._resized is None or sharded or not (differs := self._other_shape(like, saved)):
                self._tensor(like := self._unaliased(like), saved)
                return like
            self._resized.append(differs)
        if tag in ("tensor", "ndarray"):
            item = self._reader.describe(saved.path)
            device = like.device if isinstance(like, torch.Tensor) and tag == "tensor" else "cpu"
            tensor = torch.empty(item.shape, dtype=values.dtype_of(item.dtype), device=device)
            if tensor.numel():
                self._reads += self._reader.reads(saved.path, shards.Box.whole(item.shape), tensor)
            return tensor if tag == "tensor" else tensor.numpy()
        if stateful(like):
            return self._fill(like, saved)
        if index.children(saved.node) is None or tag in ("set", "frozenset"):
            decode = partial(values.decode, path=saved.path, allow_pickle=self._allow_pickle)
            return index.value(saved.leaf(), decode)
        known = like if isinstance(like, Mapping) else dict(enumerate(like)) if isinstance(like, list | tuple) else {}
        built, factory = {}, like.default_factory if isinstance(like, defaultdict) else None
        for key in saved.names():
            if not self._skipped(saved, key):
                built[key] = self._build(saved.child(key), known.get(key) if key in known or not factory else factory())
            elif key in known:
                built[key] = known[key]
        return defaultdict(factory, built) if factory and tag == "dict" else index.container(saved.node, built)

    def _module(self, module: nn.Module, saved: Saved) -> None:
        view = self._parameters.view(module)
        keys = dict(zip(view.names, view.state, strict=True))
        state: Any = view.state.copy()
        if hasattr(view.state, "_metadata"):
            state._metadata = view.state._metadata
        for name in self._match(keys, saved):
            current, child = state[keys[name]], saved.child(name)
            plain = (
                isinstance(current, torch.Tensor)
                and not name.endswith("_extra_state")
                and not nn.parameter.is_lazy(current)
            )
            if plain and not (self._other_shape(current, child) and resizes_itself(module, keys[name])):
                self._tensor(current, child)
            else:
                state[keys[name]] = self._build(saved.child(name), None)
        # The tensors are in place by then. This runs the module's hooks, and sets its extra state.
        self._afterwards.append(partial(module.load_state_dict, state))

    def _optimizer(self, optimizer: torch.optim.Optimizer, saved: Saved) -> None:
        """A fresh optimizer has no state to load into, so its tensors are made here, like its parameters."""
        named = self._parameters.of(optimizer)
        entries = saved.child("state")
        known = {name for _, name, _ in named}
        if extra := [entries.path_of(name) for name in self._due(entries) if name not in known]:
            if extra := [path for path in extra if path not in self._skip]:
                raise self._mismatch(f"in the checkpoint, but not among the optimizer's parameters: {listed(extra)}")
        # A parameter that this rank had before, but without state, has none now: it never had a gradient.
        own = set(entries.due_names())
        groups = () if saved.path in self._reader.partitioned else saved.own("param_groups") or ()
        had = {name for group in groups for name in group.get("params", ())}
        inner = local_optimizer(optimizer)
        mine = {id(parameter) for group in inner.param_groups for parameter in group["params"]}
        state = {}
        for position, (parameter, name, _) in enumerate(named):
            if id(parameter) not in mine:
                continue
            if self._skipped(saved, "state") or self._skipped(entries, name):
                if parameter in inner.state:
                    state[position] = inner.state[parameter]
            elif name in own or (name not in had and entries.has(name)):
                entry, live = entries.child(name), inner.state.get(parameter, {})
                like = {key: self._like(parameter, live.get(key), entry.child(key)) for key in entry.names()}
                state[position] = self._build(entry, like)
        rest = {
            key: self._build(saved.child(key), None) for key in saved.names() if key not in ("state", "param_groups")
        }
        loaded = {**rest, "state": state, "param_groups": self._groups(optimizer, saved)}
        self._afterwards.append(partial(load_optimizer, optimizer, [parameter for parameter, _, _ in named], loaded))

    def _like(self, parameter: Any, live: Any, saved: Saved) -> torch.Tensor | None:
        if saved.tag != "tensor" or not (item := self._reader.describe(saved.path)).shape:
            return None
        dtype = values.dtype_of(item.dtype)
        if has_data(live) and (live.shape, live.dtype) == (item.shape, dtype) and address(live) in self._unclaimed:
            self._unclaimed.remove(where := address(live))  # only once, as entries may begin as one tensor
            self._owners[where] = live.detach()
            return self._owners[where]
        for model in (parameter, live):
            if has_data(model) and tuple(model.shape) == item.shape:
                return torch.empty_like(model, dtype=dtype)
        if isinstance(parameter, shards.dtensor_class()) and item.role == "part":  # as Adafactor's row statistics
            return parameter.new_empty(item.shape, dtype=dtype)  # type: ignore[no-any-return]
        return None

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
        return StateError(f"cannot load {self._reader.name}: {what}. Nothing was changed")


def listed(paths: Sequence[str]) -> str:
    return ", ".join(paths[:_NAMED]) + (f" and {len(paths) - _NAMED} more" if len(paths) > _NAMED else "")
