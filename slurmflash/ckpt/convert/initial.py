"""`init_from`: matches a checkpoint from elsewhere with the state, and hands it to `Restore`.

Such a checkpoint usually has only some of the state, often just the weights. So it fills the entries of the
state that it has, and leaves the others. Within an entry, all must match.
"""

from collections.abc import Collection, Mapping, MutableMapping
from typing import Any

import torch
from torch import nn

from slurmflash.ckpt.convert import formats
from slurmflash.ckpt.convert.outside import Lazy, map_leaves
from slurmflash.ckpt.load.plan import listed
from slurmflash.ckpt.load.restore import Restore
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.state import composite, values
from slurmflash.ckpt.state.fsdp1 import FlatShard
from slurmflash.ckpt.state.notes import Notes
from slurmflash.ckpt.state.objects import WRAPPED, Parameters, Replicated, parameters_of
from slurmflash.ckpt.state.shards import Box
from slurmflash.ckpt.state.walk import Walk
from slurmflash.errors import StateError
from slurmflash.snapshot.format import index


class _Tensors:
    """What `Restore` asks of a reader."""

    def __init__(self, name: str, tensors: Mapping[str, Lazy], notes: Notes) -> None:
        self.name = name
        self.notes = notes
        self.partitioned: Collection[str] = ()
        self._tensors = tensors

    def describe(self, key: str) -> index.Item:
        lazy = self._tensors[key]
        return index.Item(key, "part", values.dtype_name(lazy.dtype), lazy.shape, (), (), 0, 0, 0, 0)

    def reads(self, key: str, box: Box, target: torch.Tensor) -> list[Any]:
        self._tensors[key].parts(box)
        return [(self._tensors[key], box, target)]

    def execute(self, reads: list[Any]) -> None:
        for lazy, box, target in reads:
            lazy.read(box, target)


def init_from(
    state: MutableMapping[Any, Any], path: str, skip: Collection[str], *, strict: bool, retry_for: float, pickled: bool
) -> list[str]:
    """Returns the entries that it filled."""
    with formats.opened(path, retry_for, pickled) as found:
        entries = _entries(state, found, path)
        lazies = {}

        def stand_in(leaf: Any) -> Any:
            if not isinstance(leaf, Lazy):
                return leaf
            if leaf.array:
                return leaf.read().numpy()
            lazies[id(tensor := torch.empty(0, device="cpu"))] = leaf
            return tensor

        entries = {key: entry for key, entry in entries.items() if str(key) not in skip}
        walk = Walk(map_leaves(entries, stand_in), 1, pickled)
        tensors = {key: lazies.get(id(t)) or Lazy.of(key, t) for key, t in zip(walk.keys, walk.tensors, strict=True)}
        left = [str(key) for key in state if key not in entries]
        source = _Tensors(path, tensors, {"classes": walk.notes["classes"]})
        restore = Restore(source, {*skip, *left}, pickled, strict=strict, casts=True)
        restore.into(state, Saved("", walk.tree, lambda: [walk.tree]))
    return [str(key) for key in entries]


def _entries(state: Mapping[Any, Any], found: dict[Any, Any], path: str) -> dict[Any, Any]:
    nodes = {key: node.value if isinstance(node, Replicated) else node for key, node in state.items()}
    modules = [key for key, node in nodes.items() if isinstance(node, nn.Module)]
    parameters, entries = Parameters(state), {}
    flat = _flat(found)
    if len(modules) == 1:  # the file may be that module's own state dict, whose keys may begin with "model." too
        names = parameters.view(nodes[modules[0]]).names
        bare, below = _unwrapped(flat, names), _unwrapped(_below(flat, modules[0]), names)
        if sum(name in bare for name in names) > sum(name in below for name in names):
            return {modules[0]: _tied(bare, nodes[modules[0]], parameters)}
    for key, node in nodes.items():
        if isinstance(node, nn.Module) and (below := _below(flat, key)):
            entries[key] = _tied(_unwrapped(below, parameters.view(node).names), node, parameters)
        elif isinstance(node, torch.optim.Optimizer) and isinstance(found.get(key), Mapping):
            entries[key] = _by_name(found[key], parameters.naming(parameters_of(node)).names, f"{key} in {path}")
        elif key in found:
            entries[key] = found[key]
    if state and not entries:
        raise StateError(
            f"cannot load {path}: it has {listed([*map(str, found)])}, but the state has {listed([*map(str, state)])}"
        )
    return entries


def _flat(node: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, child in node.items():
        if isinstance(child, Mapping) and composite.KIND not in child and not str(key).endswith("_extra_state"):
            flat |= _flat(child, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = child
    return flat


def _below(flat: dict[str, Any], key: Any) -> dict[str, Any]:
    return {name.removeprefix(f"{key}."): leaf for name, leaf in flat.items() if name.startswith(f"{key}.")}


def _unwrapped(flat: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """Without the prefixes that DDP and `torch.compile` gave the keys."""
    known, unwrapped = set(names), {}
    for key, leaf in flat.items():
        plain = ".".join(part for part in key.split(".") if part not in WRAPPED)
        unwrapped[next((name for name in (plain, plain.removeprefix("module.")) if name in known), key)] = leaf
    return unwrapped


def _tied(flat: dict[str, Any], module: nn.Module, parameters: Parameters) -> dict[str, Any]:
    """safetensors keeps only one of the names of a tied weight."""
    view = parameters.view(module)
    named = list(zip(view.names, view.state.values(), strict=True))
    have = {id(t): flat[name] for name, t in named if name in flat and isinstance(t, torch.Tensor | FlatShard)}
    return {name: have[id(tensor)] for name, tensor in named if id(tensor) in have} | flat


def _by_name(saved: Mapping[str, Any], names: list[str], where: str) -> dict[str, Any]:
    """`Optimizer.state_dict` numbers the parameters in the optimizer's order."""
    if "param_groups" not in saved:
        raise StateError(f"{where} is not an optimizer's state dict; leave it out with skip=[...]")
    entries = saved.get("state", {})
    numbers = [str(number) for group in saved["param_groups"] for number in group.get("params", ())]
    if numbers != [str(number) for number in range(len(numbers))]:
        return {**saved, "state": entries}
    if len(numbers) != len(names):
        raise StateError(f"{where} has {len(numbers)} parameters, but the optimizer has {len(names)}")
    name_of = dict(zip(numbers, names, strict=True))
    return {**saved, "state": {name_of.get(str(number), number): entry for number, entry in entries.items()}}
