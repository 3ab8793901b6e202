"""Which box of a tensor this rank has, and which other ranks have the same one."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from slurmflash.errors import StateError

Ranks = tuple[int, ...]


@dataclass(frozen=True)
class Box:
    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @classmethod
    def whole(cls, shape: tuple[int, ...]) -> "Box":
        return cls((0,) * len(shape), shape)

    def overlap(self, other: "Box") -> "Box | None":
        starts = tuple(map(max, self.offsets, other.offsets))
        ends = [min(a + n, b + m) for a, n, b, m in zip(*vars(self).values(), *vars(other).values(), strict=True)]
        sizes = tuple(end - start for start, end in zip(starts, ends, strict=True))
        return Box(starts, sizes) if all(size > 0 for size in sizes) else None

    def cut(self, tensor: torch.Tensor, part: "Box") -> torch.Tensor:
        """The view of `part` in a tensor that holds this box."""
        for dim, (origin, start, size) in enumerate(zip(self.offsets, part.offsets, part.sizes, strict=True)):
            if size != self.sizes[dim]:
                tensor = tensor.narrow(dim, start - origin, size)
        return tensor


@dataclass(frozen=True)
class Boxes:
    """Stands in a state for a tensor that a framework shards by its own means."""

    shape: tuple[int, ...]
    parts: list[tuple[Box, torch.Tensor, Ranks]]  # by offset, each with all the ranks that save the same one


def dtensor_class() -> Any:
    """Importing it takes a second, and no state can hold one unless the script has done so."""
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())


def local(tensor: Any) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, dtensor_class()) else tensor  # type: ignore[no-any-return]


def box_of(tensor: Any, key: str) -> Box | None:
    """None if this rank is not in a DTensor's mesh."""
    if not isinstance(tensor, dtensor_class()):
        if tensor.layout != torch.strided or tensor.is_meta or tensor.is_quantized or tensor.is_nested:
            raise StateError(f"{key} is a nested, quantized or meta tensor, which is not supported")
        return Box.whole(tuple(tensor.shape))
    if any(placement.is_partial() for placement in tensor.placements):
        raise StateError(f"{key} is a Partial DTensor; redistribute it first")
    if tensor.device_mesh.get_coordinate() is None:
        return None
    chunks = tensor.__create_chunk_list__()
    if len(chunks) != 1 or chunks[0].sizes.numel() != local(tensor).numel():
        raise StateError(f"{key} has a shard that is not one box of the tensor: {tensor.placements}")
    return Box(tuple(chunks[0].offsets), tuple(local(tensor).shape))


def mesh_replicas(tensor: Any) -> Ranks:
    mesh = tensor.device_mesh
    where = zip(tensor.placements, mesh.get_coordinate(), strict=True)
    ranks = mesh.mesh[tuple(slice(None) if placement.is_replicate() else at for placement, at in where)]
    return tuple(sorted(ranks.flatten().tolist()))


storage_id: Callable[[torch.Tensor], int] = torch._C._storage_address  # type: ignore[attr-defined]
