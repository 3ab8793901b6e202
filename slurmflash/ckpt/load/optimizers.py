"""Loads an optimizer that was stored by parameter name. Groups are matched by their parameters."""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from slurmflash.ckpt.load.aliases import has_data, writable
from slurmflash.ckpt.load.modules import Build
from slurmflash.ckpt.load.plan import LoadPlan, listed
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.state import shards, values
from slurmflash.ckpt.state.fsdp1 import FlatShard
from slurmflash.ckpt.state.objects import local_optimizer, parameters_of
from slurmflash.snapshot.format import index


class OptimizerLoad:
    def __init__(self, plan: LoadPlan, optimizer: Optimizer, saved: Saved, build: Build) -> None:
        self._plan, self._optimizer, self._saved, self._build = plan, optimizer, saved, build
        self._inner = local_optimizer(optimizer)
        self._stored = saved.child("param_groups")
        self._own_groups = _groups_of([saved.own("param_groups")])
        self._groups: list[list[Any]] = [list(group["params"]) for group in optimizer.param_groups]
        if not plan.skipped(saved, "param_groups") and self._inner is optimizer and self._may_grow():
            self._grow()
        self._parameters = [parameter for group in self._groups for parameter in group]
        named = zip(self._parameters, plan.parameters.naming(self._parameters).names, strict=True)
        self._names = {id(parameter): plan.parameters.stored_as(parameter, name) for parameter, name in named}
        rest = [key for key in saved.names() if key not in ("state", "param_groups")]
        self._loaded = {key: build(saved.child(key), None) for key in rest} | {"state": self._state()}
        self.order: list[int] = []  # each group's place among the saved ones
        self._loaded["param_groups"] = self._options()
        plan.actions.append(self._apply)

    @cached_property
    def _all_groups(self) -> dict[Any, int]:
        return _groups_of(self._stored.everyones)

    def _group_of(self, name: str) -> int | None:
        return self._own_groups[name] if name in self._own_groups else self._all_groups.get(name)

    def _may_grow(self) -> bool:
        """Not if the script has been changed, as it may now leave those parameters out on purpose."""
        plan = self._plan
        return "objects" in plan.notes and (plan.strict if plan.same_start is None else plan.same_start)

    def _grow(self) -> None:
        """Adds the parameters and groups that the optimizer gained in training, if the state's modules have them."""
        parameters, held = self._plan.parameters, parameters_of(self._optimizer)
        named = zip(held, parameters.naming(held).names, strict=True)
        known = {each: parameter for parameter, name in named for each in parameters.stored_as(parameter, name)}
        if known.keys() >= (saved := self._own_groups or self._all_groups).keys():
            return
        place = {id(parameter): group for group in self._groups for parameter in group}
        others = defaultdict(list)
        for path, view in parameters.modules:
            trained = any(id(tensor) in place for tensor in view.tensors())
            for name, tensor in zip(view.names, view.tensors(), strict=True):
                if isinstance(tensor, nn.Parameter):
                    others[name].append((trained, tensor))
                    others[f"{path}.{name}"].append((True, tensor))
        groups = defaultdict(list)
        for name, number in saved.items():
            fitting = {id(p): p for trained, p in others[name] if trained} or {id(p): p for _, p in others[name]}
            if name in known or len(fitting) == 1:
                groups[number].append(known[name] if name in known else fitting.popitem()[1])
        for _, members in sorted(groups.items()):
            if (group := next((place[id(p)] for p in members if id(p) in place), None)) is None:
                self._groups.append(group := [])
            for parameter in members:
                if id(parameter) not in place:
                    place[id(parameter)] = group
                    group.append(parameter)

    def _state(self) -> dict[Any, Any]:
        plan, entries, live = self._plan, self._saved.child("state"), self._inner.state
        keeps_all = plan.skipped(self._saved, "state")
        known = {name for names in self._names.values() for name in names}
        unknown = [] if keeps_all else [n for n in entries.names() if n not in known and not plan.skipped(entries, n)]
        grouped = self._own_groups or (self._all_groups if unknown else {})
        state = {
            key: self._build(entries.child(key), live.get(key)) for key in unknown if grouped and key not in grouped
        }
        if extra := [entries.path_of(name) for name in plan.due(entries) if name in unknown and name not in state]:
            raise plan.mismatch(f"in the checkpoint, but not among the optimizer's parameters: {listed(extra)}")
        state |= {key: live[key] for key in live if type(key) is str and (keeps_all or plan.skipped(entries, key))}
        # A parameter that this rank had before, but without state, has none now: it never had a gradient.
        own = set(entries.due_names())
        had = () if self._saved.path in plan.reader.partitioned else self._own_groups
        mine = set(map(id, self._parameters if self._inner is self._optimizer else parameters_of(self._inner)))
        for position, parameter in enumerate(self._parameters):
            if id(parameter) not in mine:
                continue
            names = self._names[id(parameter)]
            found = {n: shard for n, shard in names.items() if n in own or (n not in had and entries.has(n))}
            if keeps_all or any(plan.skipped(entries, name) for name in names):
                state |= {position: live[parameter]} if parameter in live else {}
            elif found and (parameter.numel() or None in found.values()):
                state[position] = self._entry(parameter, [(entries.child(n), shard) for n, shard in found.items()])
        return state

    def _entry(self, parameter: Any, parts: list[tuple[Saved, FlatShard | None]]) -> Any:
        """Only one of FSDP1's flat parameters has several parts."""
        plan, live, entry = self._plan, self._inner.state.get(parameter), dict[Any, Any]()
        if parts[0][0].tag != "dict" or parts[0][0].is_composite:
            return self._build(parts[0][0], None)
        live = live if isinstance(live, dict) else {}
        for saved, shard in parts:
            for key in saved.names():
                child = saved.child(key)
                if plan.skipped(saved, key):
                    entry |= {key: live[key]} if key in live else {}
                elif shard and child.tag == "tensor" and key != "step" and self._shape(child) == shard.shape:
                    if key not in entry:
                        dtype = values.dtype_of(plan.reader.describe(child.path).dtype)
                        entry[key] = torch.zeros_like(shard.data, dtype=dtype)
                    plan.fill_boxes(shard.boxes(entry[key]), entry[key].dtype, child)
                elif key not in entry:
                    entry[key] = self._value(parameter, live.get(key), child)
        return entry

    def _shape(self, saved: Saved) -> tuple[int, ...]:
        return self._plan.reader.describe(saved.path).shape

    def _value(self, parameter: Any, live: Any, saved: Saved) -> Any:
        """A fresh optimizer has no state to load into, so its tensors take after its parameters."""
        plan = self._plan
        if saved.tag != "tensor":
            return self._build(saved, parameter if saved.is_composite else None)
        item = plan.reader.describe(saved.path)
        if has_data(live) and (live.shape, live.dtype) == (item.shape, values.dtype_of(item.dtype)):
            # Another `load_state_dict` than torch's may clear the tensors that it has.
            if type(self._inner).load_state_dict is Optimizer.load_state_dict and plan.may_fill(live, saved):
                plan.fill(live, saved)
                return live
        models = [model for model in (parameter, live) if has_data(model) and item.shape and model.shape == item.shape]
        if not models and item.shape and isinstance(parameter, shards.dtensor_class()) and item.role == "part":
            models = [parameter.new_empty(item.shape)]  # as Adafactor's row statistics
        return plan.new(saved, models[0] if models else None, cast=False)

    def _options(self) -> list[dict[str, Any]]:
        plan, stored, own = self._plan, self._stored, self._optimizer.param_groups
        keeps = plan.skipped(self._saved, "param_groups")
        if not keeps and len(stored.names()) != len(self._groups):
            counts = f"{len(stored.names())} groups in the checkpoint, but {len(own)} in the state"
            raise plan.mismatch(f"{stored.path} has {counts}")
        groups, count = [], 0
        for position, members in enumerate(self._groups):
            options = dict(own[position]) if position < len(own) else {}
            self.order.append(position if keeps else self._match(position, members))
            group, grew = stored.child(self.order[-1]), len(members) != len(options.get("params", ()))
            for key in [] if keeps else group.names():
                if key != "params" and (grew or key != "param_names") and not plan.skipped(group, key):
                    options[key] = self._build(group.child(key), options.get(key))
            groups.append(options | {"params": list(range(count, count := count + len(members)))})
        return groups

    def _match(self, position: int, members: list[Any]) -> int:
        """The saved group that had these parameters. If none is known by name, the one in the same position."""
        names = [name for parameter in members for name in self._names[id(parameter)]]
        found = {number: name for name in names if (number := self._group_of(name)) is not None}
        options = [{**(index.children(self._stored.child(number).node) or {})} for number in found]
        if any(one | _NO_NAMES != options[0] | _NO_NAMES for one in options):
            apart = f"{listed([*found.values()])} were in groups with different options"
            raise self._plan.mismatch(
                f"{apart}, and are now in one; to keep the present options, skip {self._stored.path}"
            )
        return position if position in found or not found else min(found)

    def _apply(self) -> None:
        optimizer, inner, loaded = self._optimizer, self._inner, self._loaded
        for position, (members, options) in enumerate(zip(self._groups, loaded["param_groups"], strict=True)):
            had = len(optimizer.param_groups[position]["params"]) if position < len(optimizer.param_groups) else 0
            for parameter in members[had:]:
                parameter.requires_grad_()  # as when the script added it
            if position == len(optimizer.param_groups):
                optimizer.add_param_group(options | {"params": members})
            else:
                optimizer.param_groups[position]["params"] += members[had:]
        if inner is not optimizer:
            positions = {id(parameter): position for position, parameter in enumerate(self._parameters)}
            for own, group in zip(inner.param_groups, loaded["param_groups"], strict=True):
                group["params"] = [positions[id(parameter)] for parameter in own["params"]]
        with addresses_kept([inner]):
            inner.load_state_dict(loaded)
            converted = self._plan.notes.get("converted", {}).get(self._saved.path, ())
            for position, entry in loaded["state"].items():
                if type(position) is int and (parameter := self._parameters[position]) in inner.state:
                    inner.state[parameter] = _uncast(inner.state[parameter], entry, ("step", *converted))
        if inner is not optimizer:
            for outer, own in zip(optimizer.param_groups, inner.param_groups, strict=True):
                outer.update({key: value for key, value in own.items() if key not in _NO_NAMES})


