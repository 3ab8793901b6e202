"""Gives fsspec's back ends what many of them lack: a deadline, safety among threads, and a second connection."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from typing import Any, TypeVar

T = TypeVar("T")


def within(seconds: float, call: Callable[..., T], *arguments: Any) -> T:
    """Raises TimeoutError if the call takes longer. It then goes on, on a thread that holds up no exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(call(*arguments))
        except BaseException as error:  # noqa: BLE001
            result.set_exception(error)

    threading.Thread(target=run, name="fsspec", daemon=True).start()
    if not wait([result], seconds).done:
        raise TimeoutError(f"no answer within {seconds:g} s")
    return result.result()


class Connections:
    """A pool of fsspec file systems. Each serves one thread at a time, and is closed once it has failed."""

    def __init__(self, connect: Callable[[], Any], close: Callable[[Any], None], timeout: float) -> None:
        self._connect, self._close, self._timeout = connect, close, timeout
        self._idle: list[Any] = []

    @contextlib.contextmanager
    def one(self) -> Iterator[Any]:
        try:
            fs = self._idle.pop()
        except IndexError:
            fs = within(self._timeout, self._connect)
        try:
            yield fs
        except (FileNotFoundError, FileExistsError, PermissionError):  # answers, so the connection works
            self._idle.append(fs)
            raise
        except BaseException:
            self._drop(fs)
            self.close()  # what broke this one has most likely broken the idle ones too
            raise
        self._idle.append(fs)

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._drop(self._idle.pop())

    def _drop(self, fs: Any) -> None:
        with contextlib.suppress(OSError, EOFError):
            self._close(fs)
