"""What a script's exit means: wrong arguments, `worker.fatal_exit_codes`, and `run.done_file`."""

import threading

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.config.values import location
from slurmflash.errors import SlurmflashError, Status
from slurmflash.rendezvous.core import StopRequest
from slurmflash.rendezvous.records import Cause, Outcome, State
from slurmflash.store import open_store
from slurmflash.store.records import printable


class Exits(Plugin):
    def __init__(self, job: Job, node: Node) -> None:
        self._node = node
        self._fatal = job.config.worker.fatal_exit_codes
        self._done_file = job.config.run.done_file and location("run.done_file", job.config.run.done_file)
        self._group: WorkerGroup | None = None
        self._stop_request: StopRequest | None = None
        self._looked = self._found = -1  # generations

    def poll(self, state: State, group: WorkerGroup | None) -> StopRequest | None:
        self._group = group or self._group  # a worker may exit just as its group is released
        first = self._group and state.restarts == 0 and len(state.members) == 1
        for worker in self._group.workers if self._group and not self._stop_request else ():
            if not (failure := worker.failure):
                continue
            child = worker.child
            # An exception gives status 1 as well, but one that a lost peer has caused is not the script's choice.
            if child.pid and child.failed_with in self._fatal and not (child.details and failure.secondary):
                status = f" (exit status {child.failed_with})" if child.details else ""
                text = f"{failure}{status}, which is in worker.fatal_exit_codes"
            elif child.usage_error and first:
                # Later on, or on one node of several, the fault may be that node's, such as a stale mount.
                text = f"{failure}; the script refused its arguments, so it is not restarted"
            else:
                continue
            cause = Cause(kind="failure", text=str(failure), failure=failure)
            outcome = Outcome(status=Status.FAILED, text=text)
            self._stop_request = StopRequest(generation=failure.generation, cause=cause, now=True, outcome=outcome)
        return self._stop_request

    def may_finish(self, state: State) -> bool:
        if self._done_file and self._looked != state.generation:
            self._looked = state.generation
            threading.Thread(target=self._look, args=(state.generation,), daemon=True).start()
        return not self._done_file or self._found == state.generation

    def _look(self, generation: int) -> None:
        folder, _, name = self._done_file.rpartition("/")
        try:  # by listing, which NFS answers without delay
            missing = "" if name in open_store(folder or "/").list() else f"{self._done_file} does not exist"
        except SlurmflashError as error:
            missing = str(error)
        if missing:
            text = printable(f"the script exited with 0, but it was interrupted: {missing} (run.done_file)")
            outcome = Outcome(status=Status.STOPPED, text=text, resumable=True)
            self._stop_request = StopRequest(
                generation=generation, cause=Cause(kind="stop", text=text), now=True, outcome=outcome
            )
        else:
            self._found = generation
        self._node.wake()


def create(job: Job, node: Node) -> Plugin:
    return Exits(job, node)
