"""`slurmflash run` in a batch script: the agents' steps, a steward with its deputies, and what follows."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping
from typing import Any

from msgspec.structs import replace

from slurmflash.agent.guard import die_with_parent
from slurmflash.agent.job import Job
from slurmflash.agent.main import say
from slurmflash.agent.sequel import Sequel
from slurmflash.agent.steward import Steward
from slurmflash.agent.supervisor import Supervisor
from slurmflash.bundled import module_command
from slurmflash.errors import SlurmflashError, Status
from slurmflash.events import EventLog
from slurmflash.slurm import steps
from slurmflash.slurm.allocation import Allocation, node_name
from slurmflash.store import open_store

_DEPUTIES = 2
_DISMISS_S = 3


class Voice:
    """The job's output and the event log, for a process that is no agent."""

    def __init__(self, job: Job) -> None:
        self.events = EventLog(open_store(job.config.run.dir, retry_for=5, request_timeout=5), node_name())

    def emit(self, kind: str, text: str = "", /, **fields: Any) -> None:
        self.events.emit(kind, text, **fields)
        if text:
            with contextlib.suppress(OSError):  # a full disk must not end the steward
                say(f"warning: {text}" if kind == "warning" else text)


def run(job: Job, allocation: Allocation, prefixes: Mapping[str, list[str]]) -> int:
    voice = Voice(job)
    with contextlib.closing(voice.events):
        if (names := _choose_nodes(Steward(job, allocation, voice.emit))) is None:
            return Status.STOPPED
        job = replace(job, policy=replace(job.policy, expected=names))
        steward = Steward(job, allocation, voice.emit)
        steward.start()
        environment = steps.step_environment(os.environ)
        supervisor = Supervisor(job, {name: prefixes[name] for name in names}, environment)
        with _deputies(job, allocation, environment):
            if allocation.batch and not job.submission:
                _advise(job, voice)
            outcome = supervisor.run()
            Sequel(steward).conclude(outcome, supervisor.state, signalled=bool(supervisor.signal))
            steward.resign()
        return outcome.status


def _choose_nodes(steward: Steward) -> tuple[str, ...] | None:
    """Plain sbatch knows of no bad nodes, so they are dealt with here. None if the allocation is given back."""
    names, policy = steward.job.policy.expected, steward.job.policy
    try:
        bad = {b.node: b.reason for b in steward.memory.recall(steward.allocation.cluster) if b.node in names}
    except SlurmflashError as error:
        steward.emit("warning", f"cannot recall bad nodes (slurm.nodes_dir): {error}")
        return names
    if not bad:
        return names
    known = "remembered as bad: " + ", ".join(f"{name} ({why})" for name, why in bad.items())
    good = tuple(name for name in names if name not in bad)
    if len(good) - len(good) % policy.unit >= policy.least:
        steward.emit("warning", f"{known}; going on without, unless you run `slurmflash nodes --forgive`")
        return good
    steward.emit("warning", f"{known}; asking for other nodes")
    handler = signal.signal(signal.SIGTERM, lambda *_: None)  # a requeue sends it before the nodes are excluded
    sequel = Sequel(steward)
    if sequel.trade_in(list(bad)) or sequel.chained:
        return None
    signal.signal(signal.SIGTERM, handler)
    steward.emit("warning", f"using {', '.join(bad)} all the same")
    return names


@contextlib.contextmanager
def _deputies(job: Job, allocation: Allocation, environment: Mapping[str, str]) -> Iterator[None]:
    """Steps of their own, without slurm.srun_args or the wrapper, as they need Slurm's commands."""
    others = [name for name in job.policy.expected if name != node_name() and allocation.batch]
    prefixes = steps.step_commands(allocation, ["--job-name=slurmflash-deputy", "--quiet"])
    output = os.path.realpath("/proc/self/fd/1")
    running = [
        subprocess.Popen(
            [*prefixes[name], *module_command("slurmflash.agent.deputy"), str(place), node_name(), output],
            env={**environment, **job.to_environment()},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # or srun would report each dismissal as an error
            start_new_session=True,
            preexec_fn=die_with_parent,  # if only this process dies, the batch script decides what follows
        )
        for place, name in enumerate(others[::-1][:_DEPUTIES], start=1)
    ]
    try:
        yield
    finally:
        for process in running:
            process.terminate()
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_DISMISS_S)


def _advise(job: Job, voice: Voice) -> None:
    for option, spelling, risk, matters in (
        ("--no-kill", r"--no-kill|-k\b", "Slurm ends the job when one node fails", len(job.policy.expected) > 1),
        ("--open-mode=append", r"--open-mode[= ]a", "a requeue may empty this file", True),
    ):
        if matters and steps.batch_script_lacks(spelling):
            voice.emit(
                "warning", f"add `#SBATCH {option}` to the batch script, unless sbatch was given it: else {risk}"
            )
