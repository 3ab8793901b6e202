"""Other users of this machine. They need no account: root may give a process any ids."""

import os
import shlex
import stat
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

from harness import ROOT

TEAM = 61000


@dataclass(frozen=True)
class User:
    uid: int
    groups: tuple[int, ...] = ()

    def command(self, *words, umask=0o022):
        """The words that run a command as this user."""
        groups = f"--groups={','.join(map(str, self.groups))}" if self.groups else "--clear-groups"
        script = [*_reveal_installation(), f"umask {umask:03o}", 'exec "$@"']
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={self.uid}", groups]
        names = ["env", "HOME=/nonexistent", f"USER=u{self.uid}", f"LOGNAME=u{self.uid}", "XDG_STATE_HOME="]
        return ["unshare", "--mount", "sh", "-ec", "\n".join(script), "sh", *become, *names, *map(str, words)]


def _reveal_installation():
    """Python or the checkout may lie in root's home. In the command's own mount namespace, only they are seen there."""
    hidden = {}
    for path in sorted({Path(os.path.realpath(path)) for path in (sys.base_prefix, sys.prefix, ROOT)}):
        if closed := [folder for folder in path.parents if not folder.stat().st_mode & stat.S_IXOTH]:
            hidden.setdefault(closed[-1], []).append(path)
    for folder, paths in hidden.items():
        yield f"exec 9<{shlex.quote(str(folder))}; mount -t tmpfs -o mode=755 none {shlex.quote(str(folder))}"
        for path in paths:
            source, target = shlex.quote(f"/proc/self/fd/9/{path.relative_to(folder)}"), shlex.quote(str(path))
            yield f"mkdir -p {target}; mount --no-canonicalize --rbind {source} {target}"
        yield "exec 9<&-"


def set_acl(folder, *, writers, readers):
    """As `setfacl -m u:UID:rwx,d:u:UID:rwx,...`, which need not be installed."""
    nobody = 0xFFFFFFFF
    named = sorted(
        [*((2, 7, user.uid) for user in writers), *((2, 5, user.uid) for user in readers)], key=lambda e: e[2]
    )
    entries = [(1, 7, nobody), *named, (4, 0, nobody), (16, 7, nobody), (32, 0, nobody)]  # owner, group, mask, others
    for kind in ("access", "default"):
        value = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *entry) for entry in entries)
        os.setxattr(folder, f"system.posix_acl_{kind}", value)
