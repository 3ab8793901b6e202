"""Reads the files of a snapshot from the nearest memory, and finds the stored pieces of each tensor."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from slurmflash.ckpt import memory
from slurmflash.ckpt.memory import Mappings
from slurmflash.ckpt.state.notes import Notes, merged
from slurmflash.ckpt.state.shards import Box
from slurmflash.ckpt.state.values import dtype_of
from slurmflash.errors import DamagedError, StateError
from slurmflash.net.client import Client
from slurmflash.snapshot.format import index
from slurmflash.snapshot.format.model import Source
from slurmflash.snapshot.server.messages import DigestSource, LocateFiles, ReadSource

_RELAY_BYTES = 64 << 20


class Stored(NamedTuple):
    file: str
    start: int  # of the raw bytes, in the file
    item: index.Item

    @property
    def box(self) -> Box:
        return Box(self.item.offsets, self.item.sizes)


class Read(NamedTuple):
    """Fills `target` with the box `part` of a stored piece."""

    stored: Stored
    part: Box
    target: torch.Tensor


class SourceReader:
    def __init__(self, client: Client, source: Source, mappings: Mappings, timeout: float, rank: int | None):
        """`rank` is given if this rank saved a part of the snapshot, in a world of the same size."""
        self.source = source
        self.name = f"step {source.id.step}"
        self.rank = rank
        self.from_peer = False
        self._call = client.call
        self._timeout = timeout
        self._mappings = mappings
        self._places = self._call(LocateFiles(None), timeout)
        self._indexes: dict[int, dict[str, Any]] = {}
        self._tables: dict[str, list[Stored]] = {}
        self._own: dict[str, list[Stored]] | None = None
        self._all: dict[str, list[Stored]] | None = None
        self._digests: dict[str, dict[int, str]] = {}
        self._boxes: dict[str, Counter[Box]] = {}

    def index_of(self, rank: int) -> dict[str, Any]:
        if rank not in self._indexes:
            name = index.index_name(rank)
            data = bytes(self._bytes(name, 0, self.source.files[name].size))
            self._indexes[rank] = index.read_index(data, f"{name} of step {self.source.id.step}")
            self.from_peer |= rank == self.rank and self._foreign(name)
        return self._indexes[rank]

    @property
    def partitioned(self) -> Collection[str]:
        """The optimizers of whose state this rank saved only its share."""
        return () if self.rank is None else self.index_of(self.rank).get("partitioned", ())

    @cached_property
    def notes(self) -> Notes:
        ranks = self.source.about.ranks if self.rank is None else [self.rank]
        return merged(self.index_of(rank).get("notes", {}) for rank in ranks)

    def describe(self, key: str) -> index.Item:
        return (self._mine().get(key) or self._anyones(key))[0].item

    def reads(self, key: str, box: Box, target: torch.Tensor) -> list[Read]:
        """This rank's own pieces if they cover the box, else anyone's."""
        mine = self._mine().get(key, [])
        if len(mine) == 1 and (mine[0].item.sizes, mine[0].item.offsets) == (box.sizes, box.offsets):
            return [Read(mine[0], box, target)]
        for pieces in (mine, None):
            parts: dict[Box, Read] = {}
            for stored in self._agreed(key) if pieces is None else pieces:
                if part := box.overlap(stored.box):
                    parts.setdefault(part, Read(stored, part, box.cut(target, part)))
            if (covered := sum(math.prod(part.sizes) for part in parts)) == math.prod(box.sizes):
                return list(parts.values())
        if covered > math.prod(box.sizes):
            raise differs(key)
        raise StateError(f"the checkpoint has only a part of {key}: some ranks that held it did not save it")

    def execute(self, reads: list[Read]) -> None:
        wanted: dict[str, int] = defaultdict(int)
        for read in reads:
            wanted[read.stored.file] += read.target.nbytes
        self.from_peer |= any(map(self._foreign, wanted))
        # A file that is mostly needed comes to this node once, for all its ranks.
        whole = [n for n in wanted if n not in self._places and 2 * wanted[n] >= self.source.files[n].size]
        if whole:
            self._places |= self._call(LocateFiles(whole), self._timeout)
        for name in wanted.keys() & self._places.keys():
            place = self._places[name]
            if 2 * wanted[name] >= place.size:
                self._mappings[place.path].populate(place.offset, place.size)
        targets, sources = [], []
        for read in reads:
            stored = read.stored
            if found := self._places.get(stored.file):
                piece = self._mappings[found.path].tensor(
                    found.offset + stored.start, read.target.dtype, stored.item.sizes
                )
                targets.append(read.target)
                sources.append(piece if stored.item.sizes == read.part.sizes else stored.box.cut(piece, read.part))
            else:
                self._relay(read)
        memory.copy(targets, sources, memory.accelerators(targets))

    def whole(self, name: str) -> memoryview:
        """A file, brought to this node once for all its ranks."""
        if not self.source.files[name].size:
            return memoryview(b"")
        self.from_peer |= self._foreign(name)
        if name not in self._places:
            self._places |= self._call(LocateFiles([name]), self._timeout)
        place = self._places[name]
        self._mappings[place.path].populate(place.offset, place.size)
        return self._bytes(name, 0, place.size)

    def _foreign(self, name: str) -> bool:
        return self.source.origin == "memory" and (name not in self._places or self._places[name].fetched)

    def _relay(self, read: Read) -> None:
        """Copies from a peer's file only the rows that are needed, a few at a time."""
        stored, part, dtype = read.stored, read.part, read.target.dtype
        if not read.target.numel():
            return
        if not part.sizes:
            spans = [(0, stored.box)]
        else:
            first, row = stored.item.offsets[0], stored.item.length // stored.item.sizes[0]
            end, most = part.offsets[0] + part.sizes[0], max(1, _RELAY_BYTES // row)
            spans = [
                ((at - first) * row, Box((at, *stored.item.offsets[1:]), (min(most, end - at), *stored.item.sizes[1:])))
                for at in range(part.offsets[0], end, most)
            ]
        for skip, box in spans:
            data = self._bytes(stored.file, stored.start + skip, math.prod(box.sizes) * dtype.itemsize)
            rows = torch.frombuffer(data, dtype=dtype).view(box.sizes)
            if overlap := box.overlap(part):
                with torch.no_grad():
                    part.cut(read.target, overlap).copy_(box.cut(rows, overlap))

    def _bytes(self, name: str, start: int, length: int) -> memoryview:
        length = max(0, min(length, self.source.files[name].size - start))
        if place := self._places.get(name):
            return self._mappings[place.path].buffer[place.offset + start :][:length]
        data = memoryview(bytearray(length))
        self._call(ReadSource(name, start, length), self._timeout, data)
        return data

    def _table(self, name: str) -> list[Stored]:
        if name not in self._tables:
            where = f"{name} of step {self.source.id.step}"
            table, body = index.read_table(partial(self._bytes, name), where)
            for item in table.items:
                fits = len(item.shape) == len(item.offsets) == len(item.sizes)
                fits &= body + item.start + item.length <= self.source.files[name].size
                if not fits or item.length != math.prod(item.sizes) * dtype_of(item.dtype).itemsize:
                    raise DamagedError(f"{where} describes {item.key} wrongly")
            self._tables[name] = [Stored(name, body + item.start, item) for item in table.items]
        return self._tables[name]

    def _by_key(self, names: Iterable[str]) -> dict[str, list[Stored]]:
        found = defaultdict(list)
        for name in sorted(names, key=lambda name: self.source.files[name].precedence):
            for stored in self._table(name):
                found[stored.item.key].append(stored)
        return dict(found)

    def _mine(self) -> dict[str, list[Stored]]:
        if self._own is None:
            groups = {} if self.rank is None else self.index_of(self.rank)["files"]
            self._own = self._by_key(name for name, file in self.source.files.items() if file.group in groups)
        return self._own

    def pieces(self) -> dict[str, list[Stored]]:
        """Those of all ranks, by key, the lowest rank's first."""
        if self._all is None:
            self._all = self._by_key(name for name in self.source.files if name.endswith(".distcp"))
        return self._all

    def _anyones(self, key: str) -> list[Stored]:
        if key not in self.pieces():
            raise StateError(f"the checkpoint of step {self.source.id.step} has no data for {key}")
        return self.pieces()[key]

    def _agreed(self, key: str) -> list[Stored]:
        """The pieces that stand for all ranks."""
        pieces = self._anyones(key)
        if pieces[0].item.role == "part":
            # A box comes twice where, say, pipeline stages use one key for different tensors.
            by_box: dict[Box, Stored] = {}
            for stored in (stored for stored in pieces if stored.item.role == "part" and stored.item.length):
                first = by_box.setdefault(stored.box, stored)
                same = first is stored or self._digest(first) == self._digest(stored)
                if stored.item.shape != pieces[0].item.shape or not same:
                    raise differs(key)
            return list(by_box.values())
        if pieces[0].item.role == "own" and len(pieces) > 1:
            if len({(s.item.dtype, s.item.shape, self._digest(s)) for s in pieces}) > 1:
                raise differs(key)
        return pieces[:1]

    def _repeats(self, stored: Stored) -> bool:
        if (key := stored.item.key) not in self._boxes:
            self._boxes[key] = Counter(piece.box for piece in self.pieces()[key])
        return self._boxes[key][stored.box] > 1

    def _digest(self, stored: Stored) -> str:
        """One request for a file covers all in it that may have to be compared."""
        if stored.file not in self._digests:
            table = self._table(stored.file)
            spans = [(s.start, s.item.length) for s in table if s.item.role != "part" or self._repeats(s)]
            digests = self._call(DigestSource(stored.file, spans), self._timeout)
            self._digests[stored.file] = {start: digest for (start, _), digest in zip(spans, digests, strict=True)}
        return self._digests[stored.file].get(stored.start, "")


def differs(key: str) -> StateError:
    return StateError(
        f"{key} differs between the ranks that saved it, and this rank has no copy of its own, as after a "
        f"change of size. Leave it out with load(state, skip=[{key!r}]), or make it the same on all ranks"
    )
