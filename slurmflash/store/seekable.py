"""The position in a read-only file, for libraries that want a file where we have a view or ranges of an object."""

import io


class Seekable(io.RawIOBase):
    """Subclasses read from `at`, and move it on."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = offset + (0, self.at, self.size)[whence]
        return self.at
