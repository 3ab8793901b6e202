"""Keeps several requests in flight, in bounded memory."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future
from typing import TypeVar

T = TypeVar("T")
U = TypeVar("U")
Ready = Callable[[int], None] | None


def pipelined(threads: Executor, work: Callable[[U], T], tasks: Iterable[U], ahead: int) -> Generator[T, None, None]:
    """The results in order. At most `ahead` tasks are begun beyond the one whose result the caller has."""
    futures: deque[Future[T]] = deque()
    try:
        for task in tasks:
            futures.append(threads.submit(work, task))
            if len(futures) > ahead:
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:  # the caller's buffer may be reused as soon as we return
            future.cancel()
        for future in futures:
            if not future.cancelled():
                future.exception()


def in_pieces(
    threads: Executor, receive: Callable[[int, memoryview], T], target: memoryview, ready: Ready, size: int, ahead: int
) -> Generator[T, None, None]:
    """Has each piece of `target` received, once `ready` has returned for its end."""

    def work(start: int) -> T:
        piece = target[start : start + size]
        if ready:
            ready(start + len(piece))
        return receive(start, piece)

    return pipelined(threads, work, range(0, len(target), size), ahead)
