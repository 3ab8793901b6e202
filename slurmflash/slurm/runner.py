"""Keeps one process running for each node: as Slurm job steps, or on this machine.

Steps start at a bounded rate, because sites limit each user's requests. An srun that fails before its command
has started is tried again, after a pause that doubles each time.
"""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

from slurmflash.bundled import module_command
from slurmflash.errors import Status
from slurmflash.proc.limits import raise_file_limit, restore_file_limit
from slurmflash.proc.output import Pump, Sink
from slurmflash.proc.signals import CRASHES, HEALTHY_S, die_with_parent
from slurmflash.slurm import STARTED
from slurmflash.slurm.commands import Slurm, SlurmError
from slurmflash.slurm.steps import Steps, step_environment

_STEPS_PER_S = 10
_FIRST_PAUSE_S = 1
_OUTPUT_S = 3


@dataclass
class _Task:
    nodes: tuple[str, ...]
    due: float = 0  # when to start it
    failures: int = 0  # in a row
    process: subprocess.Popen[bytes] | None = None
    output: Pump | None = None
    since: float = 0
    started: bool = False  # the command runs, and not only srun


class Runner:
    def __init__(
        self,
        module: str,
        names: Sequence[str],
        steps: Steps | None,
        env: Mapping[str, str],
        say: Callable[[str], None],
    ) -> None:
        """Runs `python -m MODULE NAME` for each name. In a step there is no NAME, and it calls `announce_start`."""
        self.statuses: dict[str, int] = {}  # of the nodes whose process has ended for good
        self.started: set[str] = set()  # the nodes on which it has ever started
        self._module = module
        self._steps = steps
        self._env = step_environment(env) if steps else env
        self._say = say
        self._tasks = [_Task(nodes) for nodes in (steps.groups(names) if steps else [(name,) for name in names])]
        self._next_start = 0.0
        self._screen = Sink(lambda: os.dup(1))
        raise_file_limit()

    @property
    def running(self) -> set[str]:
        """The nodes whose process runs, or is still to be started."""
        return {name for task in self._tasks for name in task.nodes}

    def poll(self, *, start: bool = True, restart: bool = True) -> None:
        """Call it often. Without `start`, nothing more is started; without `restart`, nothing that has crashed."""
        for task in list(self._tasks):
            if task.process and (status := task.process.poll()) is not None:
                self._reap(task, status, start=start, restart=restart)
            elif not task.process and not start:
                self._tasks.remove(task)
            elif not task.process and time.monotonic() >= max(task.due, self._next_start):
                self._start(task)

    def confirm(self, names: Collection[str]) -> None:
        """These are known to run, although their steps may send their output elsewhere than to us."""
        for task in self._tasks:
            if task.process and not set(task.nodes).isdisjoint(names):
                self._note_start(task)

    def send_signal(self, number: int) -> None:
        """srun passes SIGUSR1 and SIGUSR2 on, but answers SIGTERM by killing its tasks."""
        for task in self._tasks:
            if task.process and task.started:
                task.process.send_signal(number)

    def close(self) -> None:
        """Kills what still runs, and waits a moment for its last output."""
        tasks, self._tasks, deadline = self._tasks, [], time.monotonic() + _OUTPUT_S
        for task in tasks:
            if task.process:
                task.process.terminate() if self._steps else task.process.kill()
        for task in tasks:
            if task.output:
                task.output.finish(max(0, deadline - time.monotonic()))
        self._screen.close(_OUTPUT_S)

    def _start(self, task: _Task) -> None:
        task.since, task.started = time.monotonic(), False
        if not self._steps:
            command = [*module_command(self._module), *task.nodes]
            task.process = subprocess.Popen(
                command, env=self._env, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_prepare_child
            )
            self._note_start(task)
            return
        self._next_start = task.since + 1 / _STEPS_PER_S
        if task.failures and len(task.nodes) > 1:
            task.nodes = self._still_allocated(self._steps, task.nodes)
        # Slurm keeps a line whole only up to 1 KiB, so the steps' output is joined here, line by line.
        reader, writer = os.pipe()
        task.output = Pump(reader, None, lambda line: self._show(task, line))
        with open(writer, "wb") as output:
            task.process = subprocess.Popen(
                self._steps.command(task.nodes, self._module),
                env=self._env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                start_new_session=True,  # a Ctrl-C that reached srun would kill its agent unsaved
                preexec_fn=restore_file_limit,
            )

    def _show(self, task: _Task, line: bytes) -> None:
        if line.endswith(STARTED):
            self._note_start(task)
        else:
            self._screen.write(line + b"\n")

    def _note_start(self, task: _Task) -> None:
        task.started = True
        self.started.update(task.nodes)

    def _still_allocated(self, steps: Steps, nodes: tuple[str, ...]) -> tuple[str, ...]:
        """A step that names a node which has gone down would start on none."""
        with contextlib.suppress(SlurmError):
            left = Slurm(steps.settings.command_timeout, self._say).job(steps.allocation.label).nodes
            return tuple(name for name in nodes if name in left) or nodes
        return nodes

    def _reap(self, task: _Task, status: int, *, start: bool, restart: bool) -> None:
        if task.output:
            task.output.finish(_OUTPUT_S)
        now, names = time.monotonic(), ", ".join(task.nodes)
        task.process = task.output = None
        task.failures = 1 if task.started and now - task.since > HEALTHY_S else task.failures + 1
        failed = status not in tuple(Status) or (status == Status.FAILED and not task.started)
        if failed and start and (restart or not task.started):
            pause = _FIRST_PAUSE_S * 2 ** (task.failures - 1) if self._steps else 0
            what = f"the agent on {names} died" if task.started else f"srun could not start a step on {names}"
            if task.failures <= CRASHES:
                self._say(f"{what} (status {status}); starting it again" + (f" in {pause} s" if pause else ""))
                task.due = now + pause
                return
            self._say(f"{what} (status {status}); giving up after {task.failures} tries")
        self._tasks.remove(task)
        self.statuses |= dict.fromkeys(task.nodes, status)


def _prepare_child() -> None:
    die_with_parent()
    restore_file_limit()
