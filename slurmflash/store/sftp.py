"""A store at an `sftp://` URL: fsspec's back end, and paramiko beneath it for create-once and for speed."""

import errno
import stat
from collections.abc import Callable
from typing import Any

import paramiko
from fsspec.implementations.sftp import SFTPFileSystem

from slurmflash.store.connections import within
from slurmflash.store.remote import RemoteStore


class SftpStore(RemoteStore):
    def __init__(self, root: str, retry_for: float, request_timeout: float) -> None:
        super().__init__(root, retry_for, request_timeout, SFTPFileSystem)

    def _connector(self, backend: Any, options: dict[str, Any]) -> Callable[[], Any]:
        # Each option goes on to paramiko, which knows none about listings.
        limits = dict.fromkeys(("timeout", "banner_timeout", "auth_timeout"), self._timeout)

        def connect() -> Any:
            try:
                return backend(**options, **limits, skip_instance_cache=True)
            except paramiko.AuthenticationException as error:
                if "timeout" in str(error) or "transport shut down" in str(error):
                    raise
                raise PermissionError(errno.EACCES, str(error)) from error  # more tries could lock the account

        return connect

    @staticmethod
    def _close(fs: Any) -> None:
        fs.client.close()

    def _create(self, key: str, data: bytes, private: bool) -> bool:
        def publish(fs: Any, staged: str) -> bool:
            try:
                fs.ftp.rename(staged, self._path(key))  # the protocol's own rename replaces no file
            except OSError:  # which is all that it says of one that is there
                ours = self._read(fs, self._path(key), 0, None) == data
                fs.ftp.remove(staged)
                return ours
            return True

        def request() -> bool:
            with self._turns, self._connections.one() as fs, self._staged(fs, key, [data], private) as staged:
                return within(self._timeout, publish, fs, staged)

        return self._retried("write", key, request)

    def _open(self, fs: Any, path: str, private: bool) -> Any:
        file = fs.ftp.open(path, "wb", bufsize=0)
        if private:
            file.chmod(0o600)
        return file

    def _write(self, file: Any, data: bytes) -> None:
        # Without pipelining, each 32 KiB waits for its reply. With it, paramiko drops the errors in the last replies,
        # such as that of a full disk. So the last byte goes without, which collects them all.
        view = memoryview(data)
        file.set_pipelined(True)
        file.write(view[:-1])
        file.set_pipelined(False)
        file.write(view[-1:])

    def _read(self, fs: Any, path: str, start: int, length: int | None) -> bytes:
        with fs.ftp.open(path, "rb") as file:
            if stat.S_ISDIR((info := file.stat()).st_mode):
                raise IsADirectoryError(errno.EISDIR, "it is a folder")
            end = info.st_size if length is None else min(start + length, info.st_size)
            step = file.MAX_REQUEST_SIZE
            return b"".join(file.readv([(at, min(step, end - at)) for at in range(start, end, step)] or [(0, 0)]))
