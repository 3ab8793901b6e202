"""Starts a launch's agents, as local processes or as Slurm steps, and reports how the job ended.

It takes no part in the job: the agents go on without it.
"""

import contextlib
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from slurmflash.agent.guard import CRASHES, HEALTHY_S, die_with_parent, on_stop
from slurmflash.agent.job import Job
from slurmflash.agent.main import say, say_closing
from slurmflash.bundled import module_command
from slurmflash.errors import SlurmflashError, Status
from slurmflash.proc.output import Junction
from slurmflash.rendezvous import rules
from slurmflash.rendezvous.driver import newest_state, propose
from slurmflash.rendezvous.records import Cause, Outcome, Phase, State
from slurmflash.slurm import steps
from slurmflash.store import open_store

_POLL_S = 0.05
_LOOK_S = 2
_OUTPUT_S = 3
_STRAGGLER_S = 20  # after the job has ended; the step of a node that was cut off may never end


class Supervisor:
    def __init__(self, job: Job, prefixes: Mapping[str, Sequence[str]], environment: Mapping[str, str]) -> None:
        """`prefixes` has, for each agent's name, the words that run a command on its node."""
        self._job = job
        self._prefixes = prefixes
        self._environment = {**environment, **job.to_environment()}
        self._store = open_store(job.config.run.dir, retry_for=0, request_timeout=10)
        self._running: dict[str, tuple[subprocess.Popen[bytes], float]] = {}
        self._statuses: dict[str, int] = {}
        self._crashes: Counter[str] = Counter()
        self.signal = ""
        self._stop: Outcome | None = None
        self.state: State | None = None
        self._look_now = threading.Event()
        self._junction = Junction(len(prefixes)) if self._prefixes_are_steps else None

    def run(self) -> Outcome:
        on_stop(lambda name: setattr(self, "signal", name))
        for name in self._prefixes:
            self._start(name)
        watcher = threading.Thread(target=self._watch, name="watch", daemon=True)
        watcher.start()
        ended, attended, policy = None, time.monotonic(), self._job.policy
        while self._running and not (ended and time.monotonic() > ended + _STRAGGLER_S):
            time.sleep(_POLL_S)
            self._reap()
            if self.signal and not self._stop:
                self._halt(Outcome(status=Status.STOPPED, text=f"received {self.signal}"))
            if self.state and self.state.phase is Phase.CLOSED:
                ended = ended or time.monotonic()
            if not self._only_spares_run:
                attended = time.monotonic()
            elif time.monotonic() > attended + policy.timeout + policy.dead_after:
                break  # with the store away, spares cannot learn that there is no job to stand by for
        while self._running:
            _, (process, _) = self._running.popitem()
            process.terminate() if self._prefixes_are_steps else process.kill()
        self._look_now.set()
        watcher.join(self._job.policy.dead_after)
        if self._junction:
            self._junction.close(_OUTPUT_S)
        outcome = self._outcome()
        say_closing(self._job, outcome, self.state)
        return outcome

    @property
    def _only_spares_run(self) -> bool:
        state = self.state
        if not (state and state.training):
            return False
        return all(member.name in self._prefixes and member.name not in self._running for member in state.members)

    @property
    def _prefixes_are_steps(self) -> bool:
        return any(self._prefixes.values())

    def _start(self, name: str) -> None:
        agent = module_command("slurmflash.agent")
        if self._prefixes_are_steps:
            agent = [*steps.module_on_node(self._job.config.slurm, "slurmflash.agent"), "--guarded"]
        with self._junction.inlet() if self._junction else contextlib.nullcontext() as output:
            process = subprocess.Popen(
                [*self._prefixes[name], *agent, name],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                start_new_session=True,  # a Ctrl-C that reached srun would kill its agent unsaved
                preexec_fn=None if self._prefixes_are_steps else die_with_parent,
            )
        self._running[name] = (process, time.monotonic())

    def _reap(self) -> None:
        for name, (process, since) in list(self._running.items()):
            if (status := process.poll()) is None:
                continue
            self._statuses[name] = status
            self._crashes[name] = 1 if time.monotonic() - since > HEALTHY_S else self._crashes[name] + 1
            over = self.signal or self._stop or (self.state and self.state.outcome)
            if status not in tuple(Status) and not over and self._crashes[name] <= CRASHES:
                say(f"the agent on {name} died (status {status}); starting it again")
                self._start(name)
                continue
            del self._running[name]
            self._look_now.set()
            if status == Status.USAGE and len(self._running) < self._job.policy.least and not self._stop:
                self._halt(Outcome(status=Status.USAGE, text=f"the agent on {name} could not start; see above"))

    def _halt(self, outcome: Outcome) -> None:
        self._stop = outcome
        self._look_now.set()
        if not self._prefixes_are_steps:  # srun answers SIGTERM with SIGKILL, so steps hear it by the store
            for process, _ in self._running.values():
                process.terminate()

    def _watch(self) -> None:
        while True:
            self._look_now.wait(_LOOK_S)
            self._look_now.clear()
            last = not self._running
            with contextlib.suppress(SlurmflashError):
                if (state := newest_state(self._store)) and state.launch.id == self._job.launch.id:
                    self.state = state
                    if self._stop and not state.outcome and self._prefixes_are_steps and not last:
                        propose(self._store, self._stopping)
            if last:
                return

    def _stopping(self, state: State | None) -> State:
        if not state or state.outcome or not self._stop or state.launch.id != self._job.launch.id:
            raise SlurmflashError("the job is already ending")
        return rules.regroup(state, Cause(kind="stop", text=self._stop.text), outcome=self._stop)

    def _outcome(self) -> Outcome:
        if self._stop and self._stop.status == Status.USAGE:
            return self._stop
        if self.state and self.state.phase is Phase.CLOSED and self.state.outcome:
            # Local agents know only of the SIGTERM that we passed on, and not of the user's own signal.
            passed_on = not self._prefixes_are_steps and self.state.outcome.status == Status.STOPPED
            return self._stop if self._stop and passed_on else self.state.outcome
        if self._stop:
            return self._stop
        statuses = ", ".join(f"{name}: {status}" for name, status in self._statuses.items())
        return Outcome(status=Status.FAILED, text=f"all agents ended before the job did (exit statuses: {statuses})")
