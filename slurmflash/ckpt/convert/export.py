"""Writes a commit as one file of `torch.save`, or of safetensors."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import torch

from slurmflash.ckpt.convert.outside import Lazy, map_leaves
from slurmflash.ckpt.state.documents import safetensors_head
from slurmflash.ckpt.state.shards import Box
from slurmflash.errors import UsageError

Advance = Callable[[int], object]
_BLOCK = 16 << 20


def select(state: Any, key: str) -> Any:
    """The part of a state under a dotted key."""
    rest = key
    while rest:
        below = _children(state)
        if not (fitting := [name for name in below if f"{rest}.".startswith(f"{name}.")]):
            raise UsageError(
                f"the checkpoint has no {key}; at that place it has {', '.join([*below][:10]) or 'a value'}"
            )
        name = max(fitting, key=len)
        state, rest = below[name], rest[len(name) + 1 :]
    return state


def tensors(node: Any, path: str = "") -> Iterator[tuple[str, Lazy]]:
    if isinstance(node, Lazy):
        yield path or node.key, node
    for name, child in _children(node).items():
        yield from tensors(child, f"{path}.{name}" if path else name)


def to_torch(state: Any, file: BinaryIO, advance: Advance) -> None:
    """Holds all of it in memory, as `torch.save` needs."""

    def read(leaf: Any) -> Any:
        if not isinstance(leaf, Lazy):
            return leaf
        tensor = leaf.read()
        advance(leaf.nbytes)
        return tensor

    torch.save(map_leaves(state, read), file)


def to_safetensors(state: Any, file: BinaryIO, advance: Advance) -> None:
    """Holds one block at a time. The format has no place for values that are not tensors."""
    head, placed = safetensors_head([*tensors(state)], {"format": "pt"}, "; export to a .pt file")
    file.write(head)
    for _, lazy in placed:
        for box in blocks(lazy.shape, _BLOCK // lazy.dtype.itemsize):
            block = lazy.read(box)
            file.write(block.view(-1).view(torch.uint8).numpy().data)
            advance(block.nbytes)


def blocks(shape: tuple[int, ...], most: int) -> Iterator[Box]:
    """Boxes of at most so many elements, which follow one another in row-major order."""
    if not shape or 0 in shape:
        yield from [] if shape else [Box((), ())]
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= most)
    inner = shape[dim + 1 :]
    rows = most // math.prod(inner)
    for *outer, row in itertools.product(*map(range, shape[:dim]), range(0, shape[dim], rows)):
        yield Box((*outer, row, *[0] * len(inner)), (*[1] * dim, min(rows, shape[dim] - row), *inner))


def _children(node: Any) -> dict[str, Any]:
    pairs = node.items() if isinstance(node, dict) else enumerate(node) if type(node) in (list, tuple, deque) else ()
    return {str(key): child for key, child in pairs}
