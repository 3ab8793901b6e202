"""Watches each generation's workers for hangs and stragglers."""

import os
import threading
from pathlib import Path

from slurmflash import progress, watch
from slurmflash.agent.crew import Crew
from slurmflash.agent.duties import Duty
from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.proc import ATTACH
from slurmflash.rendezvous.core import Wish
from slurmflash.rendezvous.records import Phase, State
from slurmflash.watch.hangs import HangWatcher
from slurmflash.watch.post import Post
from slurmflash.watch.probe import Probe
from slurmflash.watch.stragglers import StragglerWatcher


class Watch(Duty):
    def __init__(self, job: Job, node: Node) -> None:
        self._job = job
        self._node = node
        self._crew: Crew | None = None
        self._watchers: tuple[Post, HangWatcher, StragglerWatcher] | None = None

    def environment(self, state: State, local_rank: int) -> dict[str, str]:
        board = self._board(local_rank)
        try:
            board.unlink(missing_ok=True)  # a worker that would not die keeps the old one
            board.write_bytes(bytes(progress.SIZE))
        except OSError as error:
            self._node.console.emit(
                "warning", f"hangs and stragglers go unseen: cannot write {board}: {error.strerror}"
            )
            return {}
        if self._job.command.kind != "program":
            return {progress.VARIABLE: str(board), ATTACH: "slurmflash.watch.worker"}
        search = self._job.config.worker.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        bootstrap = str(Path(watch.__file__).with_name("bootstrap"))
        return {progress.VARIABLE: str(board), "PYTHONPATH": os.pathsep.join(filter(None, [bootstrap, search]))}

    def poll(self, state: State, crew: Crew | None) -> Wish | None:
        if crew is not self._crew:
            self.close(state)
            self._crew, self._watchers = crew, self._start(state, crew) if crew else None
        if not self._watchers:
            return None
        post, hangs, stragglers = self._watchers
        if not state.training or state.generation != post.state.generation:
            self.close(state)
            return None
        post.state = state
        stragglers.resumable = state.checkpoints or self._node.keeper.used or self._node.keeper.asked
        return (hangs.wish or stragglers.wish) if state.phase is Phase.RUNNING else None

    def close(self, state: State | None) -> None:
        if self._watchers:
            self._watchers[0].ended.set()
        self._watchers = None

    def _board(self, local_rank: int) -> Path:
        return progress.board_path(self._node.home.path, local_rank)

    def _start(self, state: State, crew: Crew) -> tuple[Post, HangWatcher, StragglerWatcher]:
        node, config = self._node, self._job.config
        probes = [
            Probe(w.rank, node.me.name, w.child, self._board(local), node.logs.path(crew.attempt, w.rank), w.log)
            for local, w in enumerate(crew.workers)
        ]
        post = Post(node.me, state, probes, node.store, node.console.emit, node.wake)
        hangs, stragglers = HangWatcher(post, config.hang), StragglerWatcher(post, config.straggler)
        threading.Thread(target=hangs.run, name="hangs", daemon=True).start()
        if config.straggler.action != "off" and (len(state.members) > 1 or len(probes) > 1):
            threading.Thread(target=stragglers.run, name="stragglers", daemon=True).start()
        return post, hangs, stragglers


def create(job: Job, node: Node) -> Duty | None:
    return Watch(job, node) if job.config.hang.watch else None