_NO_NAMES = dict.fromkeys(["params", "param_names"])


def _groups_of(trees: Iterable[Any]) -> dict[Any, int]:
    """Each parameter's group, from some ranks' `param_groups`."""
    found: dict[Any, int] = {}
    for tree in trees:
        for number, group in (index.children(tree) or {}).items():
            for name in (index.children(group) or {}).get("params", ()):
                found.setdefault(name, number)
    return found


def _uncast(live: Any, saved: Any, left: tuple[str, ...] = ()) -> Any:
    """torch's `load_state_dict` casts to the parameter's dtype, which rounds fp32 moments, and it garbles text."""
    if isinstance(live, torch.Tensor) and isinstance(saved, torch.Tensor):
        return live if live.dtype == saved.dtype else saved.to(live.device)
    if isinstance(live, dict) and isinstance(saved, dict):
        live.update({key: _uncast(live[key], saved[key]) for key in saved if key in live and key not in left})
    elif isinstance(live, list | tuple) and type(live) is type(saved) and len(live) == len(saved):
        if any(map(operator.is_not, each := list(map(_uncast, live, saved)), live)):
            return type(live)(each)
    return saved if isinstance(saved, str) else live


def _tensors(optimizer: Any) -> dict[tuple[Any, ...], tuple[dict[Any, Any], torch.Tensor]]:
    """Those of its groups and its state, each with the dict that has it."""
    state = getattr(optimizer, "state", {})
    holders = {("group", number): group for number, group in enumerate(getattr(optimizer, "param_groups", ()))}
    holders |= {("state", id(key)): entry for key, entry in state.items() if isinstance(entry, dict)}
    holders["all", 0] = {} if not isinstance(state, dict) else state
    return {
        (*where, key): (holder, value)
        for where, holder in holders.items()
        for key, value in holder.items()
        if isinstance(key, str) and has_data(value)
    }


