"""A store at any URL that fsspec can open. It assumes only files and folders, as on SMB, FTP or HDFS.

A file is written under a temporary name and then moved, so that it appears whole. `backends` has the stores for back
ends that can do better. No call here expands `*` or `[...]`, and none uses fsspec's `exists`, which takes a failed
request for a missing file.
"""

import contextlib
import errno
import posixpath
import secrets
import threading
import weakref
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fsspec

from slurmflash.store.base import FOLDER, UNFINISHED, NoCreateOnce, Store
from slurmflash.store.connections import Connections, within
from slurmflash.store.pipeline import Ready, in_pieces

T = TypeVar("T")
Chunks = Iterable[bytes | memoryview]
PIECE = 8 << 20
_PARALLEL = 4


class RemoteStore(Store):
    faults = (Exception,)  # each back end has errors of its own, with no common base
    _connects_within = 0  # seconds, where that is longer than a request may take

    def __init__(self, root: str, retry_for: float, request_timeout: float, backend: Any) -> None:
        super().__init__(root, retry_for)
        self._timeout = request_timeout
        # fsspec's `url_to_fs` does the same, but connects at once.
        self._base: str = backend._strip_protocol(root).rstrip("/")
        options = backend._get_kwargs_from_urls(root)
        patience = max(request_timeout, self._connects_within)
        self._connections = Connections(self._connector(backend, options), self._close, patience)
        weakref.finalize(self, self._connections.close)
        self._turns = threading.Semaphore(_PARALLEL)  # servers limit the connections of one user

    def _connector(self, backend: Any, options: dict[str, Any]) -> Callable[[], Any]:
        return lambda: backend(**options, skip_instance_cache=True, use_listings_cache=False)

    @staticmethod
    def _close(fs: Any) -> None:
        """Most back ends hang up when they are collected."""

    def ensure(self, *, parents: bool = True) -> None:
        def request(fs: Any) -> None:
            if not parents:
                fs.info(posixpath.dirname(self._base))
            _make_folder(fs, self._base)
            if fs.info(self._base or "/")["type"] == "file":
                raise NotADirectoryError(errno.ENOTDIR, "it is a file, not a folder")

        self._ask("make the folder", "", request)

    def put_from(self, key: str, size: int, chunks: Callable[[int], Chunks]) -> None:
        def request() -> None:
            with self._connections.one() as fs, self._staged(fs, key, chunks(PIECE)) as staged:
                within(self._timeout, self._replace, fs, staged, self._path(key))

        self._retried("write", key, request)

    def _create(self, key: str, data: bytes, private: bool) -> bool:
        raise NoCreateOnce("has no atomic way to create a file only once")

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._ask("read", key, lambda fs: _found(self._read, fs, self._path(key), start, length))

    def size(self, key: str) -> int | None:
        info = self._ask("read", key, lambda fs: _found(fs.info, self._path(key)))
        return int(info["size"]) if info and info["type"] != "directory" else None

    def fill(self, key: str, target: memoryview, ready: Ready = None) -> Generator[memoryview, None, None]:
        def receive(start: int, piece: memoryview) -> memoryview:
            data = self.get(key, start, len(piece)) or b""  # not into `piece`: a request may outlive its deadline
            piece[: len(data)] = data
            return piece[: len(data)]

        with ThreadPoolExecutor(_PARALLEL, "fill") as threads:
            yield from in_pieces(threads, receive, target, ready, PIECE, _PARALLEL)

    def list(self, folder: str = "", *, sizes: bool = False) -> dict[str, int]:
        found = self._ask("list", folder, lambda fs: self._list(fs, self._path(folder)))
        return {name: size for name, size in sorted(found.items()) if not name.startswith(UNFINISHED)}

    def delete(self, key: str) -> None:
        self._ask("delete", key, lambda fs: _delete(fs, self._path(key)))

    def discard_folder(self, folder: str) -> None:
        def request(fs: Any) -> None:
            names = self._list(fs, path := self._path(folder))
            for name in (unfinished := [name for name in names if name.startswith(UNFINISHED)]):
                _delete(fs, f"{path}/{name}")
            if len(unfinished) == len(names) and _found(fs.info, path):
                _found(fs.rmdir, path)

        self._ask("delete", folder, request)

    def _path(self, key: str) -> str:
        return f"{self._base}/{key}" if key else self._base or "/"

    def _ask(self, verb: str, key: str, call: Callable[[Any], T]) -> T:
        """Makes a short request, with a deadline for each try."""

        def request() -> T:
            with self._turns, self._connections.one() as fs:
                return within(self._timeout, call, fs)

        return self._retried(verb, key, request)

    def _read(self, fs: Any, path: str, start: int, length: int | None) -> bytes:
        # Some servers refuse a range that begins past the end, and some back ends take any failed read for a miss.
        if (info := fs.info(path))["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "it is a folder")
        size = info["size"]
        end = size if length is None else min(start + length, size)
        span = {"start": start, "end": end} if start or end < size else {}
        try:
            return bytes(fs.cat_file(path, **span))[:length] if start < end else b""
        except FileNotFoundError as error:
            fs.info(path)
            raise OSError(errno.EIO, f"it is there, but reading it failed: {error.__cause__ or error}") from error

    def _list(self, fs: Any, path: str) -> dict[str, int]:
        found = {}
        for entry in _found(lambda: fs.ls(path, detail=True)) or []:
            if (whole := entry["name"].strip("/")) != path.strip("/"):  # a file lists as itself
                found[posixpath.basename(whole)] = FOLDER if entry["type"] == "directory" else entry["size"] or 0
        return found

    @contextlib.contextmanager
    def _staged(self, fs: Any, key: str, chunks: Chunks, private: bool = False) -> Generator[str, None, None]:
        """A whole file beside `key`, which is deleted if it cannot be put in place."""
        folder = posixpath.dirname(self._path(key))
        staged = f"{folder}/{UNFINISHED}{secrets.token_hex(8)}"

        def begin() -> Any:
            if not _found(fs.info, folder or "/"):
                fs.info(self._path(""))  # a root that is away is not made anew
                _make_folder(fs, folder)
            return self._open(fs, staged, private)

        try:
            file = within(self._timeout, begin)
            try:
                for chunk in chunks:
                    within(self._timeout, self._write, file, bytes(chunk))
            except TimeoutError:
                raise
            except Exception:
                with contextlib.suppress(Exception):  # else its collection would use a connection that is lent out
                    within(self._timeout, file.close)
                raise
            within(self._timeout, file.close)
            yield staged
        except TimeoutError:  # the connection is still busy; `discard_folder` clears the file away
            raise
        except Exception:
            with contextlib.suppress(Exception):
                within(self._timeout, fs.rm_file, staged)
            raise

    def _open(self, fs: Any, path: str, private: bool) -> Any:
        return fs.open(path, "wb")

    def _write(self, file: Any, data: bytes) -> None:
        file.write(data)

    def _replace(self, fs: Any, staged: str, path: str) -> None:
        try:
            fs.mv(staged, path)
        except OSError as error:
            if error.errno != errno.EEXIST:
                raise
            fs.rm_file(path)  # SMB moves onto no file
            fs.mv(staged, path)

    def _may_pass(self, error: BaseException) -> bool:
        return super()._may_pass(error) and not isinstance(error, NotImplementedError | ImportError | TypeError)


def _found(call: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return call(*arguments)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        return None


def _delete(fs: fsspec.AbstractFileSystem, path: str) -> None:
    try:
        _found(fs.rm_file, path)
    except Exception:
        if _found(fs.info, path):  # FTP has one error for a missing file and for any other failure
            raise


def _make_folder(fs: fsspec.AbstractFileSystem, path: str) -> None:
    if _found(fs.info, path or "/"):
        return
    _make_folder(fs, posixpath.dirname(path))
    try:
        fs.mkdir(path, create_parents=False)
    except Exception:
        if not _found(fs.info, path):  # else another node has just made it, which few servers tell by their error
            raise
