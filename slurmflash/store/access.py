"""Keeps a group's folder usable by the whole group, whatever the umask of the member who writes in it.

A group's folder is setgid and writable by its group. The kernel passes on its group, but not that access, so with the
usual umask no other member could add to or delete from a new subfolder. A folder with an ACL follows the ACL instead,
and a sticky one says that members must leave each other's files alone.
"""

import contextlib
import os
import stat

_SHARED = stat.S_ISGID | stat.S_IRWXG


def share(made: str | int, root: str) -> None:
    """Gives the group the owner's access to a new file or folder below `root`, if that is a group's folder.

    The direct parent cannot tell: another process may have just made it, and be about to share it.
    """
    with contextlib.suppress(OSError):  # some file systems have no modes to change
        if (top := os.stat(root)).st_mode & (_SHARED | stat.S_ISVTX) == _SHARED:
            new = os.stat(made)
            missing = ((new.st_mode & stat.S_IRWXU) >> 3) & ~new.st_mode
            if missing and new.st_gid == top.st_gid and not _has_acl(root):
                os.chmod(made, stat.S_IMODE(new.st_mode) | missing)


def make_folders(path: str, root: str = "") -> None:
    """As `os.makedirs` with `exist_ok`, sharing what it makes. `root` defaults to the nearest folder that exists."""
    missing, folder = [], os.path.abspath(path)
    while not os.path.lexists(folder):
        missing.append(folder)
        folder = os.path.dirname(folder)
    os.makedirs(path, exist_ok=True)
    for made in missing:
        share(made, root or folder)


def _has_acl(path: str) -> bool:
    with contextlib.suppress(OSError):
        return any(name.startswith("system.posix_acl_") for name in os.listxattr(path))
    return False
