"""Where log files go: one for each rank and attempt, and one for each agent."""

import contextlib
import os
import tempfile
import threading
from pathlib import Path

from slurmflash.config.schema import Config
from slurmflash.errors import StoreError, UsageError
from slurmflash.proc.output import Sink
from slurmflash.snapshot.memory.home import digest
from slurmflash.store import Store, access, is_url

_LARGEST_UPLOAD = 64 << 20


def log_location(config: Config) -> str:
    return config.log.dir or f"{config.run.dir}/logs"


def make_log_dir(config: Config) -> None:
    """Raises UsageError, before anything starts, if no file could be written in `log.dir`."""
    if folder := config.log.dir:
        try:
            access.make_folders(folder)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise UsageError(f"log.dir={folder} is not usable: {error.strerror}") from None


class Logs:
    def __init__(self, config: Config, store: Store, node: str) -> None:
        self._store = store if is_url(log_location(config)) else None
        self._node = node
        self._uploads: list[threading.Thread] = []
        if self._store:
            self.folder = tempfile.mkdtemp(prefix=f"slurmflash-logs-{digest(config.run.dir)}-{node}-")
        else:
            self.folder = log_location(config)
        self.agent_log = f"{self.folder}/agent-{node}.log"
        self._root = self.folder if self._store else config.log.dir or config.run.dir

    def sink(self, path: str) -> Sink:
        """Appends to one of the log files."""

        def open_file() -> int:
            access.make_folders(os.path.dirname(path), self._root)
            access.share(descriptor := os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666), self._root)
            return descriptor

        return Sink(open_file)

    def path(self, attempt: int, rank: int) -> str:
        return f"{self.folder}/{_name(attempt, rank)}"

    def url(self, attempt: int, rank: int) -> str:
        """Where the file will be found afterwards."""
        return self._store.url(f"logs/{_name(attempt, rank)}") if self._store else self.path(attempt, rank)

    def publish(self, before: "threading.Thread | None", attempt: int) -> None:
        """With `run.dir` at a URL, moves an ended attempt's files there, once `before` has drained them."""
        if self._store:
            thread = threading.Thread(target=self._upload, args=(before, f"attempt-{attempt}/*"), daemon=True)
            thread.start()
            self._uploads = [upload for upload in self._uploads if upload.is_alive()] + [thread]

    def close(self, incarnation: str, timeout: float) -> None:
        if not self._store:
            return
        with contextlib.suppress(OSError):  # an object cannot be appended to, so each life has its own
            os.rename(self.agent_log, f"{self.folder}/agent-{self._node}.{incarnation}.log")
        last = threading.Thread(target=self._upload, args=(None, "**/*"), daemon=True)
        for thread in self._uploads:
            thread.join(timeout / len(self._uploads))
        last.start()
        last.join(timeout)
        with contextlib.suppress(OSError):  # what could not be uploaded stays
            for folder in [*Path(self.folder).glob("attempt-*"), Path(self.folder)]:
                folder.rmdir()

    def _upload(self, before: "threading.Thread | None", pattern: str) -> None:
        assert self._store
        if before:
            before.join()
        for path in filter(Path.is_file, Path(self.folder).glob(pattern)):
            with contextlib.suppress(OSError, StoreError), path.open("rb") as file:
                file.seek(max(0, (size := path.stat().st_size) - _LARGEST_UPLOAD))
                self._store.put(f"logs/{path.relative_to(self.folder)}", file.read())
                if size <= _LARGEST_UPLOAD:
                    path.unlink()


def _name(attempt: int, rank: int) -> str:
    return f"attempt-{attempt}/rank-{rank}.log"
