"""The agent's end of the workers' parent process."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from slurmflash.bundled import module_command
from slurmflash.proc import LONGEST_MESSAGE

_TITLE_ROOM = " " * 400  # a process title can only be as long as the arguments that it replaces
_EXIT_S = 5


@dataclass
class Child:
    id: int
    output: int  # a pipe with its stdout and stderr, for the caller to read and close
    pid: int = 0
    status: int | None = None  # negative for a signal
    failed_at: float | None = None
    summary: str = ""  # of a failure
    details: str = ""
    usage_error: bool = False  # it refused its arguments or settings


class Spawner:
    """Calls `changed`, from a thread of its own, when a child has started, failed or exited."""

    def __init__(
        self,
        environment: Mapping[str, str],
        *,
        warm: bool,
        preload: Sequence[str],
        script: str,
        warn: Callable[[str], None],
        changed: Callable[[], None],
    ) -> None:
        self.alive = True
        self._ready = False
        self._warn = warn
        self._changed = changed
        self._ids = itertools.count()
        self._children: dict[int, Child] = {}
        self._lock = threading.Lock()
        self._control, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [*module_command("slurmflash.proc.parent"), str(theirs.fileno()), _TITLE_ROOM],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._send({"warm": warm, "preload": list(preload), "script": script})
        threading.Thread(target=self._listen, name="spawner", daemon=True).start()
        threading.Thread(target=self._watch, name="spawner-exit", daemon=True).start()

    def spawn(self, job: Mapping[str, Any], listener: socket.socket | None = None) -> Child:
        """`job` has the kind, target and args of a command, its `env` and a `title`."""
        read, write = os.pipe()
        child = Child(next(self._ids), read)
        with self._lock:
            if self.alive:
                self._children[child.id] = child
            else:
                _orphan(child)
        self._send({**job, "id": child.id}, [write, *([listener.fileno()] if listener else [])])
        os.close(write)
        return child

    def signal(self, children: Iterable[Child], number: int) -> None:
        """SIGKILL goes to each child's whole process group."""
        self._send({"signal": number, "ids": [child.id for child in children]})

    def close(self) -> None:
        """Ends the parent and all its descendants."""
        self.alive = False
        with contextlib.suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        try:
            self._process.wait(_EXIT_S if self._ready else 0)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _send(self, message: Mapping[str, Any], descriptors: Sequence[int] = ()) -> None:
        with contextlib.suppress(ConnectionError):  # `_watch` deals with the parent's death
            socket.send_fds(self._control, [json.dumps(message).encode()], descriptors)

    def _listen(self) -> None:
        with contextlib.suppress(OSError):
            while data := self._control.recv(LONGEST_MESSAGE):
                with self._lock:
                    self._note(json.loads(data))
                self._changed()

    def _note(self, message: dict[str, Any]) -> None:
        if message["event"] == "ready":
            self._ready = True
            if message["why_cold"]:
                self._warn(f"workers start cold, so restarts are slower: {message['why_cold']}")
        elif child := self._children.get(message["id"]):
            if message["event"] == "started":
                child.pid = message["pid"]
                return
            if (status := message["status"]) and child.failed_at is None:
                child.summary = message.get("summary") or _describe(status)
                child.details = message.get("details", "")
                child.usage_error = message.get("usage", False)
                child.failed_at = message["time"]
            if message["event"] == "exited":
                child.status = status
                del self._children[child.id]

    def _watch(self) -> None:
        self._process.wait()
        with self._lock:
            self.alive = False
            while self._children:
                _, child = self._children.popitem()
                if child.pid:
                    with contextlib.suppress(OSError):  # the child died with its parent, but not its group
                        os.killpg(child.pid, signal.SIGKILL)
                _orphan(child)
        self._changed()


def _orphan(child: Child) -> None:
    if child.failed_at is None:
        child.summary, child.failed_at = "the parent process of the workers died", time.time()
    child.status = -signal.SIGKILL


def _describe(status: int) -> str:
    if status > 0:
        return f"exit status {status}"
    name = signal.Signals(-status).name if -status in signal.Signals.__members__.values() else f"signal {-status}"
    return f"killed by {name}" + (" (out of memory, if nobody sent it)" if name == "SIGKILL" else "")
