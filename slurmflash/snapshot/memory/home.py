"""A checkpoint server's private folder in shared memory, and the clearing of those whose owners died."""

import contextlib
import hashlib
import os
import re
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

import filelock

from slurmflash.errors import UsageError
from slurmflash.snapshot.memory.seals import is_sealed

_LOCK_S = 2  # another job's sweep may hold the lock for a moment
_UNLINK_S = 1


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]


def home_path(shm_dir: str, run: str, node: str) -> Path:
    return Path(shm_dir, f"slurmflash-{os.getuid()}-{digest(run)}-{node}")


class Home:
    """Raises filelock.Timeout while another process owns the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.socket = str(path / "socket")
        self._claim()

    def claim_again(self) -> None:
        """After the folder, or its files, were deleted."""
        self._lock.release()
        self._claim()

    def _claim(self) -> None:
        path = self.path
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not _private(path):
                raise UsageError(f"{path} is not private to you; set ckpt.shm_dir to another folder")
            self._lock = filelock.FileLock(path / "lock", thread_local=False)
            self._lock.acquire(timeout=_LOCK_S)
            path.chmod(0o700)  # in case it was swept meanwhile, and made again by filelock
            (path / "owner").write_text(f"process {os.getpid()}")
        except filelock.Timeout:
            raise
        except OSError as error:
            raise UsageError(f"ckpt.shm_dir={path.parent} is not usable: {error.strerror}") from None

    def sweep(self) -> list[Path]:
        """Frees what this user's dead jobs of other runs left on this node."""
        ours = "-".join(self.path.name.split("-")[:3])
        swept = []
        for other in abandoned(self.path.parent, but=ours):
            with contextlib.suppress(OSError):
                remove(other)
                swept.append(other)
        return swept

    def leave(self, *, keep_slots: bool) -> None:
        if not keep_slots or not any(map(is_sealed, self.path.glob("*/*.seal"))):
            remove(self.path)
        self._lock.release()


def abandoned(shm_dir: Path, but: str = "/") -> Iterator[Path]:
    """This user's folders that no live process owns, but for those whose name has that text. Each comes locked."""
    for other in sorted(shm_dir.iterdir()):
        if re.match(rf"slurmflash-{os.getuid()}-[0-9a-f]{{12}}-", other.name) and but not in other.name:
            with contextlib.suppress(OSError):  # which a lock that is taken raises too
                if _private(other) and (other / "owner").exists():
                    with filelock.FileLock(other / "lock", blocking=False):
                        yield other


def remove(home: Path) -> None:
    for slot in home.glob("*/*.slot"):
        remove_slot(slot)
    shutil.rmtree(home, ignore_errors=True)


def remove_slot(slot: Path) -> None:
    if slot.is_symlink():  # it was spilled to a disk, which may hang
        thread = threading.Thread(target=_unlink, args=(slot.readlink(),), name="unlink", daemon=True)
        thread.start()
        thread.join(_UNLINK_S)
    slot.unlink(missing_ok=True)


def _unlink(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()


def _private(path: Path) -> bool:
    return not path.is_symlink() and path.stat().st_uid == os.getuid()
