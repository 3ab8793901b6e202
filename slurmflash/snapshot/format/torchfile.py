"""Writes the bytes of `torch.save` and of pickled torch classes, without torch.

That spares each commit an import of torch. The forms are those that torch itself
writes, which it must go on reading. Tests read them back with stock torch.
"""

import pickle
import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

TORCH = ".pt"  # how the name of such a file ends in a snapshot
_ALIGNMENT = 64
_IN_EXTRA = 0xFFFFFFFF


@dataclass(frozen=True)
class Global:
    module: str
    name: str


@dataclass(frozen=True)
class Reduce:
    function: Global
    arguments: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Instance:
    kind: "Global | Pickled"
    state: Any


@dataclass(frozen=True)
class Pickled:
    """Opcodes that are used as they are."""

    data: bytes


@dataclass(frozen=True)
class _Persistent:
    id: tuple[Any, ...]


def dumps(value: Any) -> bytes:
    return b"".join([pickle.PROTO + b"\x02", *_opcodes(value), pickle.STOP])


def opcodes(value: Any) -> bytes:
    """Those that put `value` on the unpickler's stack."""
    return b"".join(_opcodes(value))


def remember(number: int, value: Any) -> bytes:
    """Opcodes that put `value` into the unpickler's memo, for `recall`."""
    return opcodes(value) + pickle.LONG_BINPUT + struct.pack("<I", number) + pickle.POP


def recall(number: int) -> bytes:
    return pickle.BINGET + bytes([number]) if number < 256 else pickle.LONG_BINGET + struct.pack("<I", number)


def size(extents: tuple[int, ...]) -> Reduce:
    return Reduce(Global("torch", "Size"), (extents,))


def saved(value: Any) -> bytes:
    """A file from which `torch.load` gives `value`."""
    return archive(heading(dumps(value)))[0][0]


@lru_cache(maxsize=4096)
def frame(dtype: str, sizes: tuple[int, ...], length: int) -> tuple[bytes, bytes]:
    """What goes before and after a tensor's raw bytes to make a file of `torch.save`.

    The archive's CRC of those bytes is left 0. torch never checks it, and the whole file has a checksum.
    """
    strides, stride = [], 1
    for extent in reversed(sizes):
        strides.append(stride)
        stride *= max(extent, 1)
    storage = _Persistent(("storage", Global("torch.storage", "UntypedStorage"), "0", "cpu", length))
    hooks = Reduce(Global("collections", "OrderedDict"), ())
    arguments = (storage, 0, sizes, tuple(reversed(strides)), False, hooks, Global("torch", dtype))
    pickled = dumps(Reduce(Global("torch._utils", "_rebuild_tensor_v3"), arguments))
    (before, after), _ = archive([*heading(pickled), ("data/0", length)])
    return before, after


def _opcodes(value: Any) -> Iterator[bytes]:
    kind: Any = type(value)
    if kind is Pickled:
        yield value.data
    elif kind is str:
        yield pickle.BINUNICODE + struct.pack("<I", len(data := value.encode(errors="surrogatepass"))) + data
    elif kind is Global:
        yield pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
    elif kind is Reduce:
        yield from (*_opcodes(value.function), *_opcodes(value.arguments), pickle.REDUCE)
    elif kind is Instance:
        yield from (*_opcodes(value.kind), pickle.EMPTY_TUPLE, pickle.NEWOBJ, *_opcodes(value.state), pickle.BUILD)
    elif kind is _Persistent:
        yield from (*_opcodes(value.id), pickle.BINPERSID)
    elif kind in (tuple, list, dict):
        yield {tuple: b"", list: pickle.EMPTY_LIST, dict: pickle.EMPTY_DICT}[kind] + pickle.MARK
        for item in value:
            yield from _opcodes(item)
            if kind is dict:
                yield from _opcodes(value[item])
        yield {tuple: pickle.TUPLE, list: pickle.APPENDS, dict: pickle.SETITEMS}[kind]
    elif isinstance(value, dict):
        yield from _opcodes(Reduce(Global(kind.__module__, kind.__name__), (dict(value),)))
    else:
        yield pickle.dumps(value, 2)[2:-1]


def archive(members: Iterable[tuple[str, bytes | int]]) -> tuple[list[bytes], list[int]]:
    """A zip archive, as the bytes around the gaps that it has for members given only by length, and where those start.

    It is ZIP64, so any size will do.
    """
    between, starts, head, directory, at, count = [], [], bytearray(), bytearray(), 0, 0
    for name, data in members:
        path, gap = f"archive/{name}".encode(), isinstance(data, int)
        length, crc = (data, 0) if isinstance(data, int) else (len(data), zlib.crc32(data))
        extra = struct.pack("<HHQQ", 1, 16, length, length)
        padding = -(at + 30 + len(path) + len(extra) + 4) % _ALIGNMENT if gap else 0
        padded = extra + struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        common = struct.pack("<5H3IH", 45, 0, 0, 0, 33, crc, _IN_EXTRA, _IN_EXTRA, len(path))
        head += (header := b"PK\3\4" + common + struct.pack("<H", len(padded)) + path + padded)
        if at >= _IN_EXTRA:
            extra = struct.pack("<HHQQQ", 1, 24, length, length, at)
        directory += b"PK\1\2" + struct.pack("<H", 45) + common
        directory += struct.pack("<4H2I", len(extra), 0, 0, 0, 0, min(at, _IN_EXTRA)) + path + extra
        if isinstance(data, int):
            between.append(bytes(head))
            starts.append(at + len(header))
            head.clear()
        else:
            head += data
        at, count = at + len(header) + length, count + 1
    few = min(count, 0xFFFF)
    end = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, len(directory), at)
    end += struct.pack("<4sIQI", b"PK\6\7", 0, at + len(directory), 1)
    end += struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, few, few, len(directory), min(at, _IN_EXTRA), 0)
    return [*between, bytes(head + directory + end)], starts


def heading(pickled: bytes) -> list[tuple[str, bytes | int]]:
    """The members of a file of `torch.save`, other than its storages."""
    return [("data.pkl", pickled), ("byteorder", b"little"), ("version", b"3\n")]
