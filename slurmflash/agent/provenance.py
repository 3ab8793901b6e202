"""Records each attempt's command and git revision, and warns when they differ from the last one's."""

import functools
import hashlib
import os
import re
import subprocess
import threading
import time

from slurmflash.errors import SlurmflashError
from slurmflash.events import Emit
from slurmflash.proc.command import Command
from slurmflash.proc.exits import describe_exit
from slurmflash.store import Store
from slurmflash.store.records import Record, decode, encode, printable

_GIT_S = 20
_HEAD_START_S = 0.5  # for the workers, before git takes the CPU


class Provenance(Record, frozen=True, kw_only=True):
    attempt: int
    time: float
    command: str  # as given, without worker.resume_args
    folder: str
    revision: str  # a commit, with "+" and a hash of the changes where there are any; empty outside git


class Recorder:
    """Works through the attempts in order, in the background."""

    def __init__(self, store: Store, command: Command, emit: Emit) -> None:
        self._record = functools.partial(_record, store, command=command, emit=emit)
        self._thread: threading.Thread | None = None
        self._closing = threading.Event()

    def note(self, attempt: int) -> None:
        def work(before: threading.Thread | None) -> None:
            self._closing.wait(_HEAD_START_S)
            if before:
                before.join()
            self._record(attempt)

        self._thread = threading.Thread(target=work, args=(self._thread,), name="provenance", daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> None:
        self._closing.set()
        if self._thread:
            self._thread.join(timeout)


def _record(store: Store, attempt: int, command: Command, emit: Emit) -> None:
    code = os.path.dirname(os.path.abspath(command.target)) if command.kind == "script" else os.getcwd()
    now = Provenance(
        attempt=attempt,
        time=time.time(),
        command=printable(str(command)),
        folder=printable(os.getcwd()),
        revision=revision(code, emit),
    )
    emit("provenance", attempt=attempt, command=now.command, revision=now.revision)
    try:
        store.put(f"attempts/{attempt:08}.json", encode(now))
        names = [name for name in store.list("attempts") if re.fullmatch(r"\d{8}\.json", name)]
        if not (last := max((name for name in names if int(name[:8]) < attempt), default=None)):
            return
        before = decode(Provenance, store.get(f"attempts/{last}"), store.url(f"attempts/{last}"))
    except SlurmflashError as error:
        emit("warning", f"cannot compare attempt {attempt} with the one before: {error}")
        return
    for what, old, new in (("command", before.command, now.command), ("git revision", before.revision, now.revision)):
        if old != new:
            emit("warning", f"the {what} changed since attempt {before.attempt}: {old or 'none'} -> {new or 'none'}")


def revision(folder: str, emit: Emit) -> str:
    def git(*words: str) -> bytes:
        command = ["git", "--no-optional-locks", "-C", folder, *words]
        return subprocess.run(command, capture_output=True, check=True, timeout=_GIT_S).stdout

    try:
        commit = git("rev-parse", "HEAD").decode()[:12]
        changes = git("diff-index", "--patch", "--no-ext-diff", "HEAD")
        return f"{commit}+{hashlib.sha256(changes).hexdigest()[:6]}" if changes else commit
    except subprocess.TimeoutExpired:
        emit("warning", f"the git revision is not recorded: git did not answer within {_GIT_S} s")
    except subprocess.CalledProcessError as error:
        if error.returncode < 0:  # otherwise the script is in no repository
            emit("warning", f"the git revision is not recorded: git was {describe_exit(error.returncode)}")
    except OSError:
        pass  # git is not installed
    return ""
