"""Tensors that are made of dense ones: sparse tensors, and subclasses with `__tensor_flatten__`.

Each is stored as a dict of those, in which the key `KIND` has its layout or its class.
"""

from typing import Any

import torch

from slurmflash.ckpt.state.containers import class_name, class_named
from slurmflash.errors import StateError

KIND = "__tensor__"
_ROWS, _COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE = {
    "sparse_coo": ("_indices", "_values"),
    "sparse_csr": _ROWS,
    "sparse_bsr": _ROWS,
    "sparse_csc": _COLUMNS,
    "sparse_bsc": _COLUMNS,
}


def flattens(cls: type) -> bool:
    """torch's own subclasses, such as DTensor, are not stored this way."""
    return hasattr(cls, "__tensor_flatten__") and not cls.__module__.startswith(("torch.distributed.", "torch.nested."))


def is_composite(tensor: torch.Tensor) -> bool:
    return flattens(type(tensor)) or (tensor.layout is not torch.strided and _layout(tensor) in _SPARSE)


def inner(tensor: Any) -> dict[str, torch.Tensor]:
    if flattens(type(tensor)):
        return {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {name.lstrip("_"): getattr(tensor.detach(), name)() for name in _SPARSE[_layout(tensor)]}


def is_thin_wrapper(tensor: torch.Tensor) -> bool:
    """It only adds behaviour to one tensor of its own shape and dtype, as a weight for float8 training does."""
    forms = [(part.shape, part.dtype) for part in inner(tensor).values()]
    return forms == [(tensor.shape, tensor.dtype)]


def flatten(tensor: Any, *, context: bool) -> dict[str, Any]:
    """Without its `context`, a subclass can be loaded only into one that exists."""
    parts = {"__shape__": tuple(tensor.shape), **inner(tensor)}
    if flattens(type(tensor)):
        more = {"__context__": tensor.__tensor_flatten__()[1], "__stride__": tensor.stride()} if context else {}
        return {KIND: class_name(tensor), **parts, **more}
    return {KIND: _layout(tensor), **parts, "__coalesced__": tensor.is_sparse and tensor.is_coalesced()}


def unflatten(parts: dict[str, Any]) -> Any:
    """The indices of a sparse tensor are checked, so they must have been read."""
    kind, shape = parts[KIND], torch.Size(parts["__shape__"])
    dense = {name: part for name, part in parts.items() if not name.startswith("__")}
    if kind == "sparse_coo":
        return torch.sparse_coo_tensor(
            dense["indices"], dense["values"], shape, check_invariants=True, is_coalesced=parts["__coalesced__"]
        )
    if kind in _SPARSE:
        first, second, values = dense.values()
        layout = getattr(torch, kind)
        return torch.sparse_compressed_tensor(first, second, values, shape, layout=layout, check_invariants=True)
    if "__context__" not in parts:
        raise StateError(f"a {kind} of a module loads only into a module that has one")
    cls = class_named(kind, torch.Tensor)
    return cls.__tensor_unflatten__(dense, parts["__context__"], shape, parts["__stride__"])


def _layout(tensor: torch.Tensor) -> str:
    return str(tensor.layout).removeprefix("torch.")
