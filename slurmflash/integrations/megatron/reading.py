"""Serves a snapshot through DCP's reader interface, so that Megatron's own loader reshards and checks it."""

import io
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from slurmflash.ckpt.load.reader import Read, SourceReader, Stored
from slurmflash.ckpt.state.shards import Box
from slurmflash.ckpt.state.values import dtype_of
from slurmflash.snapshot.format import index


@dataclass(frozen=True)
class Contents:
    """One rank finds this out for all, as it takes a look into every file."""

    tensors: dict[str, list[Stored]]
    objects: dict[str, int]  # the lowest rank that has each

    @classmethod
    def of(cls, reader: SourceReader) -> "Contents":
        objects: dict[str, int] = {}
        for rank in reversed(reader.source.about.ranks):
            objects |= {key: rank for key, node in reader.index_of(rank)["state"].items() if _is_object(node)}
        return cls(reader.pieces(), objects)


class SnapshotReader(StorageReader):
    def __init__(self, reader: SourceReader, contents: Contents) -> None:
        self._reader = reader
        self._objects = contents.objects
        self._pieces = {
            key: {stored.item.offsets: stored for stored in reversed(pieces) if stored.item.length}
            for key, pieces in contents.tensors.items()
        }
        described: dict[str, Any] = dict.fromkeys(contents.objects, dcp.BytesStorageMetadata())
        for key, (first, *_) in contents.tensors.items():
            boxes = [stored.box for stored in self._pieces[key].values()]
            chunks = [dcp.ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in boxes]
            properties = dcp.TensorProperties(dtype_of(first.item.dtype))
            described[key] = dcp.TensorStorageMetadata(properties, torch.Size(first.item.shape), chunks)
        self._metadata = dcp.Metadata(described)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        return self._metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        reads, filled = [], []
        for item in plan.items:
            key = item.storage_index.fqn
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(self._object(key)))
                continue
            stored = self._pieces[key][tuple(item.storage_index.offset or ())]
            offsets = tuple(a + b for a, b in zip(stored.item.offsets, item.storage_offsets, strict=True))
            target, dtype = planner.resolve_tensor(item).detach(), dtype_of(stored.item.dtype)
            landing = target if target.dtype == dtype else torch.empty(target.shape, dtype=dtype, device="cpu")
            reads.append(Read(stored, Box(offsets, tuple(item.lengths)), landing))
            filled.append((item, target, landing))
        self._reader.execute(reads)
        for item, target, landing in filled:
            planner.commit_tensor(item, target if landing is target else target.copy_(landing))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _object(self, key: str) -> bytes:
        reader = self._reader
        own = {} if reader.rank is None else reader.index_of(reader.rank)["state"]
        data: bytes = index.value(own.get(key) or reader.index_of(self._objects[key])["state"][key])
        return data

    def reset(self, checkpoint_id: str | os.PathLike[str] | None = None) -> None:
        pass

    def set_up_storage_reader(self, metadata: dcp.Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: str | os.PathLike[str]) -> bool:
        return False


def _is_object(node: Any) -> bool:
    return index.tag_of(node) == "serialized"
