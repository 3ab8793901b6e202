"""Notices when a load overrides a hyperparameter that the script has changed, and lets the script keep the new one.

A saved value cannot tell, as a schedule moves it. So each snapshot also records the values that the script had set.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.lr_scheduler import LRScheduler

from slurmflash.errors import UsageError

Values = dict[str, Any]  # by "key of the optimizer/number of the group/name"
_KEY = "hyperparameters"
_DERIVED = ("params", "param_names", "initial_lr")


class _Changed(NamedTuple):
    optimizer: str
    group: int
    name: str
    old: Any
    new: Any


class Hyperparameters:
    def __init__(self) -> None:
        self.recorded: dict[str, Values] = {}  # for a snapshot's index: the values from which the present ones derive
        self._wanted: Values | None = None
        self._keep: Collection[str] = ()

    def note(self, state: object, keep: Collection[str]) -> None:
        """Before a load. The first sees what the script has set."""
        if not self._wanted and isinstance(state, Mapping) and (wanted := _as_set(state)):
            self._wanted, self.recorded = wanted, {_KEY: wanted}
        if unknown := sorted(set(keep) - (known := {place.rpartition("/")[2] for place in self._wanted or ()})):
            raise UsageError(f"cannot keep {unknown[0]!r}: the optimizers have {', '.join(sorted(known)) or 'nothing'}")
        self._keep = keep

    def settle(self, state: Mapping[Any, Any], index: Mapping[str, Any]) -> str:
        """After a load from the snapshot with that index. Returns a warning, if it has overridden the script."""
        wanted, loaded, ignored = self._wanted or {}, _as_set(state), {}
        saved = index.get(_KEY) or {place: loaded[place] for place in loaded if place.rpartition("/")[2] in self._keep}
        for place in sorted(saved.keys() & wanted.keys() & loaded.keys()):
            optimizer, group, name = place.rsplit("/", 2)
            change = _Changed(optimizer, int(group), name, saved[place], wanted[place])
            if change.old != change.new and loaded[place] != change.new:
                if name in self._keep:
                    _apply(state, change)
                else:
                    ignored[place] = change
        self.recorded = {_KEY: wanted | {place: change.old for place, change in ignored.items()}} if wanted else {}
        first = dict(sorted({change.name: change for change in reversed(ignored.values())}.items()))
        said = ", ".join(f"{name}={change.new} with {change.old}" for name, change in first.items())
        return said and f"the checkpoint overrides the script's {said}; to keep it, use load(state, keep={[*first]})"


def _as_set(state: Mapping[Any, Any]) -> Values:
    """Of the optimizers at the top of a state. A rate is the one that its schedule scales."""
    found = {}
    for key, optimizer in state.items():
        for number, group in enumerate(optimizer.param_groups if isinstance(optimizer, torch.optim.Optimizer) else ()):
            for name in group.keys() - _DERIVED:
                value = group.get("initial_lr", group[name]) if name == "lr" else group[name]
                parts = value if isinstance(value, tuple | list) else [value]
                if parts and all(type(part) in (int, float) for part in parts):
                    found[f"{key}/{number}/{name}"] = list(value) if parts is value else value
    return found


def _apply(state: Mapping[Any, Any], change: _Changed) -> None:
    """A rate is scaled, so that its schedule goes on from where it was."""
    optimizer = next(value for key, value in state.items() if str(key) == change.optimizer)
    group = optimizer.param_groups[change.group]
    if change.name != "lr":
        group[change.name] = tuple(change.new) if isinstance(change.new, list) else change.new
        return
    group["lr"] = group["lr"] / change.old * change.new if change.old else change.new
    if "initial_lr" in group:
        group["initial_lr"] = change.new
    schedulers = [each for each in state.values() if isinstance(each, LRScheduler) and each.optimizer is optimizer]
    for scheduler in schedulers:
        schedulers += getattr(scheduler, "_schedulers", ())  # of one that chains others
        if hasattr(scheduler, "base_lrs"):
            scheduler.base_lrs[change.group] = change.new
        if hasattr(scheduler, "_last_lr"):
            scheduler._last_lr = [each["lr"] for each in optimizer.param_groups]
