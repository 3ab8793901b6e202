"""Loads a module. Its tensors are filled in place, unless code of the script's own takes part in loading them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from slurmflash.ckpt.load.aliases import has_data, writable
from slurmflash.ckpt.load.plan import LoadPlan
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.state import composite, fsdp1, shards
from slurmflash.ckpt.state.objects import ModuleView, name_in

Build = Callable[[Saved, Any], Any]  # gives the saved value as a new object; a tensor takes after the second argument


def load_module(plan: LoadPlan, module: nn.Module, saved: Saved, build: Build) -> None:
    view = plan.parameters.view(module)
    keys, custom = dict(zip(view.names, view.state, strict=True)), _custom_loaders(module)
    state: Any = view.own.copy()
    if hasattr(view.own, "_metadata"):
        state._metadata = view.own._metadata
    wanted, below = [name for name in keys if not plan.skipped(saved, name)], tuple(custom)
    extra = [name for name in plan.due(saved) if name not in keys]
    gained = {name: key for name in extra if plan.same_start and (key := _gained_key(module, name, custom))}
    plan.check_keys(saved, [n for n in wanted if not saved.has(n)], [name for name in extra if name not in gained])
    for name, key in [*((name, keys[name]) for name in wanted), *gained.items()]:
        current, child = view.state.get(key), saved.child(name)
        if isinstance(current, fsdp1.FlatShard):
            plan.fill_boxes(current.boxes(current.data), current.data.dtype, child)
        elif name in gained:
            state[key] = build(child, None)
            _rebind(plan, module, key, state[key])
        elif not isinstance(current, torch.Tensor) or name.endswith("_extra_state") or nn.parameter.is_lazy(current):
            state[key] = build(child, None)
        elif composite.flattens(type(shards.local(current))):
            _fill_subclass(plan, current, child)
        elif current.layout != torch.strided:
            state[key] = build(child, current)
        elif difference := plan.difference(child, current.shape, current.dtype):
            if isinstance(current, nn.Parameter) or child.tag != "tensor":
                raise plan.mismatch(difference)
            state[key] = build(child, current)
            if not ((plan.same_start and _rebind(plan, module, key, state[key])) or _resizes_itself(module, key)):
                raise plan.mismatch(difference)
        elif name.startswith(below):
            state[key] = build(child, current)
        elif has_data(current) and not writable(current) and _rebind(plan, module, key, new := build(child, current)):
            state[key] = new
        else:
            plan.fill(current, child)
    plan.actions.append(partial(_load_state_dict, module, view, state))


def _load_state_dict(module: nn.Module, view: ModuleView, state: Any) -> None:
    """This runs the module's hooks, sets its extra state, and copies what has not been filled in place."""
    with fsdp1.ungathered(view.units):
        module.load_state_dict(state)


def _fill_subclass(plan: LoadPlan, tensor: torch.Tensor, saved: Saved) -> None:
    local = shards.local(tensor)
    if saved.tag == "tensor" or not composite.flattens(type(local)):
        plan.fill(tensor, saved)
        return
    if local is not tensor:
        plan.check_shard(tensor, saved)
    parts = composite.inner(local)
    stored = [name for name in saved.names() if not name.startswith("__")]
    plan.check_keys(saved, [name for name in parts if name not in stored], [n for n in stored if n not in parts])
    for name, part in parts.items():
        _fill_subclass(plan, part, saved.child(name))


def _custom_loaders(module: nn.Module) -> dict[str, str]:
    """The submodules that load by other code than torch's: the prefix of their names, and that of their keys."""
    found = {} if _is_torchs(module.load_state_dict) else {"": ""}
    for path, each in module.named_modules():
        if not all(map(_is_torchs, [each._load_from_state_dict, *each._load_state_dict_pre_hooks.values()])):
            prefix = f"{path}.".lstrip(".").replace("_checkpoint_wrapped_module.", "")
            found[name_in(module, prefix)] = prefix
    return found


def _is_torchs(function: Any) -> bool:
    return str(getattr(getattr(function, "hook", function), "__module__", "")).startswith("torch.")


def _gained_key(module: nn.Module, name: str, custom: dict[str, str]) -> str | None:
    """The key for an entry that the module has gained in training: a buffer that began as None, or a loader's own."""
    for path, each in module.named_modules():
        for buffer in each._buffers:
            if name_in(module, key := f"{path}.{buffer}".lstrip(".")) == name:
                return key.replace("_checkpoint_wrapped_module.", "")
    return next((key + name.removeprefix(prefix) for prefix, key in custom.items() if name.startswith(prefix)), None)


def _owner(module: nn.Module, key: str) -> tuple[Any, str]:
    *path, name = key.split(".")
    owner: Any = module
    for part in path:
        owner = getattr(owner, part, None)
    while hasattr(owner, "_checkpoint_wrapped_module"):
        owner = owner._checkpoint_wrapped_module
    return owner, name


def _rebind(plan: LoadPlan, module: nn.Module, key: str, tensor: Any) -> bool:
    """Puts a new tensor in a buffer's place. False if the key is not a buffer's."""
    owner, name = _owner(module, key)
    if found := name in getattr(owner, "_buffers", ()):
        plan.actions.append(partial(setattr, owner, name, tensor))
    return found


def _resizes_itself(module: nn.Module, key: str) -> bool:
    """Whether the key's own module may take any shape, as a quantization observer does."""
    loader = getattr(type(_owner(module, key)[0]), "_load_from_state_dict", nn.Module._load_from_state_dict)
    return not loader.__module__.startswith("torch.nn.")
