"""Plain values to the tagged JSON of a rank's index, and back. Nothing here runs a checkpoint's code."""

import base64
import pickle
from collections.abc import Callable
from functools import cache
from pathlib import PosixPath
from typing import Any

import numpy as np
import torch

from slurmflash.errors import StateError
from slurmflash.snapshot.format.index import TAG


class Serialized(bytes):
    """The output of `torch.save`. Stock DCP is given it as it is, and so loads the object in it."""


def _text(data: bytes | bytearray) -> str:
    return base64.b64encode(data).decode()


_ENCODERS: dict[type, tuple[str, Callable[[Any], Any]]] = {
    bytes: ("bytes", _text),
    Serialized: ("serialized", _text),
    bytearray: ("bytearray", _text),
    complex: ("complex", lambda value: [value.real, value.imag]),
    PosixPath: ("path", str),
    range: ("range", lambda value: [value.start, value.stop, value.step]),
    torch.dtype: ("dtype", lambda value: dtype_name(value)),
    torch.device: ("device", str),
    torch.Size: ("size", list),
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@cache
def dtype_of(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise StateError(f"the checkpoint has a tensor of type {name}, which torch {torch.__version__} lacks")
    return dtype


def encode(value: Any, path: str, allow_pickle: bool) -> dict[str, Any]:
    if type(value) in _ENCODERS:
        tag, convert = _ENCODERS[type(value)]
        return {TAG: tag, "v": convert(value)}
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.dtype.itemsize <= 8:
        return {TAG: "number", "v": [value.dtype.name, value.item()]}
    kind = f"{type(value).__module__}.{type(value).__qualname__}"
    if not allow_pickle:
        raise StateError(
            f"cannot save {path}, a {kind}: use plain values and tensors, give it state_dict and "
            "load_state_dict, or pass Checkpointer(allow_pickle=True)"
        )
    try:
        return {TAG: "pickle", "v": _text(pickle.dumps(value))}
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise StateError(f"cannot save {path}, a {kind}: {error}") from None


def decode(tag: str, payload: Any, path: str, allow_pickle: bool) -> Any:
    match tag:
        case "dtype":
            return dtype_of(payload)
        case "device":
            return torch.device(payload)
        case "size":
            return torch.Size(payload)
        case "number":
            return np.dtype(payload[0]).type(payload[1])
        case "pickle" if allow_pickle:
            return pickle.loads(base64.b64decode(payload))
        case "pickle":
            raise StateError(
                f"{path} is pickled, and loading it runs code from the checkpoint; if you trust that, "
                "pass Checkpointer(allow_pickle=True)"
            )
    raise StateError(f"{path} is of a kind that this slurmflash does not know: {tag!r}")
