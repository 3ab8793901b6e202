"""Runs unchanged training scripts, and times the lines "step N ..." that their first rank prints."""

import contextlib
import os
import re
import secrets
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import psutil
from common import HERE, ISOLATED, SLURMFLASH, until

from slurmflash import events
from slurmflash.store import open_store

T = TypeVar("T")
EXAMPLES = HERE.parent / "examples"
RANKS = 2
_PATIENCE_S = 300
_DRAIN_S = 0.2
_BY_HAND = 'for rank in $(seq 0 $((WORLD_SIZE - 1))); do RANK=$rank LOCAL_RANK=$rank "$@" & done; wait'


class Script:
    def __init__(self, command: list[Any], folder: Path, env: Mapping[str, Any]) -> None:
        self.folder = folder
        self.lines: list[str] = []
        self.steps: list[tuple[int, float]] = []  # the number of each, and when it was printed
        self.launched = time.time()
        self.process = subprocess.Popen(
            list(map(str, command)),
            cwd=folder,
            env=os.environ | {name: str(value) for name, value in env.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self) -> None:
        for line in self.process.stdout:
            self.lines.append(line)
            if found := re.search(r"step (\d+) loss", line):
                self.steps.append((int(found[1]), time.time()))

    def find(self, pattern: str) -> list[str]:
        return re.findall(pattern, "".join(self.lines))

    def wait_for(self, condition: Callable[[], T], what: str) -> T:
        until(lambda: condition() or not self._reader.is_alive(), what, _PATIENCE_S)
        if not (value := condition()):
            raise RuntimeError(f"the job ended before {what}")
        return value

    def step_at(self, index: int) -> float:
        return self.wait_for(lambda: self.steps[index:], "a step")[0][1]

    def weights(self) -> str:
        """The hash that it prints at its end."""
        self.process.wait(_PATIENCE_S)
        return self.wait_for(lambda: self.find(r"weights (\w{16})"), "its weights")[-1]

    def events(self, kind: str) -> list[dict[str, Any]]:
        return [event for event in events.read(open_store(f"{self.folder}/run")) if event["kind"] == kind]

    def family(self) -> list[psutil.Process]:
        return psutil.Process(self.process.pid).children(recursive=True)

    def workers(self) -> list[psutil.Process]:
        """By rank."""
        if self.process.args[0] != ISOLATED[0]:

            def living() -> list[int]:
                pids = [list(event["pids"].values()) for event in self.events("workers")]
                return pids and all(map(psutil.pid_exists, pids[-1])) and pids[-1]

            return list(map(psutil.Process, self.wait_for(living, "the workers' event")))
        ranks: dict[str, psutil.Process] = {}
        for process in sorted(self.family(), key=lambda process: len(process.parents())):
            with contextlib.suppress(psutil.Error, KeyError):
                ranks.setdefault(process.environ()["RANK"], process)
        return [ranks[rank] for rank in sorted(ranks)]

    def standbys_ready(self) -> bool:
        return len({event["local_rank"] for event in self.events("standby")}) == RANKS

    def kill_to_step(self, ready: Callable[[], object] = lambda: True, *, lines: int = 1) -> float:
        """Holds the workers until `ready`, which leaves the cores free as a GPU would. Then it kills the first."""
        workers = self.workers()
        for worker in workers:
            worker.suspend()
        self.wait_for(ready, "its standbys")
        time.sleep(_DRAIN_S)
        before, killed = len(self.steps), time.time()
        workers[0].kill()
        for worker in workers[1:]:
            with contextlib.suppress(psutil.NoSuchProcess):
                worker.resume()
        return self.step_at(before + lines - 1) - killed


@contextlib.contextmanager
def started(command: list[Any], folder: Path, **env: Any) -> Iterator[Script]:
    script = Script(command, folder, env)
    try:
        yield script
    except Exception as error:
        error.add_note("".join(script.lines)[-4000:])
        raise
    finally:
        if script.process.poll() is None:
            for process in [*script.family(), script.process]:
                with contextlib.suppress(psutil.Error):
                    process.kill()
        script.process.wait()


def new_folder(parent: Path) -> Path:
    (folder := parent / secrets.token_hex(4)).mkdir()
    return folder


def under_slurmflash(folder: Path, words: list[Any], *settings: str, **env: Any) -> Any:
    """Checks are off, as they come only before the first step. Shared memory is the default."""
    ours = [f"run.dir={folder}/run", f"worker.per_node={RANKS}", "check.on_start=false", *settings]
    return started([*SLURMFLASH, "run", *ours, "--", *words], folder, **env)


def without_a_launcher(folder: Path, words: list[Any], ranks: int = RANKS, **env: Any) -> Any:
    """The quickest cold start: only the ranks' own interpreters."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free.getsockname()[1], "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "none"}
    return started(["sh", "-c", _BY_HAND, "sh", sys.executable, "-u", *words], folder, OMP_NUM_THREADS=1, **env)


def same_weights(*hashes: str) -> str:
    if len(set(hashes)) > 1:
        raise AssertionError(f"the runs ended with different weights: {hashes}")
    return f"ends bit-equal to an undisturbed run (weights {hashes[0]})"
