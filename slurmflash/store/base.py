"""What every store does, and how its requests are tried again."""

import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import TypeVar

import tenacity

from slurmflash.config.urls import is_url, without_secrets
from slurmflash.errors import SlurmflashError, StoreDenied, StoreError
from slurmflash.store.pipeline import Ready

T = TypeVar("T")
FOLDER = -1  # the size that a listing gives a folder
UNFINISHED = ".slurmflash-tmp-"  # begins the name of a file that is being written, which no listing shows
_FINAL = {errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ENOSYS}


class NoCreateOnce(StoreDenied):
    """The store cannot create a file atomically, so nodes cannot agree through it."""


class Store(ABC):
    """Keys are paths below `root`, joined by slashes. Objects appear whole or not at all."""

    faults: tuple[type[Exception], ...] = (OSError,)
    coordinates = False  # whether `create` must be atomic

    def __init__(self, root: str, retry_for: float) -> None:
        self.root = root
        self.retry_for = retry_for

    def url(self, key: str) -> str:
        return f"{self.root}/{key}" if key else self.root

    def start(self) -> None:  # noqa: B027
        """Does now what would make the first request slow. It asks nothing of the store."""

    @abstractmethod
    def ensure(self, *, parents: bool = True) -> None:
        """Makes the root. Nothing else does, so a folder that is away is not replaced by an empty one."""

    def put(self, key: str, data: bytes | memoryview) -> None:
        """Writes or replaces an object, durably."""
        view = memoryview(data)
        self.put_from(key, len(view), lambda length: (view[at : at + length] for at in range(0, len(view), length)))

    @abstractmethod
    def put_from(self, key: str, size: int, chunks: Callable[[int], Iterable[bytes | memoryview]]) -> None:
        """As `put`, in bounded memory. `chunks(length)` gives the data anew; if it raises, nothing appears."""

    def copy(self, source: str, key: str, size: int, *, link: bool = True) -> None:
        """Gives `key` the content of `source`, which has that size, where possible without moving it."""

        def chunks(length: int) -> Iterator[bytes]:
            for start in range(0, size, length):
                data = self.get(source, start, wanted := min(length, size - start))
                if data is None or len(data) != wanted:
                    raise StoreError(f"cannot copy {self.url(source)}: it is missing or cut short")
                yield data

        if not (link and self.link(source, key, size)):
            self.put_from(key, size, chunks)

    def link(self, source: str, key: str, size: int) -> bool:
        """As `copy`, by a hard link or within the server. False if this store can do neither."""
        return False

    def keeps_deleted(self) -> bool:
        """Whether it is known to keep, for good, what is deleted or replaced."""
        return False

    def free(self) -> int | None:
        """The bytes that may still be written, where that is known."""
        return None

    def modified(self, key: str) -> float | None:
        """When an object was last written, by the store's clock, where that is known."""
        return None

    def create(self, key: str, data: bytes, *, private: bool = False) -> bool:
        """Writes an object unless it exists. True if it now holds `data`, so make `data` unique.

        Where that cannot be done atomically, a store that `coordinates` raises NoCreateOnce. Any other looks and then
        writes, so that two callers in the same moment may both win.
        """
        # A server may ignore the condition. Where nodes coordinate, the probe has ruled that out.
        if is_url(self.root) and not self.coordinates and (there := self.get(key)) is not None:
            return there == data
        try:
            return self._create(key, data, private)
        except NoCreateOnce as error:
            if self.coordinates:
                raise NoCreateOnce(f"{self.root} {error}") from None
        if self.size(key) is None:
            self.put(key, data)
        return self.get(key) == data

    @abstractmethod
    def _create(self, key: str, data: bytes, private: bool) -> bool:
        """As `create`, atomically. Else it raises NoCreateOnce with the reason, such as "has no hard links"."""

    def stamp(self, key: str, data: bytes) -> None:
        """Overwrites a tiny object of constant size, so that readers see the change at once. Not durable."""
        self.put(key, data)

    @abstractmethod
    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        """None if there is no such object."""

    @abstractmethod
    def size(self, key: str) -> int | None:
        """None if there is no such object."""

    @abstractmethod
    def fill(self, key: str, target: memoryview, ready: Ready = None) -> Generator[memoryview, None, None]:
        """Reads an object of that size into `target`, several pieces at once, and gives them in order.

        Before a piece is written, `ready` is called with its end, and may wait or raise.
        What is gone comes as empty. Once the generator is closed, nothing more is written.
        """

    def get_into(self, key: str, target: memoryview) -> int | None:
        """The object's size, or None. `target` is filled only if it has exactly that size."""
        if (size := self.size(key)) != len(target):
            return size
        return sum(map(len, self.fill(key, target)))

    @abstractmethod
    def list(self, folder: str = "", *, sizes: bool = False) -> dict[str, int]:
        """The names directly in a folder, if there is one. Files map to their size only with `sizes`."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deletes an object, if it exists."""

    @abstractmethod
    def discard_folder(self, folder: str) -> None:
        """Clears away unfinished writes in a folder, and the folder itself if nothing else is in it."""

    def _retried(self, verb: str, key: str, request: Callable[[], T]) -> T:
        try:
            try:
                return request()  # building a tenacity loop costs more than most requests to a folder
            except self.faults as error:
                if not self._may_pass(error) or not self.retry_for:
                    raise
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception(self._may_pass),
                wait=tenacity.wait_random_exponential(multiplier=0.05, max=min(10, self.retry_for / 4)),
                stop=tenacity.stop_after_delay(self.retry_for),
                reraise=True,
            )(request)
        except SlurmflashError:
            raise
        except self.faults as error:
            why = without_secrets(str(getattr(error, "strerror", None) or error) or type(error).__name__)
            if not self._may_pass(error):
                raise StoreDenied(f"cannot {verb} {self.url(key)}: {why}") from error
            tried = f" (tried for {self.retry_for:g} s)" if self.retry_for else ""
            raise StoreError(f"cannot {verb} {self.url(key)}: {why}{tried}") from error

    def _may_pass(self, error: BaseException) -> bool:
        final = isinstance(error, PermissionError | SlurmflashError) or getattr(error, "errno", None) in _FINAL
        return isinstance(error, self.faults) and not final
