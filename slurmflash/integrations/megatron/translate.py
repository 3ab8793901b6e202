"""Turns a sharded state dict into a state whose commit is in Megatron's `torch_dist` format.

A ShardedTensor becomes a box under its key, and a ShardedObject an item under its unique key. Replicas of a box share
the copying if they are known to each other, and otherwise it is left to the main one, as in Megatron.
"""

import dataclasses
import io
import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from megatron.core.dist_checkpointing import serialization, validation
from megatron.core.dist_checkpointing.core import CheckpointingConfig
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import ShardedObject, is_main_replica
from megatron.core.dist_checkpointing.state_dict_utils import save_preprocess
from megatron.core.dist_checkpointing.utils import force_all_tensors_to_non_fp8

from slurmflash.ckpt.state import documents
from slurmflash.ckpt.state.objects import Ranks
from slurmflash.ckpt.state.shards import Box, Boxes
from slurmflash.ckpt.state.values import Serialized
from slurmflash.errors import StateError, UsageError

CONFIG = "metadata.json"
Holders = Mapping[tuple[Any, ...], Ranks]


@dataclasses.dataclass(frozen=True)
class Split:
    sharded: Any
    common: dict[str, Any]  # the same on all ranks


def split(sharded_state: Any) -> Split:
    """The argument stays as it is."""
    if not isinstance(sharded_state, dict):
        raise StateError(f"the state must be a sharded state dict, not a {type(sharded_state).__name__}")
    copy = dict_list_map_outplace(lambda leaf: leaf, sharded_state)
    return Split(*save_preprocess(copy, validate_access_integrity=False))


def find_holders(parts: Split, savers: Collection[int]) -> Holders:
    """Which ranks have each of this rank's shards. It is a collective, and has Megatron check the sharding."""
    own, everyones = validation.determine_global_metadata(parts.sharded)
    validation.validate_sharding_integrity(everyones)
    for rank in sorted(set(range(len(everyones))).difference(savers)):
        if mains := [shard.key for shard in everyones[rank] if is_main_replica(shard.replica_id)]:
            raise UsageError(f"ranks={sorted(savers)} leaves out rank {rank}, which has its own shard of {mains[0]}")
    holders: dict[tuple[Any, ...], dict[int, None]] = {_identity(shard): {} for shard in own}
    for rank in sorted(savers):
        for shard in everyones[rank]:
            if (ranks := holders.get(_identity(shard))) is not None:
                ranks[rank] = None
    return {identity: tuple(ranks) for identity, ranks in holders.items()}


def state_of(parts: Split, holders: Holders, rank: int) -> dict[str, Any]:
    """Objects are small, and each rank keeps its own: a replica's generators may differ, whatever it declares."""
    objects: dict[str, list[Any]] = defaultdict(list)
    boxes: dict[tuple[str, tuple[int, ...]], dict[Box, tuple[Box, torch.Tensor, Ranks]]] = defaultdict(dict)
    for shard in nested_values(parts.sharded):
        if isinstance(shard, ShardedObject):
            objects[shard.unique_key] = [shard.data]
        elif ranks := holders.get(_identity(shard)) or ((rank,) if is_main_replica(shard.replica_id) else ()):
            data = _plain(shard)[(None,) * shard.prepend_axis_num] if shard.prepend_axis_num else _plain(shard)
            box = Box(tuple(shard.global_offset), tuple(data.shape))
            boxes[shard.key, tuple(shard.global_shape)].setdefault(box, (box, data, ranks))
    tensors = {
        key: Boxes(shape, sorted(found.values(), key=lambda part: part[0].offsets))
        for (key, shape), found in boxes.items()
    }
    return tensors | {key: _serialized(data) for key, data in objects.items()}


def common_of(parts: Split) -> tuple[dict[str, Any], dict[str, documents.Document]]:
    """What one rank adds to its state, and its files."""
    files = {CONFIG: documents.raw(json.dumps(dataclasses.asdict(CheckpointingConfig("torch_dist", 1))).encode())}
    if hasattr(serialization, "_legacy_common_state_exists"):  # such versions no longer write common.pt
        return {ShardedObject("common_state", None, (1,), (0,)).unique_key: _serialized([parts.common])}, files
    return {}, files | {"common.pt": documents.torch_file(parts.common)}


def _identity(shard: Any) -> tuple[Any, ...]:
    if isinstance(shard, ShardedObject):
        return (shard.unique_key,)
    return shard.key, tuple(shard.global_offset), tuple(shard.local_shape)


def _plain(shard: Any) -> torch.Tensor:
    if shard.data is None:
        raise StateError(f"cannot save {shard.key}: its ShardedTensor has no data")
    if type(shard.data) not in (torch.Tensor, torch.nn.Parameter):
        force_all_tensors_to_non_fp8([shard := dataclasses.replace(shard)])
    data: torch.Tensor = shard.data.detach()
    return data


def _serialized(value: Any) -> Serialized:
    torch.save(value, buffer := io.BytesIO())
    return Serialized(buffer.getvalue())
