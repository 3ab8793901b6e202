"""Lays a state's tensors out as files. It is built once, and kept while the state's structure is unchanged.

A replicated group is cut into the same files on every rank that has it, so any of them can stand in for
another. Each rank then copies only its share of those files.
"""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import xxhash

from slurmflash.ckpt.state import shards
from slurmflash.ckpt.state.objects import Ranks
from slurmflash.ckpt.state.shards import Box
from slurmflash.ckpt.state.values import dtype_name
from slurmflash.ckpt.state.walk import BUFFER, Walk
from slurmflash.errors import StateError
from slurmflash.snapshot.format import index, torchfile
from slurmflash.snapshot.format.model import File, aligned
from slurmflash.store.records import encode

_SMALLEST_FILE = 1 << 20
_PIECES_PER_FILE = 8  # a tensor is cut if it would take more than this share of a file


@dataclass(frozen=True)
class Piece:
    leaf: int  # its tensor's position in the walk
    key: str
    role: index.Role
    dtype: torch.dtype
    shape: tuple[int, ...]
    box: Box
    first_row: int | None = None  # in the local tensor, if this is only some of its rows

    @property
    def length(self) -> int:
        return math.prod(self.box.sizes) * self.dtype.itemsize


@dataclass(frozen=True)
class Framed:
    size: int
    starts: list[int]  # of each piece's raw bytes
    framing: list[tuple[int, bytes]]  # all other bytes, with their offsets


@dataclass
class Part:
    """One file."""

    name: str
    group: str
    rank: int
    pieces: list[Piece]

    @cached_property
    def framed(self) -> Framed:
        items, gaps, at, tail = [], [], 0, b""
        for piece in self.pieces:
            dtype, length = dtype_name(piece.dtype), piece.length
            before, after = torchfile.frame(dtype, piece.box.sizes, length)
            gap = tail + bytes(-(at + len(tail)) % 64) + before
            gaps.append((at, gap))
            at += len(gap)
            box = piece.box
            items.append(
                index.Item(
                    piece.key,
                    piece.role,
                    dtype,
                    piece.shape,
                    box.offsets,
                    box.sizes,
                    at,
                    length,
                    len(before),
                    len(after),
                )
            )
            at, tail = at + length, after
        table = encode(index.Table(items=tuple(items)))
        body = index.body_start(len(table))
        head = (index.LENGTH.pack(len(table)) + table).ljust(body, b"\0")
        framing = [(0, head), *((body + offset, gap) for offset, gap in [*gaps, (at, tail)])]
        return Framed(body + at + len(tail), [body + item.start for item in items], framing)


@dataclass(frozen=True)
class Arrangement:
    """The files that this rank copies, and where they lie in a slot."""

    token: str
    parts: list[Part]
    files: tuple[File, ...]
    offsets: tuple[int, ...]
    size: int
    leaves: list[int]  # for each piece of all parts
    cuts: list[tuple[int, int, int]]  # position in `leaves`, first row and rows, for pieces of a tensor


def signature(walk: Walk) -> tuple[Any, ...]:
    tensors, dtensor = walk.tensors, shards.dtensor_class()
    sharded = any(issubclass(kind, dtensor) for kind in set(map(type, tensors)))
    specs = [tensor._spec for tensor in tensors if isinstance(tensor, dtensor)] if sharded else []
    return walk.keys, [t.shape for t in tensors], [t.dtype for t in tensors], walk.replicas, walk.placed, specs


