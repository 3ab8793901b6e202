"""A store in a local or shared folder.

It uses system calls and not fsspec's local file system, whose exclusive create is not atomic and which
has no fsync. Two habits of NFS shape it:

- A failed lookup is cached for about 30 s. So a miss is believed only after `_look_again`.
- Locks are unreliable, while `link` is atomic everywhere. So create-once is a link.

Mounts of object stores and SMB shares have no hard links. They take checkpoints, but nodes cannot agree through them.
"""

import contextlib
import errno
import fcntl
import os
import secrets
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import TypeVar

from slurmflash.store import access
from slurmflash.store.base import FOLDER, UNFINISHED, NoCreateOnce, Store
from slurmflash.store.pipeline import Ready, in_pieces

T = TypeVar("T")
_NO_LINKS = (errno.EPERM, errno.EXDEV, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK)
_DIRECT_FROM = 4 << 20
_BLOCK = 4096
_CHUNK = 64 << 20
_PIECE, _AHEAD = 16 << 20, 4
_STREAMED = 16 << 20


class FolderStore(Store):
    def ensure(self, *, parents: bool = True) -> None:
        def request() -> None:
            try:
                if parents:
                    access.make_folders(self.root)
                else:
                    _make_folder(self.root, os.path.dirname(self.root))
            except FileExistsError:
                raise NotADirectoryError(errno.ENOTDIR, "it is a file, not a folder") from None
            except FileNotFoundError:
                if parents:  # as in /proc, where nothing can be made
                    raise PermissionError(errno.EACCES, "no folder can be made there") from None
                raise

        self._retried("make the folder", "", request)

    def put(self, key: str, data: bytes | memoryview) -> None:
        self.put_from(key, len(data), lambda _: [data])

    def put_from(self, key: str, size: int, chunks: Callable[[int], Iterable[bytes | memoryview]]) -> None:
        def request() -> None:
            with self._staged(key, chunks(_STREAMED)) as staged:
                os.replace(staged, self.url(key))
            _sync_folder(os.path.dirname(self.url(key)))

        self._retried("write", key, request)

    def link(self, source: str, key: str, size: int) -> bool:
        def request() -> bool:
            staged = os.path.join(folder := self._folder_of(key), UNFINISHED + secrets.token_hex(8))
            try:
                self._look_again(source)
                os.link(self.url(source), staged)
            except OSError as error:
                if error.errno in _NO_LINKS:  # also on BeeGFS, between folders
                    return False
                raise
            try:
                os.replace(staged, self.url(key))
            finally:
                with contextlib.suppress(OSError):  # it stays if both are names of one file already
                    os.unlink(staged)
            _sync_folder(folder)
            return True

        return self._retried("write", key, request)

    @cached_property
    def has_links(self) -> bool:
        """Where there are none, it may be a mount of an object store, which cannot rename a folder in one step."""

        def request() -> bool:
            with self._staged(UNFINISHED, []) as staged:
                try:
                    os.link(staged, f"{staged}-link")
                except OSError as error:
                    if error.errno in _NO_LINKS:
                        return False
                    raise
                os.unlink(f"{staged}-link")
                return True

        return self._retried("write", "", request)

    def rename(self, source: str, key: str) -> None:
        """Moves a folder. Does nothing if it has gone, or if `key` is a folder with something in it."""

        def request() -> None:
            folder = self._folder_of(key)
            try:
                self._found(source, lambda path: os.rename(path, self.url(key)))
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise
            _sync_folder(folder)

        self._retried("rename", source, request)

    def is_link(self, key: str) -> bool:
        return os.path.islink(self.url(key))

    def free(self) -> int | None:
        try:
            disk = os.statvfs(self.root)
        except OSError:
            return None
        return disk.f_bavail * disk.f_frsize if disk.f_blocks else None

    def modified(self, key: str) -> float | None:
        return self._retried("read", key, lambda: self._found(key, lambda path: _stat(path).st_mtime))

    def _create(self, key: str, data: bytes, private: bool) -> bool:
        def request() -> bool:
            with self._staged(key, [data], 0o600 if private else 0o666) as staged:
                try:
                    os.link(staged, self.url(key))
                except FileExistsError:  # which a link that NFS sent twice reports too
                    return self._found(key, _read) == data
                except OSError as error:
                    if error.errno in _NO_LINKS:
                        raise NoCreateOnce("has no hard links") from None
                    raise
            _sync_folder(os.path.dirname(self.url(key)))
            return True

        return self._retried("write", key, request)

    def stamp(self, key: str, data: bytes) -> None:
        # In place, because a client may go on reading a replaced file from its cache.
        def request() -> None:
            with self._opened(key, self.url(key), 0, 0o666) as descriptor:
                os.pwrite(descriptor, data, 0)

        self._retried("write", key, request)

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._retried("read", key, lambda: self._found(key, lambda path: _read(path, start, length)))

    def size(self, key: str) -> int | None:
        return self._retried("read", key, lambda: self._found(key, lambda path: _stat(path).st_size))

    def fill(self, key: str, target: memoryview, ready: Ready = None) -> Generator[memoryview, None, None]:
        def receive(start: int, piece: memoryview) -> memoryview:
            read = partial(_read_into, buffer=piece, start=start)
            return piece[: self._retried("read", key, lambda: self._found(key, read)) or 0]

        with ThreadPoolExecutor(_AHEAD, "fill") as threads:
            yield from in_pieces(threads, receive, target, ready, _PIECE, _AHEAD)

    def list(self, folder: str = "", *, sizes: bool = False) -> dict[str, int]:
        def scan(path: str) -> dict[str, int]:
            found = {}
            for entry in os.scandir(path):
                if entry.name.startswith((UNFINISHED, ".nfs", ".fuse_hidden")):
                    continue
                if entry.is_dir():
                    found[entry.name] = FOLDER
                elif not sizes:
                    found[entry.name] = 0
                elif (size := self._found(f"{folder}/{entry.name}".lstrip("/"), os.path.getsize)) is not None:
                    found[entry.name] = size
            return found

        return self._retried("list", folder, lambda: self._found(folder, scan)) or {}

    def delete(self, key: str) -> None:
        self._retried("delete", key, lambda: self._found(key, os.unlink))

    def discard_folder(self, folder: str) -> None:
        def discard(path: str) -> None:
            for name in os.listdir(path):
                if name.startswith(UNFINISHED):
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(os.path.join(path, name))
            try:
                os.rmdir(path)
            except OSError as error:
                if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                    raise

        self._retried("delete", folder, lambda: self._found(folder, discard))

    def _found(self, key: str, use: Callable[[str], T]) -> T | None:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            return use(self.url(key))
        self._look_again(key)
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            return use(self.url(key))
        return None

    def _look_again(self, key: str) -> None:
        """Drops this client's memory of failed lookups along a path."""
        path = os.path.dirname(self.root)
        for part in [os.path.basename(self.root), *filter(None, key.split("/"))]:
            parent, path = path, os.path.join(path, part)
            if os.path.lexists(path):
                continue
            # Opening the parent does it on NFS. On FUSE it takes an exclusive create of the name, and
            # linking a folder is one that always fails.
            with contextlib.suppress(OSError), os.scandir(parent) as entries:
                next(entries, None)
            with contextlib.suppress(OSError):
                os.link(parent, path)

    def _folder_of(self, key: str) -> str:
        """Makes it, if need be."""
        self._look_again(key)
        folder = self.root
        for part in key.split("/")[:-1]:
            _make_folder(folder := os.path.join(folder, part), self.root)
        return folder

    @contextlib.contextmanager
    def _opened(self, key: str, path: str, flags: int, mode: int) -> Iterator[int]:
        flags |= os.O_WRONLY | os.O_CREAT
        try:
            descriptor = os.open(path, flags, mode)
        except FileNotFoundError:
            self._folder_of(key)
            descriptor = os.open(path, flags, mode)
        try:
            if mode != 0o600:
                access.share(descriptor, self.root)
            yield descriptor
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _staged(self, key: str, chunks: Iterable[bytes | memoryview], mode: int = 0o666) -> Iterator[str]:
        staged = os.path.join(os.path.dirname(self.url(key)), UNFINISHED + secrets.token_hex(8))
        try:
            with self._opened(key, staged, os.O_EXCL, mode) as descriptor:
                at = 0
                for chunk in chunks:
                    _write(descriptor, memoryview(chunk), at)
                    at += len(chunk)
                os.fsync(descriptor)
            yield staged
        finally:
            with contextlib.suppress(OSError):
                os.unlink(staged)


