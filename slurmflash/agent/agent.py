"""The agent's loop: it makes this node's workers match the newest state, and tells the rendezvous how they do.

The loop never touches the store. A signal handler and every other thread only set a fact and wake it.
"""

import contextlib
import dataclasses
import os
import queue
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from slurmflash.agent import duties, environment, provenance, story
from slurmflash.agent.crew import Crew
from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.errors import Status
from slurmflash.net import address
from slurmflash.proc.signals import on_stop
from slurmflash.rendezvous.core import Local, Participant, Wish
from slurmflash.rendezvous.driver import Driver, Executor
from slurmflash.rendezvous.records import Cause, Outcome, Phase, State
from slurmflash.store import open_store

_ECHO_WAIT_S = 2  # for the true cause to show itself, before workers are killed over an echo
_FAILURE_GRACE_S = 2
_LINGER_S = 5  # a node that leaves lends its memory this long
_BUSY_S, _IDLE_S = 0.05, 1
_DRAIN_S = 3
_DEAF_AFTER_S = 60


class Agent:
    def __init__(self, job: Job, name: str) -> None:
        self._job = job
        self._wakes: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to use in a signal handler
        self._signal = ""
        on_stop(self._on_signal)
        self._node = Node(job, name, self._wake)
        self._emit = self._node.console.emit
        self._participant = Participant(self._node.me, job.launch, job.policy)
        # The next tick is the retry, and a request must fail well before we could be taken for dead.
        patience = max(job.policy.dead_after / 4, 2)
        store = open_store(job.config.run.dir, retry_for=0, request_timeout=patience, coordinates=True)
        executor = Executor(store, lambda text: self._emit("warning", text))
        self._driver = Driver(self._participant, executor, self._wake)
        self._duties = duties.create_all(job, self._node)
        self._recorder = provenance.Recorder(self._node.store, job.command, self._emit)
        self._local = Local()
        self._stop: Wish | None = None
        self._started = -1  # the last generation whose workers were started
        self._state: State | None = None
        self._since = time.monotonic()  # of the current state
        self._needed_store: float | None = None
        self._crew: Crew | None = None
        self._draining: threading.Thread | None = None
        self._listener: socket.socket | None = None
        self._announced = False
        self._warned = False  # that nothing tells the script to resume
        self._leaving_since = 0.0
        self._flushed = (-1, "")

    def run(self) -> tuple[Outcome, State | None]:
        me = self._node.me
        facts = {"pid": os.getpid(), "address": me.address, "python": sys.executable, "began": self._job.began}
        self._emit("agent", incarnation=me.incarnation, **facts)
        self._node.bell.listen(me, self._driver.wake)
        threading.Thread(target=self._driver.run, name="rendezvous", daemon=True).start()
        while not (outcome := self._step()):
            ending = self._crew and self._state and self._state.phase is Phase.FORMING
            with contextlib.suppress(queue.Empty):
                self._wakes.get(timeout=_BUSY_S if ending else _IDLE_S)
        while not self._dismiss(0):
            time.sleep(_BUSY_S)
        if self._draining:
            self._draining.join(_DRAIN_S)
        self._recorder.close(_DRAIN_S)
        state = self._state
        for duty in self._duties:
            duty.close(state)
        self._emit("exit", status=outcome.status, reason=outcome.text)
        if not (state and state.phase is Phase.CLOSED) and self._job.supervised:
            self._node.console.say(outcome.text)
        self._node.close(keep_slots=not (state and (state.saved or (state.training and self._local.leaving))))
        return outcome, state

    def _wake(self) -> None:
        self._wakes.put(None)

    def _on_signal(self, name: str) -> None:
        self._signal = name
        self._wake()

    def _note(self, **facts: Any) -> None:
        self._local = dataclasses.replace(self._local, **facts)

    def _step(self) -> Outcome | None:
        if self._participant.verdict:
            return self._participant.verdict
        if self._signal and not (self._stop or self._local.leaving):
            self._heed_signal()
        state = self._participant.state
        if state and state is not self._state:
            if not (state.training or state.phase is Phase.SAVING) or self._clear_for(state):
                self._adopt(state)
        if self._crew:
            self._observe(self._crew)
        if state := self._state:
            due = state.training and self._node.me in state.members and self._started != state.generation
            if due and not self._signal and all([duty.may_start(state) for duty in self._duties]):  # noqa: C419
                self._start(state)
            elif due and state.phase is Phase.PAUSING:
                self._note(parked=state.generation)
            self._consult(state)
            if state.phase is Phase.CLOSED:
                return state.outcome
            if state.phase is Phase.FORMING:
                self._get_ready(state)
        self._note(saved=self._flushed[0], save_error=self._flushed[1])
        self._driver.tell(self._local)
        return self._overdue()

    def _heed_signal(self) -> None:
        self._emit("signal", name=self._signal)
        self._leaving_since = time.monotonic()
        if self._job.signals_job:
            text = f"{self._node.me.name} received {self._signal}"
            outcome = Outcome(status=Status.STOPPED, text=text, signalled=True)
            self._stop = Wish(generation=-1, cause=Cause(kind="stop", text=text), now=True, outcome=outcome)
        else:
            self._note(leaving=True)

    def _consult(self, state: State) -> None:
        wishes = [self._stop, *(duty.poll(state, self._crew) for duty in self._duties)]
        if state.training and self._participant.all_finished == state.generation:
            if self._node.keeper.noticed:  # they stopped because they were told to, so work may be left
                self._note(parked=state.generation)
            elif all(duty.may_finish(state) for duty in self._duties):
                self._note(accepted=state.generation)
        self._note(wish=max(filter(None, wishes), key=lambda wish: (wish.now, bool(wish.outcome)), default=None))

    def _clear_for(self, state: State) -> bool:
        """Workers of another generation are still here if the job moved on while we were cut off."""
        return self._crew is None or self._crew.generation == state.generation or self._dismiss(0)

    def _adopt(self, state: State) -> None:
        node, previous = self._node, self._state
        self._state, self._since = state, time.monotonic()
        first = state.members[:1] == (node.me,)
        if state.by == node.me or (state.by is None and first):
            self._emit("state", **_event_fields(state))
        if text := story.news(state):
            node.console.say(text, show=first or not self._job.shared_console)
        if state.phase in (Phase.FORMING, Phase.CLOSED):
            return
        if previous is None or previous.generation != state.generation:
            node.enter(state)
            if state.phase is Phase.SAVING and first:
                _background(lambda: self._flush(state.generation))
        node.keeper.parking = state.phase is Phase.PAUSING

    def _flush(self, generation: int) -> None:
        failure = self._node.keeper.flush(generation)
        self._flushed = max(self._flushed, (generation, failure))  # that of an earlier generation may end later
        self._wake()

    def _save_without_store(self, state: State) -> None:
        """The whole job has been signalled, so every agent comes here. `ckpt.dir` may well be working."""
        generation = state.generation + 1  # a number that the log never gives to a generation with workers
        if self._node.keeper.peers.world.generation != generation and self._dismiss(0):
            self._node.enter(msgspec.structs.replace(state, phase=Phase.SAVING, generation=generation))
            if state.members[0] == self._node.me:
                _background(lambda: self._flush_without_store(generation))

    def _flush_without_store(self, generation: int) -> None:
        if failure := self._node.keeper.flush(generation):
            self._emit("warning", f"the last save is not committed: {failure}")

    def _start(self, state: State) -> None:
        job, node = self._job, self._node
        first = state.members[0] == node.me
        listener, self._listener = self._listener, None
        if listener and not (first and environment.hosts_store(job)):
            listener.close()  # rank 0 may now bind the port
            listener = None
        again = state.attempt > state.first_attempt
        more = tuple(job.config.worker.resume_args) if again else ()
        command = msgspec.structs.replace(job.command, args=job.command.args + more)
        environments = environment.for_workers(job, state, node.me, node.run_id, node.home.socket)
        for local_rank, variables in enumerate(environments):
            for duty in self._duties:
                variables |= duty.environment(state, local_rank)
        self._started = state.generation
        self._crew = Crew(node.spawner, state, node.me.name, command, environments, listener, node.logs, node.console)
        self._announced = False
        if listener:
            listener.close()
        self._note(failure=None)
        if first:
            self._recorder.note(state.attempt)
            if again and state.restarts and not (more or state.checkpoints or self._warned):
                self._warned = True
                self._emit(
                    "warning",
                    "the script has not used slurmflash's Checkpointer, and worker.resume_args is empty: "
                    "unless it finds its own checkpoint, it starts again from the beginning",
                )

    def _observe(self, crew: Crew) -> None:
        keeper, state = self._node.keeper, self._state
        if not self._announced and all(worker.child.pid for worker in crew.workers):
            self._announced = True
            self._emit("workers", attempt=crew.attempt, pids={str(w.rank): w.child.pid for w in crew.workers})
        if (failure := crew.failure()) and failure != self._local.failure:
            self._note(failure=failure)
            self._emit("failure", attempt=crew.attempt, failure=msgspec.to_builtins(failure))
        if crew.finished and not self._signal:
            self._note(finished=crew.generation)
        if state and state.phase is Phase.PAUSING:
            waited = time.monotonic() - self._since > self._job.config.rdzv.park_timeout
            listens = keeper.used or keeper.asked or self._local.finished == crew.generation
            # One that takes no notice is stopped at once, but only after it has had the time to show that.
            deaf = (
                not listens and not state.checkpoints and state.members[0] == self._node.me and crew.age > _DEAF_AFTER_S
            )
            if keeper.parked or waited or deaf:
                self._note(parked=crew.generation)

    def _get_ready(self, state: State) -> None:
        if self._local.ready == state.seq:
            return
        if self._crew:
            echo = state.cause.failure and state.cause.failure.secondary and not self._signal
            explained = (failure := self._local.failure) and not failure.secondary
            if echo and not explained and self._crew.survivors() and time.monotonic() < self._since + _ECHO_WAIT_S:
                return
            # Scripts with their own checkpoints get SIGTERM first, as under torchrun.
            grace = 0 if self._node.keeper.used else self._job.config.worker.stop_grace
            if not self._dismiss(min(grace, _FAILURE_GRACE_S) if state.cause.kind in ("failure", "lost") else grace):
                return
        keeper = self._node.keeper
        self._listener = self._listener or address.listen(self._node.me.address)
        port = self._listener.getsockname()[1]
        self._note(step=keeper.highest_step, checkpoints=bool(keeper.caches()), held_back=self._started < 0)
        self._note(ready=state.seq, master_port=port)

    def _dismiss(self, grace: float) -> bool:
        if not (crew := self._crew):
            return True
        if not crew.end(grace):
            return False
        self._observe(crew)
        if stuck := crew.survivors():
            self._emit("warning", f"worker processes {stuck} survive SIGKILL; they may be stuck in a driver")
        self._crew = None
        self._draining = _background(lambda: crew.drain(_DRAIN_S))
        self._node.logs.publish(self._draining, crew.attempt)
        return True

    def _overdue(self) -> Outcome | None:
        """Every wait that the rendezvous cannot bound: for a store that is away, and to leave."""
        now, state, policy = time.monotonic(), self._state, self._job.policy
        away = self._participant.away
        lost = now - self._driver.last_round > max(policy.dead_after / 2, 3 * _IDLE_S)
        why = away[1] if away else "it does not answer"
        if lost != self._node.store_lost:
            self._node.store_lost = lost
            text = f"cannot reach {self._job.config.run.dir} ({why}); training goes on, and no node is judged"
            self._emit(*(("warning", text) if lost else ("store_back", f"{self._job.config.run.dir} is back")))
        untroubled = state and state.training and not self._local.failure and self._local.finished != state.generation
        self._needed_store = (self._needed_store or now) if lost and not untroubled else None
        if self._needed_store and now - self._needed_store > policy.timeout:
            text = f"waited {policy.timeout:g} s (rdzv.timeout) for {self._job.config.run.dir}: {why}"
            return Outcome(
                status=Status.FAILED, text=text + (f"; {self._local.failure}" if self._local.failure else "")
            )
        if not self._signal:
            return None
        if lost and state and state.training and self._job.signals_job:
            self._save_without_store(state)
        busy = state and not lost and (state.phase is Phase.SAVING or self._crew or state.outcome)
        if busy:
            self._leaving_since = now
        patience = self._job.config.worker.stop_grace if lost else _LINGER_S if state else 0
        if lost and self._node.keeper.flushing:
            patience = max(patience, self._job.config.ckpt.timeout)
        if now - self._leaving_since >= patience and not busy:
            return Outcome(status=Status.STOPPED, text=f"{self._node.me.name} received {self._signal}, and leaves")
        return None


def _background(work: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


def _event_fields(state: State) -> dict[str, Any]:
    return {
        "seq": state.seq,
        "phase": state.phase,
        "launch": state.launch.id,
        "generation": state.generation,
        "attempt": state.attempt,
        "members": [member.name for member in state.members],
        "spares": [member.name for member in state.spares],
        "cause": msgspec.to_builtins(state.cause),
        "outcome": msgspec.to_builtins(state.outcome),
    }
