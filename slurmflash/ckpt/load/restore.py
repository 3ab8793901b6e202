"""Fills a state from a snapshot.

The script's containers and tensors are filled in place, as it may have other names for them. An object with its own
`load_state_dict` is given new ones instead, as by `torch.load`, since it may clear those that it has.
"""

import copy
import functools
import re
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from slurmflash.ckpt.load import held
from slurmflash.ckpt.load.aliases import Aliases, has_data, writable
from slurmflash.ckpt.load.modules import load_module
from slurmflash.ckpt.load.optimizers import OptimizerLoad, addresses_kept
from slurmflash.ckpt.load.plan import LoadPlan, Tensors
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.state import composite, containers, shards, values
from slurmflash.ckpt.state.notes import Start
from slurmflash.ckpt.state.objects import Replicated, find, parameters_of, stateful
from slurmflash.errors import StateError
from slurmflash.snapshot.format import index

_PER_GROUP = re.compile(r"(lrs?|lambdas|momentums|values)$")  # the names of schedulers' lists with an item per group


@dataclass
class _Receiver:
    """An object whose `load_state_dict` is going to be given what is being built."""

    path: str
    sharded: Collection[int] = ()  # the storages of the DTensors in its modules and optimizers
    differences: list[str] = field(default_factory=list)
    copies: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # its tensors, and their stand-ins