def _read(path: str, start: int = 0, length: int | None = None) -> bytes:
    with open(path, "rb") as file:
        file.seek(start)
        return file.read(length)


def _read_into(path: str, buffer: memoryview, start: int) -> int:
    with open(path, "rb", buffering=0) as file:
        descriptor, done = file.fileno(), 0
        if len(buffer) >= _DIRECT_FROM:
            with _direct(descriptor):
                done = os.preadv(descriptor, [buffer], start)
        while done < len(buffer) and (count := os.preadv(descriptor, [buffer[done:]], start + done)):
            done += count
        return done


@contextlib.contextmanager
def _direct(descriptor: int) -> Iterator[None]:
    """O_DIRECT takes a fifth of the CPU and leaves the page cache, which counts against the job's memory, alone.

    The file system or a buffer's alignment may refuse it. So errors are dropped here: the caller goes on without,
    and meets any real one again.
    """
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    with contextlib.suppress(OSError):
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
    with contextlib.suppress(OSError):
        yield
    fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def _write(descriptor: int, data: memoryview, at: int) -> None:
    done = 0
    if len(data) >= _DIRECT_FROM:
        whole_blocks = len(data) - len(data) % _BLOCK
        with _direct(descriptor):
            while done < whole_blocks:
                done += os.pwrite(descriptor, data[done : min(done + _CHUNK, whole_blocks)], at + done)
    while done < len(data):
        done += os.pwrite(descriptor, data[done : done + _CHUNK], at + done)


def _make_folder(path: str, root: str) -> None:
    with contextlib.suppress(FileExistsError):
        os.mkdir(path)
        access.share(path, root)
        _sync_folder(os.path.dirname(path))


def _stat(path: str) -> os.stat_result:
    with open(path, "rb") as file:  # on NFS, only opening it is sure to ask the server
        return os.fstat(file.fileno())


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):  # not every file system can
            raise
    finally:
        os.close(descriptor)
