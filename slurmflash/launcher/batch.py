"""`slurmflash run` in a batch script: the agents' steps, the allocation's monitors, and the requeue."""

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Iterator

from msgspec.structs import replace

from slurmflash.agent.job import Job
from slurmflash.bundled import module_command
from slurmflash.errors import SlurmflashError, Status
from slurmflash.launcher.monitor import AllocationMonitor
from slurmflash.launcher.reporter import Reporter
from slurmflash.launcher.requeue import RequeuePolicy
from slurmflash.launcher.supervisor import Supervisor
from slurmflash.proc.limits import restore_file_limit
from slurmflash.proc.signals import CRASHES, die_with_parent
from slurmflash.slurm.allocation import Allocation, batch_script, node_name
from slurmflash.slurm.steps import Steps, srun, step_environment

_STANDBYS = 2
_DISMISS_S = 3


def run(job: Job, steps: Steps, reporter: Reporter) -> int:
    allocation = steps.allocation
    if (names := _choose_nodes(AllocationMonitor(job, allocation, reporter.emit))) is None:
        return Status.STOPPED
    job = replace(job, policy=replace(job.policy, expected=names))
    monitor = AllocationMonitor(job, allocation, reporter.emit)
    monitor.start()
    supervisor = Supervisor(job, steps)
    with _standby_monitors(job, allocation, reporter, supervisor):
        if allocation.batch and not job.submission:
            _advise(job, reporter)
        outcome = supervisor.run()
        RequeuePolicy(monitor).conclude(outcome, supervisor.state, signalled=bool(supervisor.signal))
        monitor.resign()
    return outcome.status


def _choose_nodes(monitor: AllocationMonitor) -> tuple[str, ...] | None:
    """Plain sbatch knows of no bad nodes, so they are dealt with here. None if the allocation is given back."""
    names, policy = monitor.job.policy.expected, monitor.job.policy
    try:
        bad = {b.node: b.reason for b in monitor.memory.recall(monitor.allocation.cluster) if b.node in names}
    except SlurmflashError as error:
        monitor.emit("warning", f"cannot recall bad nodes (slurm.nodes_dir): {error}")
        return names
    if not bad:
        return names
    known = "remembered as bad: " + ", ".join(f"{name} ({why})" for name, why in bad.items())
    good = tuple(name for name in names if name not in bad)
    if len(good) - len(good) % policy.unit >= policy.least:
        monitor.emit("warning", f"{known}; going on without, unless you run `slurmflash nodes --forgive`")
        return good
    monitor.emit("warning", f"{known}; asking for other nodes")
    handler = signal.signal(signal.SIGTERM, lambda *_: None)  # a requeue sends it before the nodes are excluded
    requeue = RequeuePolicy(monitor)
    if requeue.exchange(list(bad)) or requeue.chained:
        return None
    signal.signal(signal.SIGTERM, handler)
    monitor.emit("warning", f"using {', '.join(bad)} all the same")
    return names


@contextlib.contextmanager
def _standby_monitors(job: Job, allocation: Allocation, reporter: Reporter, supervisor: Supervisor) -> Iterator[None]:
    """Runs them in steps of their own, outside any container, as they need Slurm's commands."""
    host = node_name()
    nodes = [name for name in job.policy.expected[::-1] if name != host][:_STANDBYS]
    # Where the batch script has not exec'd us, SIGTERM ends its shell, and Slurm then kills us with no delay.
    if os.environ.get("SLURM_TASK_PID") != str(os.getpid()):
        nodes.insert(0, host)
    environment = step_environment(os.environ) | job.to_environment()
    arguments = [host, str(os.getpid()), os.path.realpath("/proc/self/fd/1")]
    over, running = threading.Event(), {}

    def keep_running(place: int, node: str) -> None:
        step = srun([node], "--job-name=slurmflash-monitor", "--gres=none", "--quiet")
        for failures in range(CRASHES + 1):
            running[node] = process = subprocess.Popen(
                [*step, *module_command("slurmflash.launcher.standby"), str(place), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,  # srun reports each dismissal as an error
                start_new_session=True,
                preexec_fn=_prepare_standby,
            )
            errors = process.communicate()[1].decode(errors="replace").strip().splitlines()
            if not process.returncode or over.wait(2**failures) or supervisor.signal:  # 0 also for a lost node
                return
            then = "starting it again" if failures < CRASHES else "giving up"
            why = errors[-1] if errors else f"status {process.returncode}"
            reporter.emit("warning", f"the standby monitor on {node} ended ({why}); {then}")

    threads = [
        threading.Thread(target=keep_running, args=(place, node), name="standby", daemon=True)
        for place, node in enumerate(nodes if allocation.batch else (), start=1)
    ]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        over.set()
        for process in list(running.values()):
            process.terminate()
        for thread in threads:
            thread.join(_DISMISS_S)


def _advise(job: Job, reporter: Reporter) -> None:
    script = batch_script()  # Slurm shows few of a job's options
    for option, spelling, risk, matters in (
        ("--no-kill", r"--no-kill|-k\b", "Slurm ends the job when one node fails", len(job.policy.expected) > 1),
        ("--open-mode=append", r"--open-mode[= ]a", "a requeue may empty this file", True),
    ):
        if matters and script and not re.search(rf"^#SBATCH\b.*\s({spelling})", script, re.MULTILINE):
            reporter.emit(
                "warning", f"add `#SBATCH {option}` to the batch script, unless sbatch was given it: else {risk}"
            )


def _prepare_standby() -> None:
    # If only we die, the step ends, and the batch script decides what follows. After SIGTERM, srun
    # would also kill the step of a job that Slurm is ending, which is when it has work to do.
    die_with_parent(signal.SIGKILL)
    restore_file_limit()  # it may submit the next job
