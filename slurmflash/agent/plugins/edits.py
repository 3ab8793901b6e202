"""Restarts the workers when the code is edited, while the job waits for that after a `slurmflash restart` that failed.

The first node watches the script, the Python files beside it, and those in the traceback. It compares their
contents, as NFS may show an old modification time for a minute.
"""

import contextlib
import re
import threading
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.rendezvous.core import StopRequest
from slurmflash.rendezvous.records import Cause, State, Update
from slurmflash.store.records import printable

_POLL_S = 1


class Edits(Plugin):
    def __init__(self, job: Job, node: Node) -> None:
        self._node = node
        self._script = None if job.command.kind == "module" else Path(job.command.target)
        self._state: State | None = None
        self._tried: dict[Path, int] = {}  # the checksums of the code that the workers last started with
        self._noted = self._watched = -1  # generations
        self._request: StopRequest | None = None

    def poll(self, state: State, group: WorkerGroup | None) -> StopRequest | None:
        self._state = state
        if state.update is Update.TRYING and state.training and self._noted != state.generation:
            self._noted = state.generation
            if state.members[0] == self._node.me:
                threading.Thread(target=self._note, name="edits", daemon=True).start()
        if state.update is not Update.FAILED:
            self._request = None
        elif self._watched != state.generation and state.members[:1] == (self._node.me,):
            self._watched = state.generation
            threading.Thread(target=self._watch, args=(state,), name="edits", daemon=True).start()
        return self._request

    def _sources(self) -> list[Path]:
        with contextlib.suppress(OSError):
            return [self._script, *self._script.parent.glob("*.py")] if self._script else [*Path().glob("*.py")]
        return []

    def _note(self) -> None:
        self._tried = _checksums(self._sources())

    def _watch(self, state: State) -> None:
        details = state.cause.failure.details if state.cause.failure else ""
        traceback = map(Path, re.findall(r'File "(.+\.py)", line', details))
        before = failed = _checksums([*self._sources(), *traceback]) | self._tried
        while (now := self._state) and now.update is Update.FAILED and now.generation == state.generation:
            found = _checksums(failed)
            if found == before and (edited := [path for path in found if found[path] != failed[path]]):  # and at rest
                cause = Cause(kind="resize", update=True, text=printable(f"{edited[0]} was edited"))
                self._request = StopRequest(generation=state.generation, cause=cause, now=True)
                self._node.wake()
                return
            before = found
            time.sleep(_POLL_S)


def _checksums(paths: Iterable[Path]) -> dict[Path, int]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):  # an editor may be replacing it
            found[path] = zlib.crc32(path.read_bytes())
    return found


def create(job: Job, node: Node) -> Plugin:
    return Edits(job, node)
