"""Decides which entries of a state may be filled in place, where several begin as one object or share memory.

Entries that shared at the save share again, and those that did not are separated: the first to claim an object or a
stretch of memory fills it, and the others get new ones. Modules, optimizers and other objects claim before the rest.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import Any

import torch
from torch import nn

from slurmflash.ckpt.state import composite, shards
from slurmflash.ckpt.state.notes import Notes

_Extent = tuple[int, int, bool]  # its first byte, its end, and whether it has all bytes between them
_PLAIN = (torch.Tensor, nn.Parameter)


class Aliases:
    def __init__(self, notes: Notes) -> None:
        self._views = notes.get("views", {})
        # For each entry that shared with others, the first of them.
        self._first = {path: view[0] for path, view in self._views.items()}
        for path, first in notes.get("same", {}).items():
            self._first |= {path: first, first: first}
        self._members: dict[str, list[str]] = defaultdict(list)
        for path, first in self._first.items():
            self._members[first].append(path)
        self._claimed: dict[int, tuple[str, Any]] = {}  # by `id`
        self._extents: dict[int, list[tuple[Hashable, _Extent, torch.Tensor]]] = defaultdict(list)
        # What the entries that shared get, by their first:
        self._storages: dict[str, torch.UntypedStorage] = {}
        self._objects: dict[str, Any] = {}
        self._offered: dict[str, list[Any]] = defaultdict(list)  # the script's own, to choose from

    def __bool__(self) -> bool:
        return bool(self._first)

    def shared(self, path: str, beyond: str | None = None) -> bool:
        """Whether the entry shared with another; or with one outside the object `beyond`."""
        members = self._members.get(self._first.get(path, path), ())
        return any(beyond is None or not member.startswith(f"{beyond}.") for member in members)

    def claim(self, node: Any, path: str, *, force: bool = False, offer: bool = True) -> bool:
        """False if it is another entry's. If `offer`, the entries that shared with this one may get it too."""
        first = self._first.get(path, path)
        if isinstance(node, torch.Tensor) and has_data(local := shards.local(node)):
            view = self._views.get(path)
            alike = view is not None and view[3] == list(local.stride())
            owner = (first, local.storage_offset() - view[2]) if view and alike else path
            others, extent = self._extents[shards.storage_id(local)], _extent(local)
            free = force or not any(other != owner and _overlap(extent, its) for other, its, _ in others)
            if free:
                others.append((owner, extent, local))  # which keeps the storage's id from being used again
            if free and offer and view and owner == (first, 0) and local.untyped_storage().nbytes() == view[1]:
                self._storages.setdefault(first, local.untyped_storage())
            return free
        free = bool(self._claimed.setdefault(id(node), (first, node))[0] == first)
        if free and offer and path in self._first:
            self._offered[first].append(node)
        return free

    def close_offers(self) -> None:
        """After the claims. A storage is of no use to those that shared if another entry has a part of it."""
        for first, storage in [*self._storages.items()]:
            if any(owner != (first, 0) for owner, _, _ in self._extents[storage._cdata]):
                del self._storages[first]

    def is_as_saved(self, tensor: torch.Tensor, path: str) -> bool:
        """Whether it lies where it must, to share memory as the saved one did."""
        if (view := self._views.get(path)) is None:
            return True
        storage = self._storages.get(view[0])
        same = storage is not None and storage.data_ptr() == tensor.untyped_storage().data_ptr()
        return same and view[2:] == [tensor.storage_offset(), list(tensor.stride())]

    def offered(self, path: str) -> list[Any]:
        return self._offered.get(self._first.get(path, path), [])

    def settle(self, path: str, node: Any) -> None:
        """The entries that shared with this one get the same."""
        if path in self._first:
            self._objects.setdefault(self._first[path], node)

    def settled(self, path: str) -> Any:
        return self._objects.get(self._first.get(path, path))

    def view(self, path: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor | None:
        """A new tensor that shares memory as the saved one did."""
        if (view := self._views.get(path)) is None:
            return None
        first, size, offset, strides = view
        if len(strides) != len(shape) or 0 in shape or _repeats(shape, strides):
            return None
        if dtype.itemsize * (offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))) > size:
            return None
        if first not in self._storages:
            self._storages[first] = torch.empty(size, dtype=torch.uint8, device=device).untyped_storage()
        storage = self._storages[first]
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def has_data(value: Any) -> bool:
    """Whether it is a dense tensor with memory of its own."""
    if type(value) in _PLAIN:  # a load asks this several times of each tensor
        return value.layout is torch.strided and not (value.is_meta or value.is_nested) and value.numel() > 0
    if not isinstance(value, torch.Tensor) or nn.parameter.is_lazy(value) or value.layout != torch.strided:
        return False
    return not (value.is_meta or value.is_nested or composite.is_composite(shards.local(value))) and value.numel() > 0


def writable(tensor: torch.Tensor) -> bool:
    """Not if it was made by `expand`, or in inference mode."""
    frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return not frozen and not _repeats(tensor.shape, tensor.stride())


def _repeats(shape: Any, strides: Any) -> bool:
    return 0 in strides and any(size > 1 and not stride for size, stride in zip(shape, strides, strict=True))


def _overlap(*pair: _Extent) -> bool:
    """Two tensors with gaps, such as columns of one matrix, are taken to interleave unless they begin together."""
    (a, a_end, a_dense), (b, b_end, b_dense) = pair
    return a == b or (a < b_end and b < a_end and (a_dense or b_dense))


def _extent(tensor: torch.Tensor) -> _Extent:
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, True
    count = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + count * tensor.element_size(), count <= tensor.numel()
