"""Picks the store for an fsspec URL, and has the one for object stores such as `gs://` and `abfs://`."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import fsspec

from slurmflash.config.urls import check_url
from slurmflash.store.connections import within
from slurmflash.store.remote import PIECE, Chunks, RemoteStore


def store_for(url: str, retry_for: float, request_timeout: float) -> RemoteStore:
    check_url("the URL", url)
    if (scheme := url.partition("://")[0]) in ("sftp", "ssh"):
        from slurmflash.store.sftp import SftpStore  # paramiko is optional

        return SftpStore(url, retry_for, request_timeout)
    backend = fsspec.get_filesystem_class(scheme)
    return (ObjectStore if backend.async_impl else RemoteStore)(url, retry_for, request_timeout, backend)


class ObjectStore(RemoteStore):
    """For fsspec's asynchronous back ends. They have no folders, and an object appears when its upload completes."""

    _connects_within = 60  # it happens once, and the search for credentials can be slow

    def _connector(self, backend: Any, options: dict[str, Any]) -> Callable[[], Any]:
        return functools.cache(super()._connector(backend, options))  # one serves all threads, and reconnects itself

    def ensure(self, *, parents: bool = True) -> None:
        """Making a bucket is the user's decision, and fsspec's `mkdir` would take it."""

    def put_from(self, key: str, size: int, chunks: Callable[[int], Chunks]) -> None:
        def upload() -> None:
            with self._connections.one() as fs:
                file = within(self._timeout, functools.partial(fs.open, self._path(key), "wb", block_size=block))
                try:
                    for chunk in chunks(PIECE):
                        within(self._timeout, file.write, bytes(chunk))
                except BaseException:
                    file.closed = True  # else collecting it would publish what it has so far
                    with contextlib.suppress(Exception):
                        within(self._timeout, file.discard)
                    raise
                within(self._timeout, file.close)

        if size <= PIECE:
            whole = b"".join(chunks(PIECE))
            self._ask("write", key, lambda fs: fs.pipe_file(self._path(key), whole))
        else:
            block = PIECE * -(-size // (PIECE * 9_000))  # an upload may have 10,000 parts
            self._retried("write", key, upload)

    def _create(self, key: str, data: bytes, private: bool) -> bool:
        def request(fs: Any) -> bool:
            try:
                fs.pipe_file(self._path(key), data, mode="create")
            except self.faults as error:
                try:  # back ends differ in how they report that it exists, and a request sent twice loses to itself
                    return bool(fs.cat_file(self._path(key)) == data)
                except FileNotFoundError:
                    raise error from None
            return True

        return self._ask("write", key, request)

    def _read(self, fs: Any, path: str, start: int, length: int | None) -> bytes:
        return super()._read(fs, path, start, length) if start or length is not None else bytes(fs.cat_file(path))

    def discard_folder(self, folder: str) -> None:
        """fsspec has no call that finds unfinished uploads. Google and Azure drop them after a week."""