class Layout:
    def __init__(self, walk: Walk, rank: int, savers: Sequence[int]) -> None:
        self.signature = signature(walk)
        self.distributed = bool(self.signature[-1])
        self._rank = rank
        self._arranged: tuple[Mapping[str, Ranks], Arrangement] | None = None
        whole = [key for leaf, key in enumerate(walk.keys) if leaf not in walk.placed]
        if len(set(whole)) < len(whole):
            twice = Counter(whole).most_common(1)[0][0]
            raise StateError(f"two tensors of the state have the dotted key {twice}; rename one")

        own: list[Piece] = []
        shared: dict[tuple[str, Ranks], list[Piece]] = defaultdict(list)
        saving, among_savers = set(savers), {}
        for leaf, (key, tensor, ranks) in enumerate(zip(walk.keys, walk.tensors, walk.replicas, strict=True)):
            if (box := shards.box_of(tensor, key)) is None:
                continue
            if isinstance(tensor, shards.dtensor_class()):
                ranks = shards.mesh_replicas(tensor)
            role: index.Role = "own" if ranks is None else "buffer" if ranks == BUFFER else "part"
            if ranks not in among_savers:
                among_savers[ranks] = tuple(r for r in ranks or () if r in saving)
            piece = Piece(leaf, key, role, tensor.dtype, *walk.placed.get(leaf, (tuple(tensor.shape), box)))
            holders = among_savers[ranks]
            (shared[key.partition(".")[0], holders] if len(holders) > 1 else own).append(piece)

        self.own = [Part(f"rank-{rank}.distcp", f"rank-{rank}", rank, own)] if own else []
        self.shared: dict[str, list[Part]] = {}
        self.holders: dict[str, Ranks] = {}
        for (_, holders), pieces in shared.items():
            parts = _split(pieces, holders)
            self.shared[parts[0].group], self.holders[parts[0].group] = parts, holders
        self.shared_bytes = sum(piece.length for pieces in shared.values() for piece in pieces)
        self.groups = {parts[0].group: len(parts) for parts in [self.own, *self.shared.values()] if parts}

    def arrange(self, sharers: Mapping[str, Ranks]) -> Arrangement:
        if self._arranged and self._arranged[0] == sharers:
            return self._arranged[1]
        parts = list(self.own)
        for group, files in self.shared.items():
            ranks = sharers[group]
            # Which rank begins depends on the group alone, as ranks may have different groups.
            turn = int(group[-4:], 16) if len(files) % len(ranks) else 0
            parts += [part for j, part in enumerate(files) if ranks[(turn + j) % len(ranks)] == self._rank]
        offsets, size = [], 0
        for part in parts:
            offsets.append(size)
            size += aligned(part.framed.size)
        pieces = [piece for part in parts for piece in part.pieces]
        token = xxhash.xxh3_128()
        for part in parts:
            token.update(part.framed.framing[0][1])
        arrangement = Arrangement(
            token=token.hexdigest(),
            parts=parts,
            files=tuple(File(name=p.name, size=p.framed.size, group=p.group, rank=p.rank) for p in parts),
            offsets=tuple(offsets),
            size=size,
            leaves=[piece.leaf for piece in pieces],
            cuts=[(i, p.first_row, p.box.sizes[0]) for i, p in enumerate(pieces) if p.first_row is not None],
        )
        self._arranged = (sharers, arrangement)
        return arrangement


def _split(pieces: list[Piece], holders: Ranks) -> list[Part]:
    """Files of about equal size, at most one for each holder."""
    pieces = sorted(pieces, key=lambda piece: piece.key)
    described = repr([holders, [(p.key, dtype_name(p.dtype), p.shape, p.box) for p in pieces]])
    group = f"shared-{xxhash.xxh3_64_hexdigest(described.encode(errors='surrogatepass'))}"
    total = sum(piece.length for piece in pieces)
    count = max(1, min(len(holders), total // _SMALLEST_FILE))
    longest = max(total // (count * _PIECES_PER_FILE), _SMALLEST_FILE // 4) if count > 1 else total
    pieces = [cut for piece in pieces for cut in _cut(piece, longest)]
    files: list[list[Piece]] = [[] for _ in range(count)]
    loads = [(0, number) for number in range(count)]
    for piece in sorted(pieces, key=lambda piece: -piece.length):
        load, number = loads[0]
        files[number].append(piece)
        heapq.heapreplace(loads, (load + piece.length, number))
    files = [file for file in files if file]
    return [
        Part(f"{group}-{number}.distcp", group, holders[number * len(holders) // len(files)], file)
        for number, file in enumerate(files)
    ]


def _cut(piece: Piece, longest: int) -> list[Piece]:
    box = piece.box
    if piece.length <= longest or not box.sizes:
        return [piece]
    rows = max(1, longest // (piece.length // box.sizes[0]))
    return [
        Piece(
            piece.leaf,
            piece.key,
            piece.role,
            piece.dtype,
            piece.shape,
            Box((box.offsets[0] + row, *box.offsets[1:]), (min(rows, box.sizes[0] - row), *box.sizes[1:])),
            row,
        )
        for row in range(0, box.sizes[0], rows)
    ]
