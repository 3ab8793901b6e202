"""FSDP1's shards, under the names and shapes of the original parameters.

FSDP1 keeps the parameters of a unit in one flat tensor, of which each rank has a stretch. Its own state dicts gather
that. Here each rank's stretch is cut into boxes of the original tensors, so no rank talks to another.
"""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from slurmflash.ckpt.state.shards import Box, Boxes, Ranks

_HOOKS = ("_state_dict_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks")


@dataclass(frozen=True, eq=False)
class FlatShard:
    """This rank's stretch of one original parameter."""

    parameter: torch.Tensor  # what an optimizer is given: the unit's flat shard, or this stretch alone
    data: torch.Tensor  # has that parameter's values
    at: int  # where the stretch begins in there
    shape: tuple[int, ...]
    first: int  # and in the flattened original
    count: int
    ranks: Ranks  # that have the same

    def boxes(self, flat: torch.Tensor) -> Boxes:
        """Views of `data`, or of an optimizer's tensor of that shape."""
        parts, at, flat = [], self.at, flat.detach()
        for box in _boxes(self.shape, self.first, self.first + self.count):
            parts.append((box, flat[at : (at := at + math.prod(box.sizes))].view(box.sizes), self.ranks))
        return Boxes(self.shape, parts)


def _boxes(shape: tuple[int, ...], start: int, end: int) -> list[Box]:
    """Those that make up a stretch in row-major order: the rest of one row, whole rows, and the start of one."""
    if end - start == math.prod(shape):
        return [Box.whole(shape)]
    boxes, row = [], math.prod(shape[1:])
    while start < end:
        number, into = divmod(start, row)
        if not into and (rows := (end - start) // row):
            boxes.append(Box((number, *[0] * len(shape[1:])), (rows, *shape[1:])))
            start += rows * row
        else:
            inside = _boxes(shape[1:], into, min(row, into + end - start))
            boxes += [Box((number, *box.offsets), (1, *box.sizes)) for box in inside]
            start = min(end, (number + 1) * row)
    return boxes


def units(module: nn.Module) -> list[tuple[str, Any]]:
    """The FSDP1 wrappers in a module, with their paths. It is empty if they are combined with tensor parallelism."""
    wrapper: Any = getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", None)
    found = [(path, unit) for path, unit in module.named_modules() if isinstance(unit, wrapper)] if wrapper else []
    flats: list[Any] = [unit._flat_param for _, unit in found if unit._handle]
    return [] if any(each is not None for flat in flats for each in flat._param_extensions) else found


@contextlib.contextmanager
def ungathered(wrappers: Sequence[tuple[str, Any]]) -> Iterator[None]:
    """`state_dict` and `load_state_dict` without FSDP1's own hooks."""
    if not wrappers:
        yield
        return
    from torch.distributed.fsdp._runtime_utils import _lazy_init, _reshard

    kept = [(unit, name, getattr(unit, name)) for _, unit in wrappers for name in _HOOKS]
    for _, unit in wrappers:
        _lazy_init(unit, unit)  # among other things, it gives buffers their dtype
        if (handle := unit._handle) and handle.uses_sharded_strategy and not handle.needs_unshard():
            _reshard(unit, handle, True)  # a forward pass alone leaves gathered weights, which a load would miss
    try:
        for unit, name, hooks in kept:
            others = {n: h for n, h in hooks.items() if not getattr(h, "hook", h).__module__.startswith("torch.dist")}
            setattr(unit, name, type(hooks)(others))
        yield
    finally:
        for unit, name, hooks in kept:
            setattr(unit, name, hooks)


def shards_of(wrappers: Sequence[tuple[str, Any]]) -> dict[str, FlatShard]:
    """By the parameters' paths in the module."""
    found = {}
    for path, unit in wrappers:
        if not (handle := unit._handle):
            continue
        flat, prefix, own = handle.flat_param, f"{path}." if path else "", {}
        group = getattr(unit, "_inter_node_pg", None) if handle.uses_sharded_strategy else unit.process_group
        ranks = tuple(sorted(dist.get_process_group_ranks(group))) if group else (dist.get_rank(),)
        for number, (name, shape, info) in enumerate(
            zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True)
        ):
            at, first, count = info.offset_in_shard or 0, info.intra_param_start_idx or 0, info.numel_in_shard or 0
            parameter, data = flat, flat._local_shard
            if flat._params is not None:  # use_orig_params
                parameter, data, at = flat._params[number], data[at : at + count], 0
            shard = found[prefix + name] = FlatShard(parameter, data, at, tuple(shape), first, count, ranks)
            own[flat._param_infos[number][:2]] = shard
        for tied in flat._shared_param_infos:
            name = f"{tied.module_name}.{tied.param_name}".lstrip(".")
            found[prefix + name] = own[tied.prim_param_name, tied.prim_module]
    return found
