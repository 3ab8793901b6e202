"""slurmflash and its peers behind one interface. Each method returns the seconds that count.

As a program, it serves DLRover from its own environment: contenders.py STATE FOLDER
"""

import contextlib
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import states
import torch
import torch.distributed.checkpoint as dcp
from common import HERE, ISOLATED, TOOLS, timed
from states import State, plain, tensors
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

warnings.filterwarnings("ignore", "torch.distributed is disabled|Detected an existing checkpoint")


def forget(folder: Path) -> None:
    """Drops the files from the page cache, as on a node that has not written them."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


class Floor:
    def __init__(self, state: State) -> None:
        self._tensors = tensors(plain(state))
        self._warm = [tensor.clone() for tensor in self._tensors]

    def save(self) -> float:
        return timed(lambda: states.copy(self._warm, self._tensors))

    def write(self, path: Path) -> float:
        def write() -> None:
            with path.open("wb", buffering=0) as file:
                for tensor in self._warm:
                    file.write(tensor.numpy().data)
                os.fsync(file.fileno())

        path.unlink(missing_ok=True)
        return timed(write)


class Flash:
    def __init__(self, state: State, folder: Path | str | None, **settings: Any) -> None:
        from slurmflash import Checkpointer

        self.ckpt, self._state = Checkpointer(folder, **settings), state
        self._step = 0

    def save(self, persist: bool = False) -> float:
        self._step += 1
        return timed(lambda: self.ckpt.save(self._step, self._state, persist=persist))

    def commit(self) -> float:
        return self.save(persist=True) + timed(self.ckpt.wait)

    def load(self) -> float:
        return timed(lambda: self.ckpt.load(self._state))


class Dcp:
    """Its async save, with a stager that keeps its buffers."""

    def __init__(self, state: State, folder: Path) -> None:
        self._state, self.folder = state, folder
        self._stager = DefaultStager(StagingOptions(False, False, False, False))

    def save(self) -> float:
        began = time.perf_counter()
        writing: Any = dcp.async_save(plain(self._state), checkpoint_id=self.folder, async_stager=self._stager)
        blocked = time.perf_counter() - began
        writing.result()
        return blocked

    def commit(self) -> float:
        return timed(self.save)

    def load(self) -> float:
        return timed(lambda: dcp.load(plain(self._state), checkpoint_id=self.folder))


class TorchSave:
    def __init__(self, state: State, folder: Path) -> None:
        folder.mkdir()
        self._state, self.folder = state, folder

    def save(self) -> float:
        (path := self.folder / "state.pt").unlink(missing_ok=True)
        seconds = timed(lambda: torch.save(plain(self._state), path))
        forget(self.folder)  # else the kernel writes it during the next contender's turn
        return seconds

    def load(self) -> float:
        def load() -> None:
            states.copy(tensors(plain(self._state)), tensors(torch.load(self.folder / "state.pt", mmap=True)))

        return timed(load)


class _Dlrover:
    def __init__(self, state: State, folder: Path) -> None:
        from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

        self._ckpt, self._to = DdpCheckpointer(str(folder)), StorageType
        self._state, self._tracker = state, folder / "dlrover_latest.txt"
        self._step = 0

    def save(self, to: str = "MEMORY") -> float:
        self._step += 1
        return timed(lambda: self._ckpt.save_checkpoint(self._step, plain(self._state), storage_type=self._to[to]))

    def commit(self) -> float:
        began = time.perf_counter()
        self.save("DISK")
        while not (self._tracker.exists() and self._tracker.read_text() == str(self._step)):
            if time.perf_counter() - began > 120:
                raise TimeoutError("waited 120 s for DLRover's commit")
            time.sleep(0.01)  # its own wait looks only every 3 s
        return time.perf_counter() - began

    def load(self) -> float:
        return timed(lambda: states.copy(tensors(plain(self._state)), tensors(self._ckpt.load_checkpoint())))


class Dlrover:
    def __init__(self, process: subprocess.Popen[str], log: Path) -> None:
        self._process, self._log = process, log

    def ask(self, method: str) -> float:
        assert self._process.stdout
        print(method, file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            raise RuntimeError(f"DLRover has ended: {self._log.read_text()[-2000:]}")
        return float(answer)


@contextlib.contextmanager
def dlrover(state: str, folder: Path) -> Iterator[Dlrover]:
    command = [*ISOLATED, TOOLS / "dlrover/bin/python", HERE / "contenders.py", state, folder]
    with (log := folder.with_suffix(".log")).open("w") as errors:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True)
    try:
        (peer := Dlrover(process, log)).ask("ready")
        yield peer
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    served = _Dlrover(states.make(sys.argv[1]), Path(sys.argv[2]))
    for line in sys.stdin:
        print(0 if line == "ready\n" else getattr(served, line.strip())(), file=answers)
