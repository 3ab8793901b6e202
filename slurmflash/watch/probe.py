"""The agent's view of one worker: its board, whether it is stopped, and its stacks. None of it needs ptrace."""

import contextlib
import functools
import json
import math
import mmap
import os
import re
import socket
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil

from slurmflash import progress
from slurmflash.net.client import short_path
from slurmflash.proc.spawner import Child
from slurmflash.store.records import printable
from slurmflash.watch import DUMP_SIGNAL
from slurmflash.watch.records import GroupProgress, Operation, Rank

_ANSWER_S = 2
_DUMP_POLL_S = 0.05
_OURS = re.compile(r"slurmflash/(proc/(parent|runner|warm_worker)|watch/\w+)\.py$|^<frozen runpy>$")
_DUMPED_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')

Condition = Literal["running", "stopped", "exited", "unwatched"]


class WorkerProbe:
    def __init__(
        self, rank: int, node: str, child: Child, board: Path, memory: mmap.mmap | None, log: str, log_url: str
    ) -> None:
        self.rank = rank
        self._node = node
        self._child = child
        self._board = board  # the worker's socket and stack dump lie beside it
        self._memory = memory
        self._flight, self._flight_url = (f"{os.path.dirname(at)}/flight-record-{rank}" for at in (log, log_url))
        self._seen: tuple[int, Condition] = (0, "running")
        self._since = time.monotonic()

    def read(self, since: int | None = None) -> progress.Reading:
        return progress.read(self._memory[:], since) if self._memory else progress.Reading()

    def follow(self, child: Child) -> None:
        """A worker that is restarted alone is a new process."""
        self._child = child

    def forget(self) -> None:
        """The time so far does not count as quiet."""
        self._since = time.monotonic()

    def glance(self) -> Rank:
        """Call it every tick: quiet time runs from the first glance that saw the worker as it is now."""
        reading = self.read()
        moves = self._seen[1] == "running" and 0 < self._seen[0] < reading.beats and self._child.status is None
        seen = (reading.beats, "running" if moves else self._condition(reading.pid))
        if seen != self._seen:
            self._seen = seen
            self.forget()
        return Rank(
            rank=self.rank,
            node=self._node,
            state=seen[1],
            quiet=time.monotonic() - self._since,
            steps=reading.steps,
            saved=reading.saved,
            phase=reading.phase,
            allowance=reading.allowance if reading.phase and math.isfinite(reading.allowance) else None,
            waiting=reading.waiting,
        )

    def examine(self) -> dict[str, Any]:
        """The fields of a `Rank` that a glance leaves out. It takes a few seconds at most."""
        if self._seen[1] != "running":
            return {}
        notes, family = [], self._family()
        threads, fields = self._ask(self._flight)
        if not threads:
            pid = self.read().pid
            threads = self._dump(pid) if pid in family else {}  # a pid from another namespace is a stranger's here
            notes.append("in native code that holds the GIL" if threads else "it does not give its stack")
        for pid in family:
            if (status := _status(pid)) == psutil.STATUS_STOPPED:
                notes.append(f"its process {pid} is stopped")
            elif status == psutil.STATUS_DISK_SLEEP:
                notes.append("in the kernel, waiting for storage or a driver")
        stacks = {printable(name): _shown(frames) for name, frames in threads.items()}
        main = stacks.pop(next(iter(stacks)), ()) if stacks else ()
        if fields.get("flight"):
            fields["flight"] = printable(self._flight_url)
        return fields | {"stack": main, "threads": stacks, "note": "; ".join(dict.fromkeys(notes))}

    def operations(self) -> tuple[Operation, ...]:
        """Cheaper than `examine`, as it takes no stacks and writes no file."""
        return tuple(self._ask("")[1].get("operations", ())) if self._seen[1] == "running" else ()

    def _condition(self, watched: int) -> Condition:
        if self._child.status is not None:
            return "exited"
        statuses = {pid: _status(pid) for pid in {self._child.pid, watched} if pid}
        if psutil.STATUS_STOPPED in statuses.values():
            return "stopped"
        return "running" if statuses.get(watched) else "unwatched"

    def _family(self) -> list[int]:
        try:
            return [self._child.pid, *(child.pid for child in psutil.Process(self._child.pid).children(recursive=True))]
        except psutil.Error:
            return []

    def _ask(self, flight: str) -> tuple[dict[str, Any], dict[str, Any]]:
        parts: list[dict[str, Any]] = [{}, {}]
        with contextlib.suppress(OSError, ValueError), socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_ANSWER_S)
            with short_path(f"{self._board}.socket") as path:
                connection.connect(path)
            connection.sendall(json.dumps({"flight": flight}).encode() + b"\n")
            with connection.makefile("rb") as stream:
                for place in range(2):
                    parts[place] = json.loads(stream.readline())
        for name, kind in (("operations", tuple[Operation, ...]), ("groups", dict[str, GroupProgress])):
            if name in parts[1]:
                parts[1][name] = msgspec.convert(parts[1][name], kind)
        return parts[0], parts[1]

    def _dump(self, pid: int) -> dict[str, Any]:
        """By faulthandler, which needs no GIL. It is the second choice, as it is only safe while frames stand still."""
        file, text = Path(f"{self._board}.dump"), b""
        with contextlib.suppress(OSError):
            file.write_bytes(b"")
            os.kill(pid, DUMP_SIGNAL)
            for _ in range(int(_ANSWER_S / _DUMP_POLL_S)):
                time.sleep(_DUMP_POLL_S)
                if text == (text := file.read_bytes()) and text:
                    break
        blocks = [block for block in text.decode(errors="replace").split("\n\n") if block.strip()]
        # The oldest thread comes last, and so does the outermost frame.
        return {block.split(" (")[0]: _DUMPED_FRAME.findall(block)[::-1] for block in reversed(blocks)}


_process = functools.lru_cache(psutil.Process)  # making one reads /proc too; `status` does not mind a reused pid


def _status(pid: int) -> str:
    try:
        return str(_process(pid).status())
    except psutil.Error:
        return ""


def _shown(frames: Iterable[Sequence[Any]]) -> tuple[str, ...]:
    return tuple(printable(f"{file}:{line} in {name}") for file, line, name in frames if not _OURS.search(file))
