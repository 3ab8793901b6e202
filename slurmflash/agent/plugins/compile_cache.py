"""Moves the workers' bundles of compile caches between this node and the run's store, on a thread of its own.

Workers never touch the store. A node reads when it takes a group rank up, and writes when a worker has compiled.
"""

import contextlib
import math
import os
import queue
import shutil
import threading
from collections.abc import Iterator
from pathlib import Path

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.compile_cache import FETCHED, FETCHING, KEPT, MADE, VARIABLE, storage
from slurmflash.errors import SlurmflashError
from slurmflash.proc import ATTACH
from slurmflash.rendezvous.records import State

_CLOSE_S = 10


class CompileCache(Plugin):
    def __init__(self, job: Job, node: Node) -> None:
        self._node = node
        self._attach = {} if job.command.kind == "program" else {ATTACH: "slurmflash.watch.worker"}
        self._folder = node.home.path / "compile"
        self._rank: int | None = None  # the group rank that it last took up
        self._work: queue.SimpleQueue[tuple[int, bool] | None] = queue.SimpleQueue()  # None: only store
        self._closing = threading.Event()
        shutil.rmtree(self._folder, ignore_errors=True)  # an earlier agent's
        self._thread = threading.Thread(target=self._run, name="compile cache", daemon=True)
        self._thread.start()

    def environment(self, state: State, local_rank: int) -> dict[str, str]:
        if (rank := state.rank(self._node.me)) is not None and rank != self._rank:
            self._rank = rank
            with contextlib.suppress(OSError):
                self._folder.mkdir(exist_ok=True)
                for local in range(self._node.me.workers):
                    self._path(local, FETCHING).touch()
            self._work.put((rank, rank == 0 and not state.former_members))
        return {VARIABLE: str(self._path(local_rank, "")), **self._attach}

    def poll(self, state: State, group: WorkerGroup | None) -> None:
        with contextlib.suppress(OSError):
            if self._work.empty() and any(name.endswith(MADE) for name in os.listdir(self._folder)):
                self._work.put(None)

    def close(self, state: State | None) -> None:
        self._closing.set()
        self._work.put(None)
        self._thread.join(_CLOSE_S)

    def _path(self, local_rank: int, ending: str) -> Path:
        return self._folder / f"{local_rank}{ending}"

    def _run(self) -> None:
        rank = None
        while True:
            if work := self._work.get():
                self._fetch(rank := work[0], prune=work[1])
            last = self._closing.is_set()
            if rank is not None:
                with self._warning("kept for other nodes and jobs"):
                    self._store(rank)
            if last:
                return

    def _fetch(self, rank: int, *, prune: bool) -> None:
        node, ranks = self._node, range(self._node.me.workers)
        with self._warning("loaded, so the workers compile anew"):
            try:
                for local in ranks:
                    self._path(local, FETCHED).unlink(missing_ok=True)
                    self._path(local, KEPT).unlink(missing_ok=True)
                if not (key := storage.read_key(node.store)):
                    return
                bundles = storage.Bundles(node.store, node.run.id, key)
                names = bundles.names(rank) or bundles.names(0)  # after the job has grown, the best guess
                wanted = {local: names[local] for local in ranks if local in names}
                for name in set(wanted.values()):
                    first, *others = (self._path(local, FETCHED) for local in wanted if wanted[local] == name)
                    (partial := self._folder / "partial").write_bytes(bundles.get(name))
                    for path in others:
                        path.hardlink_to(partial)
                    partial.replace(first)
                if wanted:
                    node.console.emit("compile_cache", action="fetched", bundles=len(set(wanted.values())))
                if prune:  # as the workers are still waiting, this job has stored nothing
                    bundles.prune()
            finally:
                for local in ranks:
                    self._path(local, FETCHING).unlink(missing_ok=True)

    def _store(self, rank: int) -> None:
        if not (made := sorted(self._folder.glob(f"*{MADE}"), key=lambda path: path.stat().st_mtime_ns)):
            return
        try:
            self._closing.wait(math.log2(1 + rank))  # so that most nodes find that another has stored the same
            node, names = self._node, {}
            bundles = storage.Bundles(node.store, node.run.id, storage.make_key(node.store))
            for local, file in {int(file.name.partition(".")[0]): file for file in made}.items():
                names[local] = file.name.split(".")[1]
                bundles.put(names[local], file)
            bundles.name(rank, names)
            node.console.emit("compile_cache", action="stored", bundles=len(set(names.values())))
        finally:
            for file in made:
                file.unlink(missing_ok=True)

    @contextlib.contextmanager
    def _warning(self, failed: str) -> Iterator[None]:
        try:
            yield
        except (SlurmflashError, OSError) as error:
            self._node.console.emit("warning", f"the caches of torch.compile are not {failed}: {error}")


def create(job: Job, node: Node) -> Plugin | None:
    return CompileCache(job, node) if job.config.worker.compile_cache else None
