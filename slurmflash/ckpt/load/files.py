"""A framework's files as its loader gets them, from a snapshot or from a folder in storage."""

import contextlib
import ctypes
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO, Any, cast

from slurmflash.errors import DamagedError
from slurmflash.snapshot.format.torchfile import TORCH
from slurmflash.store import FOLDER, Store
from slurmflash.store.seekable import Seekable

_CHUNK = 1 << 30  # Linux writes less than 2 GiB at a time


class Files:
    def __init__(self, sizes: dict[str, int], read: Callable[[str], memoryview], pickles: Collection[str] = ()) -> None:
        self.sizes = sizes  # by path
        self.pickles = pickles  # those that `torch.save` has made
        self._read = read

    def open(self, path: str) -> IO[bytes]:
        return cast(IO[bytes], _Opened(self._read(path)))

    @contextlib.contextmanager
    def mounted(self, wanted: Callable[[str], bool] = lambda path: True, below: str = "") -> Iterator[str]:
        """A local folder, for a loader that takes only paths. Files that are not wanted are there, but empty.

        The others are links to anonymous memory, which a worker that is killed does not leave behind.
        With `below`, all lie in that subfolder.
        """
        with tempfile.TemporaryDirectory(prefix="slurmflash-") as folder, contextlib.ExitStack() as stack:
            for path in self.sizes:
                (link := Path(folder, below, path)).parent.mkdir(parents=True, exist_ok=True)
                if not wanted(path):
                    link.touch()
                    continue
                stack.callback(os.close, descriptor := _anonymous_file())
                data, done = self._read(path), 0
                while done < len(data):
                    done += os.write(descriptor, data[done : done + _CHUNK])
                link.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
            yield folder


def stored(store: Store, folder: str) -> Files:
    def below(inner: str) -> Iterator[tuple[str, int]]:
        for name, size in store.list(f"{folder}/{inner}".strip("/"), sizes=True).items():
            yield from below(f"{inner}{name}/") if size == FOLDER else [(inner + name, size)]

    def read(path: str) -> memoryview:
        key = f"{folder}/{path}".lstrip("/")
        if store.get_into(key, data := memoryview(bytearray(sizes[path]))) != len(data):
            raise DamagedError(f"{store.url(key)} changed while it was being read")
        return data

    sizes = dict(below(""))
    return Files(sizes, read, {path for path in sizes if path.endswith(TORCH)})


class _Opened(Seekable):
    """Unlike BytesIO, it does not copy the data."""

    def __init__(self, data: memoryview) -> None:
        super().__init__(len(data))
        self._data = data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        part = self._data[self.at : self.at + len(target)]
        target[: len(part)] = part
        self.at += len(part)
        return len(part)


def _anonymous_file() -> int:
    """conda's Python lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"slurmflash", 1)  # 1: closed on exec
    if descriptor < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return descriptor
