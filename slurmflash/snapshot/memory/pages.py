"""The pages behind a slot: reserved ahead, and huge where the kernel can do that.

A huge page is reserved, mapped and pinned in one operation instead of 512. Since Linux 6.1, MADV_COLLAPSE gives them
to any user, whatever the tmpfs was mounted with. Elsewhere, or in fragmented memory, a slot has small pages.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

POPULATE_READ, POPULATE_WRITE, _COLLAPSE = 22, 23, 25  # the first two since Linux 5.14
_MAP_FIXED = 0x10
_STRIDE = 8 << 20  # the kernel locks the address space for each call, which other threads must not notice
_THREADS = 4
_libc = ctypes.CDLL(None, use_errno=True)  # unlike mmap.madvise, it releases the GIL
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.mmap.restype = ctypes.c_void_p


@functools.cache
def _huge() -> int:
    """The size of a huge page, or of a small one if there are none that fit a stride."""
    try:
        size = int(Path("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size").read_text())
    except (OSError, ValueError):
        return mmap.PAGESIZE
    return size if size <= _STRIDE else mmap.PAGESIZE


def address_of(view: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(view))


def mapped(descriptor: int, offset: int, size: int) -> memoryview:
    """A part of a file, at an address where its huge pages are mapped as such. It is unmapped with its last view."""
    skip = offset % mmap.PAGESIZE
    if size >= _STRIDE and offset + size <= os.fstat(descriptor).st_size:
        with contextlib.suppress(OSError):  # as where memory may not be overcommitted
            return _aligned(descriptor, offset - skip, skip + size)[skip:]
    return memoryview(mmap.mmap(descriptor, skip + size, offset=offset - skip))[skip:]


def _aligned(descriptor: int, offset: int, size: int) -> memoryview:
    """Python cannot choose the address. So it owns a larger area, and the file is laid over a part of that."""
    area = mmap.mmap(-1, size + _huge(), mmap.MAP_PRIVATE)
    start = (offset - address_of(area)) % _huge()
    at, access = address_of(area) + start, mmap.PROT_READ | mmap.PROT_WRITE
    if _libc.mmap(at, size, access, mmap.MAP_SHARED | _MAP_FIXED, descriptor, offset) != at:
        raise OSError(ctypes.get_errno(), "mmap")
    return memoryview(area)[start:][:size]


def populate(view: memoryview, advice: int) -> None:
    """Where the kernel cannot, the copy takes the page faults."""
    first = address_of(view) if view else 0
    end = first + len(view)
    for start in range(first - first % mmap.PAGESIZE, end, _STRIDE):
        if _libc.madvise(start, min(_STRIDE, end - start), advice):
            return


class NoRoom(OSError):
    pass


class Reservation:
    """Gives a new file in shared memory all its pages, because touching one that a full tmpfs cannot give is SIGBUS.

    It works in the background, from the file's start on. With `give_way`, which is called every few milliseconds, it
    takes one core. Without, it takes up to four, but if it is `beside` the file's filling at most half of all.
    """

    def __init__(self, descriptor: int, size: int, give_way: Callable[[], object] | None, *, beside: bool) -> None:
        os.ftruncate(descriptor, size)
        cores = len(os.sched_getaffinity(0)) // (2 if beside else 1)
        self._threads = 1 if give_way else max(1, min(_THREADS, cores))
        self._size = size
        self._give_way = give_way
        self._huge = _huge() > mmap.PAGESIZE
        self._changed = threading.Condition()
        self._reserved = 0
        self._error: OSError | None = None
        threading.Thread(target=self._run, args=(os.dup(descriptor),), name="reserve", daemon=True).start()

    def wait(self, end: int) -> None:
        """For the pages before that offset. No step of the work waits for anything but the kernel and `give_way`."""
        with self._changed:
            self._changed.wait_for(lambda: self._reserved >= end or self._error)
            if self._error:
                raise NoRoom(*self._error.args)

    def _run(self, descriptor: int) -> None:
        try:
            with ThreadPoolExecutor(self._threads, "reserve") as threads:
                for end in threads.map(functools.partial(self._stride, descriptor), range(0, self._size, _STRIDE)):
                    with self._changed:
                        self._reserved = end
                        self._changed.notify_all()
        except Exception as error:  # noqa: BLE001 (whatever it is, `wait` must hear of it)
            with self._changed:
                self._error = error if isinstance(error, OSError) else OSError(errno.EIO, str(error))
                self._changed.notify_all()
        finally:
            os.close(descriptor)

    def _stride(self, descriptor: int, start: int) -> int:
        if self._give_way:
            self._give_way()
        length = min(_STRIDE, self._size - start)
        if self._huge and length == _STRIDE and not _collapse(descriptor, start):
            self._huge = False  # each further try might compact memory in vain
        os.posix_fallocate(descriptor, start, length)
        return start + length


def _collapse(descriptor: int, start: int) -> bool:
    for at in range(start, start + _STRIDE, _huge()):
        os.posix_fallocate(descriptor, at, 1)  # the kernel wants one small page to begin with
    view = mapped(descriptor, start, _STRIDE)
    return not _libc.madvise(address_of(view), _STRIDE, _COLLAPSE)
