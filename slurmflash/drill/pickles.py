"""Looks into a framework's file of `torch.save`, without torch and without running anything from it.

Equal states do not give equal files: a pickle also records which of its strings were one object, and a resume
changes that.
"""

import io
import pickle
import struct
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

from slurmflash.store.seekable import Seekable

Read = Callable[[int, int], bytes | None]  # from a start, a length
_LOCAL_HEADER = struct.Struct("<26xHH")


def leaves(read: Read, size: int, checksum: Callable[[int, int], str]) -> list[tuple[str, str]] | None:
    """Each value's dotted key, and its text or the checksum of its storage. None if that cannot be told."""
    try:
        with zipfile.ZipFile(_Ranges(read, size)) as archive:
            members = {info.filename.partition("/")[2]: info for info in archive.infolist()}

            def storage(name: str) -> str:
                at = members[f"data/{name}"].header_offset
                start = at + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(read(at, _LOCAL_HEADER.size) or b""))
                return checksum(start, members[f"data/{name}"].file_size)

            class Unpickler(pickle.Unpickler):
                def find_class(self, module: str, name: str) -> type:
                    return type(name, (_Inert,), {})

                def persistent_load(self, saved: Any) -> str:
                    return storage(saved[2])

            return [*_leaves(Unpickler(io.BytesIO(archive.read(members["data.pkl"]))).load(), "")]
    except (zipfile.BadZipFile, pickle.UnpicklingError, LookupError, TypeError, AttributeError, RecursionError):
        return None


class _Inert:
    """Stands for any class or function, and only notes what it is given."""

    arguments: tuple[Any, ...]
    parts: dict[Any, Any]

    def __new__(cls, *arguments: Any, **named: Any) -> "_Inert":
        self = super().__new__(cls)
        self.arguments, self.parts = arguments, named
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.parts[key] = value

    def __setstate__(self, state: Any) -> None:
        self.parts["__dict__"] = state

    def append(self, value: Any) -> None:
        self.parts[len(self.parts)] = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}{self.arguments}"


def _leaves(node: Any, path: str) -> Iterator[tuple[str, str]]:
    if isinstance(node, _Inert) and type(node).__name__.startswith("_rebuild_tensor"):
        yield path, f"#{node}"
    elif isinstance(node, _Inert) and type(node).__name__ in ("set", "frozenset"):  # in no fixed order
        yield path, repr(sorted(map(repr, *node.arguments or [()])))
    elif isinstance(node, _Inert):
        yield from _leaves(node.arguments, path)
        yield from _leaves(node.parts, path)
    elif isinstance(node, dict | list | tuple):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _leaves(child, f"{path}.{key}")
    else:
        yield path, repr(sorted(map(repr, node)) if isinstance(node, set | frozenset) else node)


class _Ranges(Seekable):
    def __init__(self, read: Read, size: int) -> None:
        super().__init__(size)
        self._read = read

    def read(self, size: int = -1) -> bytes:
        length = self.size - self.at if size < 0 else min(size, self.size - self.at)
        data = (self._read(self.at, length) or b"") if length > 0 else b""
        self.at += len(data)
        return data