class Restore:
    def __init__(
        self, reader: Tensors, skip: Collection[str], allow_pickle: bool, *, strict: bool = True, casts: bool = False
    ) -> None:
        """Unless `strict`, the checkpoint may have more than the state. `casts` admits other floating types."""
        self._plan = LoadPlan(reader, skip, strict=strict, casts=casts)
        self._allow_pickle = allow_pickle
        self._class_named = functools.cache(containers.class_named)
        self._state_dicts: dict[int, Any] = {}  # of the objects that load themselves
        self._trained: set[int] = set()  # the optimizers' parameters
        self._orders: dict[int, list[int]] = {}  # of each optimizer's groups among the saved ones
        self._visits = containers.Visits()

    def into(self, state: MutableMapping[Any, Any], saved: Saved, start: Start | None = None) -> None:
        plan = self._plan
        plan.aim_at(state, start)
        self._trained = {id(p) for _, optimizer in find(state, Optimizer) for p in parameters_of(optimizer)}
        loose = list(self._claim_for_objects(state, "", None))
        for path, node in sorted(loose, key=lambda pair: plan.aliases.shared(pair[0])) if plan.aliases else ():
            plan.aliases.claim(node, path)
        plan.aliases.close_offers()
        if state:
            parts = self._parts(state, saved, None, fixed=True)
            gone, changed = state.keys() - parts.keys(), {k: v for k, v in parts.items() if state.get(k, self) is not v}
            plan.actions += [partial(state.update, changed), *(partial(state.pop, key) for key in gone)]
        plan.run()

    def value(self, saved: Saved) -> Any:
        value = self._load(None, saved, None)
        self._plan.run()
        return value

    def _claim_for_objects(self, node: Any, path: str, owner: str | None) -> Iterator[tuple[str, Any]]:
        """Objects' own tensors and containers come first. Yields the others."""
        plan = self._plan
        below: Mapping[Any, Any] = {}
        if isinstance(node, Replicated):
            yield from self._claim_for_objects(node.value, path, owner)
        elif isinstance(node, nn.Module) or (isinstance(node, Optimizer) and self._is_named(node, path)):
            for name, tensor in held.by_name(node, plan.parameters):
                skipped = plan.skip and f"{path}.{name}.".startswith(tuple(f"{key}." for key in plan.skip))
                plan.aliases.claim(tensor, "" if skipped else f"{path}.{name}", force=True)
        elif stateful(node):
            if path not in plan.skip:
                yield from self._claim_for_objects(self._state_dict(node), path, path)
        elif isinstance(node, torch.Tensor | np.ndarray) or containers.container_of(node.__class__):
            below = containers.children(node)
            if path in plan.skip:
                plan.aliases.claim(node, "", force=True)
            elif owner is not None:
                plan.aliases.claim(node, path, force=True, offer=plan.aliases.shared(path, owner))
            elif not isinstance(node, tuple):
                yield path, node
        ordered = owner is not None or plan.aliases or plan.skip  # else tensors may as well claim when their turn comes
        passed = (int, float, str) if ordered else (int, float, str, torch.Tensor)
        for key, child in self._visits.enter(node, below) if below and path not in plan.skip else ():
            if type(child) not in passed:
                yield from self._claim_for_objects(child, f"{path}.{key}" if path else str(key), owner)

    def _state_dict(self, node: Any) -> Any:
        if id(node) not in self._state_dicts:
            self._state_dicts[id(node)] = (node, node.state_dict())
        return self._state_dicts[id(node)][1]

    def _is_named(self, optimizer: Optimizer, path: str) -> bool:
        return self._plan.notes.get("objects", {}).get(path) != "own" and hasattr(optimizer, "state")

    def _load(self, node: Any, saved: Saved, receiver: _Receiver | None, *, fixed: bool = True) -> Any:
        """What stands in the node's place afterwards: the node itself, if it is filled in place.

        If `fixed`, a tensor keeps its shape and a dict its tensors, unless they are known to have changed in training.
        """
        plan, tag = self._plan, saved.tag
        if isinstance(node, Replicated):
            plan.actions.append(partial(setattr, node, "value", self._load(node.value, saved, receiver)))
        elif saved.is_composite and not stateful(node):
            return self._loose_composite(node, saved, receiver)
        elif isinstance(node, torch.Tensor) or (tag == "tensor" and not stateful(node)):
            return self._tensor(node, saved, receiver, fixed and not plan.same_start)
        elif isinstance(node, nn.Module):
            load_module(plan, node, saved, partial(self._new, saved.path))
        elif isinstance(node, Optimizer) and self._is_named(node, saved.path) and _has_state_and_groups(saved):
            self._orders[id(node)] = OptimizerLoad(plan, node, saved, partial(self._new, saved.path)).order
        elif stateful(node):
            self._stateful(node, saved)
        else:
            return self._container(node, saved, receiver, fixed)
        return node

    def _new(self, path: str, saved: Saved, like: Any) -> Any:
        """For the `load_state_dict` of the module or optimizer at `path`."""
        if saved.tag == "tensor":
            return self._plan.new(saved, like)
        return self._composite(like, saved) if saved.is_composite else self._load(None, saved, _Receiver(path))

    def _tensor(self, node: Any, saved: Saved, receiver: _Receiver | None, fixed: bool) -> Any:
        plan, path = self._plan, saved.path
        if not isinstance(node, torch.Tensor):
            if fixed and not receiver and held.holds_objects(node):
                raise plan.mismatch(f"{path} is a tensor in the checkpoint, but not in the state")
            return self._reread(saved, partial(plan.new, saved), receiver)
        trained = id(node) in self._trained or (isinstance(node, nn.Parameter) and not receiver)
        if difference := plan.difference(saved, node.shape, node.dtype):
            if trained or (fixed and not receiver and node.numel()):
                raise plan.mismatch(difference)
            if receiver and saved.tag == "tensor" and node.numel():
                receiver.differences.append(difference)
            return plan.new(saved, node) if saved.tag == "tensor" else self._container(None, saved, receiver, False)
        if receiver and has_data(node) and shards.storage_id(shards.local(node)) in receiver.sharded:
            plan.fill(node, saved)  # there may be no room for a second copy, and torch's loaders clear nothing
            return node
        if trained or ((not receiver or plan.aliases.shared(path, receiver.path)) and plan.may_fill(node, saved)):
            self._reread(saved, partial(plan.fill, node, saved), receiver, trained)
            return node
        new = self._reread(saved, partial(plan.new, saved, node), receiver)
        if receiver and has_data(node) and writable(node) and plan.aliases.claim(node, path, offer=False):
            receiver.copies.append((node, new))
        return new

    def _reread(self, saved: Saved, read: Any, receiver: _Receiver | None, trained: bool = False) -> Any:
        """Memory that the script shares with an object is read again at the end, in case the object has cleared it."""
        plan, first = self._plan, len(self._plan.reads)
        value = read()
        if receiver and (trained or plan.aliases.shared(saved.path, receiver.path)):
            plan.last.append(partial(plan.reader.execute, plan.reads[first:]))
        return value

    def _loose_composite(self, node: Any, saved: Saved, receiver: _Receiver | None) -> Any:
        new = self._composite(node, saved)
        if self._plan.aliases.shared(saved.path):
            node = self._shared_object(node, saved, partial(held.takes, new=new))
        fill = partial(held.copy_composite, node, new) if held.takes(node, new) else None
        return self._placed(node, fill, lambda: new, saved, receiver)

    def _composite(self, like: Any, saved: Saved) -> Any:
        """It is read at once, as its constructor may look at the values."""
        plan, apart = self._plan, copy.copy(self)
        sharding = saved.child("__shard__").node.get("like") if "__shard__" in saved.node else None
        like = like if isinstance(like, torch.Tensor) else plan.module_tensor(sharding)
        if like is not None:
            plan.check_shard(like, saved)
        apart._plan = copy.copy(plan)
        vars(apart._plan).update(aliases=Aliases({}), first=[], reads=[], actions=[], last=[])
        parts = {name: apart._load(None, saved.child(name), None) for name in saved.names() if name != "__shard__"}
        apart._plan.run()
        tensor = composite.unflatten(parts)
        if not isinstance(like, shards.dtensor_class()):
            return tensor
        return type(like).from_local(tensor, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())

    def _stateful(self, node: Any, saved: Saved) -> None:
        """Its tensors may have grown. Only the object knows whether that is right, so then it is asked first."""
        plan = self._plan
        outer, plan.reads, plan.actions = (plan.reads, plan.actions), [], []
        receiver = _Receiver(saved.path, held.sharded_storages(node))
        own = self._state_dict(node)
        loaded = self._load(own, saved, receiver, fixed=False)
        (reads, actions), (plan.reads, plan.actions) = (plan.reads, plan.actions), outer

        def load() -> None:
            for action in actions:
                action()
            if order := self._orders.get(id(getattr(node, "optimizer", None))):
                _reorder(loaded, order)
            with addresses_kept(held.optimizers(node)), held.filled_if_ignored(node, receiver.copies):
                node.load_state_dict(loaded)

        def trial() -> None:
            plan.reader.execute(reads)
            try:
                load()
            except (RuntimeError, ValueError, AssertionError) as error:
                told = f"{receiver.differences[0]}, and {saved.path} says: {error}"
                raise StateError(f"cannot load {plan.reader.name}: {told}") from None

        if receiver.differences:
            plan.first.append(trial)
        else:
            plan.reads += reads
            plan.actions.append(load)

    def _container(self, node: Any, saved: Saved, receiver: _Receiver | None, fixed: bool) -> Any:
        plan, path, aliases = self._plan, saved.path, self._plan.aliases
        name = plan.notes.get("classes", {}).get(path)
        if not saved.tag and not name and type(node) in (int, float, str, bool, type(None)):
            return saved.leaf()
        if aliases.shared(path):
            node = self._shared_object(node, saved, partial(self._is_like, name=name, saved=saved))
        fixed = fixed and not receiver and not isinstance(node, deque) and held.holds_objects(node)
        fill: Any
        if saved.tag == "ndarray":
            value = plan.new(saved).numpy()
            fill = partial(np.copyto, node, value) if held.array_takes(node, value) else None
        elif index.children(saved.node) is None:
            if fixed and saved.tag != "pickle" and (not plan.same_start or held.holds_objects(node, tensors=False)):
                raise plan.mismatch(f"{path} holds tensors or objects in the state, but not in the checkpoint")
            value = index.value(saved.leaf(), partial(values.decode, path=path, allow_pickle=self._allow_pickle))
            value = self._made(node, name, value)
            fill = held.filler(node, value, keeps_options=not plan.same_options) if saved.tag == "pickle" else None
        else:
            return self._with_parts(node, name, saved, receiver, fixed)
        return self._placed(node, fill, lambda: value, saved, receiver)

    def _with_parts(self, node: Any, name: str | None, saved: Saved, receiver: _Receiver | None, fixed: bool) -> Any:
        container = containers.container_of(node.__class__)
        if container is None or not self._is_like(node, name, saved):
            if fixed and (not self._plan.same_start or held.holds_objects(node, tensors=False)):
                raise self._plan.mismatch(f"{saved.path} is another kind of container in the checkpoint")
            node, container, fixed = None, None, False
        if container and container.fill and container.opaque and self._plan.skips_below(saved):
            # What is skipped is found in a copy of its parts. With a receiver, the rest is made at once.
            found = self._parts(container.parts(node), saved, _Receiver(saved.path), fixed=False)
        else:
            found = self._parts(node, saved, receiver, fixed=fixed)
        parts = index.container(saved.node, found)
        if container and (not self._plan.same_options or (receiver and container.opaque)):  # `Start` sees none there
            parts = containers.with_own_options(node, parts)
        fill = partial(container.fill, node, parts) if container and container.fill else None
        if container and container.fill and container.opaque:
            try:
                container.fill(copy.deepcopy(node), parts)
            except (ValueError, TypeError, LookupError, RuntimeError, AttributeError) as error:
                raise self._plan.mismatch(f"{saved.path} does not take the saved state: {error}") from None
        elif container and not fill and not container.opaque and held.has_these(node, parts):
            return node
        return self._placed(node, fill, lambda: self._made(node, name, parts), saved, receiver)

    def _placed(self, node: Any, fill: Any, make: Any, saved: Saved, receiver: _Receiver | None) -> Any:
        """The node, to be filled; or else a new object."""
        plan, container = self._plan, containers.container_of(node.__class__)
        lent = not receiver or plan.aliases.shared(saved.path, receiver.path) or (container and container.opaque)
        if fill and lent and plan.aliases.claim(node, saved.path):
            plan.actions.append(fill)
            plan.last += [fill] if receiver else []  # in case that has cleared it
        elif (node := plan.aliases.settled(saved.path)) is None:
            node = make()
        plan.aliases.settle(saved.path, node)
        return node

    def _shared_object(self, node: Any, saved: Saved, suits: Callable[[Any], bool]) -> Any:
        """The object to fill for an entry that stood in several places: one of the script's own, if any suits."""
        plan, aliases = self._plan, self._plan.aliases
        if not plan.same_start and suits(node) and aliases.claim(node, saved.path, offer=False):
            return node  # the script may keep them apart now
        if (settled := aliases.settled(saved.path)) is not None:
            return settled
        return next(filter(suits, aliases.offered(saved.path)), node)

    def _is_like(self, node: Any, name: str | None, saved: Saved) -> bool:
        """Whether the node is of the saved class, or can take its place."""
        if (container := containers.container_of(node.__class__)) is None:
            return saved.tag == "ndarray" and isinstance(node, np.ndarray)
        if name == containers.class_name(node):
            return True
        if self._plan.same_start and not name:
            return type(node) in containers.BUILT_IN and type(node).__name__ == saved.tag
        mappings = isinstance(node, Mapping) and saved.tag in index.MAPPINGS and not container.opaque
        if name and (self._plan.same_start or not mappings):
            try:
                self._class_named(name)
                return False
            except StateError:  # it has been moved or renamed
                pass
        if container.opaque and not name and "objects" in self._plan.notes:
            return False
        parts = container.parts(node)
        if isinstance(parts, Mapping):
            return saved.tag in index.MAPPINGS
        return saved.tag == type(parts).__name__ or (saved.tag in ("list", "tuple") and held.holds_objects(node))

    def _made(self, like: Any, name: str | None, parts: Any) -> Any:
        if name:
            cls = type(like) if name == containers.class_name(like) else self._class_named(name)
            parts = containers.make(cls, name, parts)
        if isinstance(like, defaultdict) and type(parts) in (dict, defaultdict):
            return defaultdict(like.default_factory, parts)
        return parts

    def _parts(self, node: Any, saved: Saved, receiver: _Receiver | None, *, fixed: bool) -> dict[Any, Any]:
        """Those that the container has afterwards, by key or position."""
        plan, known = self._plan, containers.children(node)
        keyed, factory = saved.tag in index.MAPPINGS, node.default_factory if isinstance(node, defaultdict) else None
        if saved.tag in ("set", "frozenset"):
            saved.leaf()  # all ranks must agree, unless this one has its own
        keys = plan.keys(known, saved, makes=bool(factory)) if fixed else saved.names()
        parts: dict[Any, Any] = {}
        for key in keys:
            if plan.skipped(saved, key):
                parts |= {key: known[key]} if key in known else {}
            elif key in known:
                parts[key] = self._load(known[key], saved.child(key), receiver, fixed=fixed)
            elif factory:
                parts[key] = self._load(factory(), saved.child(key), receiver, fixed=False)
            else:
                plan.check_keys(saved, [], [key] if node is not None and plan.has_objects(saved.path_of(key)) else [])
                parts[key] = self._load(None, saved.child(key), receiver)
        return parts | {key: known[key] for key in known if keyed and plan.skipped(saved, key)}


def _has_state_and_groups(saved: Saved) -> bool:
    return saved.has("state") and saved.has("param_groups")


def _reorder(state: Any, order: list[int]) -> None:
    """A scheduler has lists with an item for each of its optimizer's groups, which may now be in another order."""
    for key, value in state.items() if isinstance(state, dict) and order != sorted(order) else ():
        if isinstance(value, list) and len(value) == len(order) and _PER_GROUP.search(str(key)):
            value[:] = [value[number] for number in order]
        elif isinstance(value, list):
            for inner in value:
                _reorder(inner, order)
