"""Takes over from a launcher that is gone: `python -m slurmflash.launcher.standby PLACE HOST PID OUTPUT`.

When the batch host is lost, Slurm keeps the job running with no script. A standby monitor on another node becomes
active once all monitors before it are silent. It minds the time limit, keeps the job's output going, and at the end
requeues the job or gives its nodes back.

When Slurm ends a job whose script has not exec'd the launcher, it kills that launcher at once. The standby monitor
on the batch host then sees the job to its end.
"""

import contextlib
import os
import sys
import time

import psutil

from slurmflash.agent import announcements
from slurmflash.agent.job import Job
from slurmflash.agent.logs import log_location
from slurmflash.agent.main import say, say_closing
from slurmflash.config.schema import parse_ranks
from slurmflash.errors import SlurmflashError, Status
from slurmflash.launcher.monitor import PATIENCE_S, RESIGNED, AllocationMonitor, beat_key
from slurmflash.launcher.reporter import Reporter
from slurmflash.launcher.requeue import RequeuePolicy
from slurmflash.proc.signals import on_stop
from slurmflash.rendezvous.driver import impatient
from slurmflash.rendezvous.records import BEATS, Outcome, Phase, State
from slurmflash.slurm.allocation import Allocation, node_name
from slurmflash.slurm.commands import SlurmError
from slurmflash.store import is_url, open_store

_LAST_WORDS_S = 2  # for the agents to free their memory and finish their logs
_OVERLAP = 4096
_MOST_OUTPUT = 1 << 20  # at one look


class SilenceTimer:
    """How long some heartbeats have stood still, counting only while they could be read."""

    def __init__(self, longest_gap: float) -> None:
        self._longest_gap = longest_gap
        self._beats: object = None
        self._changed = self._looked = time.monotonic()

    def silence(self, beats: object, now: float) -> float:
        if beats != self._beats or now - self._looked > self._longest_gap:
            self._beats, self._changed = beats, now
        self._looked = now
        return now - self._changed


class StandbyMonitor:
    def __init__(self, job: Job, allocation: Allocation, place: int, host: str, pid: int, output: str) -> None:
        self._job = job
        self._place = place
        self._host = host
        self._launcher = pid if host == node_name() else None
        self._output = output
        self._reporter = Reporter(job)
        self._monitor = AllocationMonitor(job, allocation, self._reporter.emit, place)
        self._store = impatient(self._monitor.store, PATIENCE_S)
        self._earlier, self._agents = (
            SilenceTimer(max(job.policy.dead_after / 2, 3 * job.policy.tick)) for _ in range(2)
        )
        self._up, self._next_question = True, 0.0
        self._told = -1
        self._followed: dict[int, int] = {}  # for each attempt, how much of rank 0's log has been copied
        self._signalled = False

    def run(self) -> None:
        on_stop(lambda _: setattr(self, "_signalled", True))
        monitor, outcome = self._monitor, None
        monitor.start()
        while not outcome:
            time.sleep(self._job.policy.tick)
            with contextlib.suppress(SlurmflashError, OSError):
                outcome = self._look()
            if self._signalled and not (monitor.active or self._launcher):
                return
        time.sleep(_LAST_WORDS_S)
        with contextlib.suppress(SlurmflashError, OSError):
            self._relay(monitor.state)
        say_closing(self._job, outcome, monitor.state)
        if (
            not RequeuePolicy(monitor).conclude(outcome, monitor.state, signalled=self._signalled)
            and not self._launcher
        ):
            label = monitor.allocation.label
            text = f"giving the nodes back. Without its batch script, job {label} can only end as CANCELLED"
            self._reporter.emit("release", text, status=outcome.status)
            try:
                monitor.slurm.insist(lambda: monitor.slurm.cancel(label))
            except SlurmError as error:
                self._reporter.emit("warning", f"{error}; the nodes stay idle until you run `scancel {label}`")
        self._reporter.events.close()

    def _look(self) -> Outcome | None:
        monitor, dead_after = self._monitor, self._job.policy.dead_after
        beats = [self._store.get(beat_key(self._job, place)) for place in range(self._place)]
        # A batch script may go on with other work. Then only Slurm can say that its host is lost.
        if beats[0] == RESIGNED and not monitor.active and (self._launcher or self._host_is_up()):
            return None
        was_active = monitor.active
        if self._launcher:
            monitor.active = self._signalled and not psutil.pid_exists(self._launcher)
        else:
            monitor.active = self._earlier.silence(beats, time.monotonic()) >= dead_after
        if not monitor.active:
            return None
        if not was_active:
            self._take_over()
        state = monitor.state
        self._relay(state)
        if state and state.phase is Phase.CLOSED:
            return state.outcome
        if self._agents_silence(state) > 2 * dead_after:
            text = f"the launcher is gone, and no agent has been heard for {2 * dead_after:g} s"
            return Outcome(status=Status.FAILED, text=text, resumable=True)
        return None

    def _host_is_up(self) -> bool:
        if self._up and time.monotonic() > self._next_question:
            self._next_question = time.monotonic() + self._job.config.slurm.poll
            self._up = self._host in self._monitor.slurm.job(self._monitor.allocation.label).nodes
        return self._up

    def _agents_silence(self, state: State | None) -> float:
        # Survivors drop a dead member from the state, so a few members stand for all.
        known = [*state.members[:8], *state.spares[:8]] if state and state.training else []
        names = [member.id for member in known] or list(self._store.list(BEATS))
        return self._agents.silence([self._store.get(f"{BEATS}/{name}") for name in names], time.monotonic())

    def _take_over(self) -> None:
        with contextlib.suppress(OSError):  # the events and logs tell it too
            descriptor = os.open(self._output, os.O_WRONLY | os.O_APPEND)
            os.dup2(descriptor, 1)
            os.close(descriptor)
        logs = log_location(self._job.config)
        why = "the batch script has ended" if self._launcher else "the batch host is silent"
        text = f"{why}, so {node_name()} looks after the job. All ranks' output is in {logs}"
        self._reporter.emit("takeover", text)

    def _relay(self, state: State | None) -> None:
        """The agents' console went through the batch host. The job's news and rank 0's output go on from here."""
        if not state:
            return
        if state.seq != self._told and (text := announcements.news(state)):
            say(text)
        self._told, config = state.seq, self._job.config
        ranks = parse_ranks(config.log.ranks)
        if state.attempt < 0 or not (ranks is None or any(0 in span for span in ranks)):
            return
        folder = log_location(config)
        if is_url(folder):  # which has the files only after each attempt
            return
        logs = open_store(f"{folder}/attempt-{state.attempt}", retry_for=0)
        if not self._followed:  # most of it has been shown
            self._followed[state.attempt] = max(0, logs.list(sizes=True).get("rank-0.log", 0) - _OVERLAP)
        start = self._followed.get(state.attempt, 0)
        data = logs.get("rank-0.log", start, _MOST_OUTPUT) or b""
        whole = data if len(data) == _MOST_OUTPUT else data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1]
        self._followed = {state.attempt: start + len(whole)}
        sys.stdout.buffer.write(b"".join(b"[rank 0] %s\n" % line for line in whole.splitlines()))
        sys.stdout.buffer.flush()


def main() -> None:
    allocation = Allocation.find(os.environ)
    assert allocation
    StandbyMonitor(
        Job.from_environment(), allocation, int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4]
    ).run()
    os._exit(0)  # threads may be stuck in storage that hangs


if __name__ == "__main__":
    main()
