"""Files in other libraries' formats, as framing around tensors that have not been copied yet.

So a file of `torch.save` or safetensors is put together in a slot, with the one copy that any save makes.
"""

import io
import json
import pickle
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from slurmflash.ckpt.memory import Mapped
from slurmflash.ckpt.state.values import dtype_name
from slurmflash.errors import StateError
from slurmflash.snapshot.format import torchfile
from slurmflash.snapshot.format.model import File, aligned

_SAFETENSORS = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float8_{kind}": f"F8_{kind.upper()}" for kind in ("e5m2", "e4m3fnuz", "e5m2fnuz")},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True)
class Document:
    size: int
    framing: list[tuple[int, bytes]]  # with their offsets
    tensors: list[tuple[int, torch.Tensor]]
    suffix: str = ""  # of its name in a snapshot


def raw(data: bytes) -> Document:
    return Document(len(data), [(0, data)], [])


def torch_file(value: Any, protocol: int = 2) -> Document:
    """What `torch.save` would write: like it, this takes each storage once, and whole."""
    storages: dict[int, tuple[str, torch.UntypedStorage]] = {}
    typed, untyped = torch.TypedStorage, torch.UntypedStorage

    class Pickler(pickle.Pickler):
        def persistent_id(self, node: Any) -> Any:
            if type(node) is typed:
                storage, kind, count = node._untyped_storage, getattr(torch, node._pickle_storage_type()), node._size()
            elif type(node) is untyped:
                storage, kind, count = node, untyped, node.nbytes()
            else:
                return None
            key, _ = storages.setdefault(storage._cdata, (str(len(storages)), storage))
            return "storage", kind, key, str(storage.device), count

    Pickler(pickled := io.BytesIO(), protocol).dump(value)
    data = [torch.empty(0, dtype=torch.uint8, device=s.device).set_(s) for _, s in storages.values()]
    storages.clear()  # the class is a reference cycle, which would keep a gathered model alive
    members = [(f"data/{key}", tensor.numel()) for key, tensor in enumerate(data)]
    between, starts = torchfile.archive([*torchfile.heading(pickled.getvalue()), *members])
    ends = [0, *(start + tensor.numel() for start, tensor in zip(starts, data, strict=True))]
    framing, tensors = list(zip(ends, between, strict=True)), list(zip(starts, data, strict=True))
    return Document(ends[-1] + len(between[-1]), framing, tensors, torchfile.TORCH)


def safetensors_head(
    tensors: Sequence[tuple[str, Any]], metadata: Mapping[str, str] | None, remedy: str = ""
) -> tuple[bytes, list[tuple[int, Any]]]:
    """Also gives each tensor with its offset in the file, in that order. They need only dtype, shape and nbytes."""
    header: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    placed, at = [], 0
    # The format has no padding, so the widest types go first.
    for key, tensor in sorted(tensors, key=lambda entry: (-entry[1].dtype.itemsize, entry[0])):
        if (dtype := _SAFETENSORS.get(dtype_name(tensor.dtype))) is None:
            raise StateError(f"{key} is {dtype_name(tensor.dtype)}, which safetensors lacks{remedy}")
        header[key] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [at, at + tensor.nbytes]}
        placed.append((at, tensor))
        at += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text = text.ljust(aligned(8 + len(text), 64) - 8)
    head = struct.pack("<Q", len(text)) + text
    return head, [(len(head) + start, tensor) for start, tensor in placed]


def safetensors_file(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> Document:
    head, placed = safetensors_head([(key, tensor.detach()) for key, tensor in tensors.items()], metadata)
    return Document(len(head) + sum(tensor.nbytes for _, tensor in placed), [(0, head)], placed)


class Placed:
    """One rank's documents, in a slot from `start` on."""

    def __init__(self, documents: Mapping[str, Document], rank: int, start: int) -> None:
        group = f"files-{rank}"
        self.groups = {group: len(documents)} if documents else {}
        self.files: list[File] = []
        self.offsets: list[int] = []
        self.tensors: list[torch.Tensor] = []
        self.end = start
        self._documents = list(documents.values())
        for number, (path, document) in enumerate(documents.items()):
            name = f"file-{rank}-{number}{document.suffix}"
            self.files.append(File(name=name, size=document.size, group=group, rank=rank, path=path))
            self.offsets.append(self.end)
            self.end += aligned(document.size)
            for _, tensor in document.tensors:
                if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
                    raise StateError(f"a tensor of {path} has no data, or has been freed since it was handed over")
                self.tensors.append(tensor)

    def frame(self, slot: Mapped) -> list[torch.Tensor]:
        """Writes all but the tensors, and returns the places for those."""
        views = []
        for base, document in zip(self.offsets, self._documents, strict=True):
            for offset, data in document.framing:
                slot.buffer[base + offset : base + offset + len(data)] = data
            views += [slot.tensor(base + offset, tensor.dtype, tensor.shape) for offset, tensor in document.tensors]
        return views