@contextlib.contextmanager
def addresses_kept(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Moves loaded values into the tensors that were there before, as captured graphs refer to their memory."""
    before = [(optimizer, _tensors(optimizer)) for optimizer in optimizers]
    yield
    for optimizer, olds in before:
        weights = {shards.storage_id(shards.local(p)) for p in parameters_of(optimizer) if has_data(p)} if olds else ()
        moved: dict[int, torch.Tensor] = {}  # by the address that it was loaded at
        taken = set()
        for where, (holder, new) in _tensors(optimizer).items() if olds else ():
            if (old := olds.get(where, (None, new))[1]) is new or new.requires_grad or type(old) is not type(new):
                continue
            target, source = shards.local(old), shards.local(new)
            if (target.shape, target.dtype, target.device) != (source.shape, source.dtype, source.device):
                continue
            if source.untyped_storage().nbytes() > source.nbytes or shards.storage_id(target) in weights:
                continue  # it is a view of something else
            if source.data_ptr() in moved:
                old = moved[source.data_ptr()]
            elif target.data_ptr() in taken:  # groups begin with one `lr` tensor
                if source.ndim or not torch.equal(source, target):
                    continue
            elif writable(target):
                moved[source.data_ptr()] = old
                taken.add(target.data_ptr())
                target.detach().copy_(source)
            else:
                continue
            source.data = shards.local(old)  # for whoever else has been given it
            holder[where[-1]] = old
