"""Works out, from the settings and from where it is run, what `slurmflash run` has to start."""

import os
import secrets
import socket
import sys
import time
from collections.abc import Mapping

import psutil

from slurmflash.agent import batch, story
from slurmflash.agent.job import Job
from slurmflash.agent.logs import make_log_dir
from slurmflash.agent.main import say, serve
from slurmflash.agent.supervisor import Supervisor
from slurmflash.config.bounds import bounds
from slurmflash.config.schema import Config
from slurmflash.errors import UsageError
from slurmflash.net import address
from slurmflash.proc.command import Command
from slurmflash.rendezvous.records import Launch, Policy
from slurmflash.slurm import arrays, steps
from slurmflash.slurm.allocation import Allocation, node_name, user
from slurmflash.slurm.submission import Submission
from slurmflash.snapshot.home import digest
from slurmflash.store.probe import probe


def default_run_name(command: Command, allocation: Allocation | None, submission: Submission | None = None) -> str:
    unique = allocation.label if allocation else f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}"
    return f"{command.name}-{(submission and submission.first) or unique}"


def plan(
    config: Config, command: Command, allocation: Allocation | None, submission: Submission | None = None
) -> tuple[Job, Mapping[str, list[str]]]:
    """The job, and the agents to start for it; none if this process is itself the one agent."""
    prefixes: dict[str, list[str]] = {}
    nonce = secrets.token_hex(4)
    if config.nodes.local:
        prefixes = {f"{config.agent.name or 'local'}{number}": [] for number in range(config.nodes.local)}
        names = tuple(prefixes)
        launch = Launch(id=f"local-{nonce}", owner=f"process {os.getpid()} of {user()} on {socket.gethostname()}")
    elif allocation:
        series = f"slurm-{allocation.cluster}-{allocation.job_id}"
        if allocation.step is None:
            prefixes = steps.step_commands(allocation, config.slurm.srun_args)
        elif allocation.step_tasks > len(allocation.step_nodes):
            raise UsageError(
                f"srun started {allocation.step_tasks} tasks on {len(allocation.step_nodes)} nodes, but slurmflash "
                "starts the workers itself. Leave srun out: in a batch script, `slurmflash run` is enough"
            )
        names = tuple(prefixes) or allocation.step_nodes
        if config.agent.name and (prefixes or len(names) > 1):
            raise UsageError("under Slurm each agent has its node's name; leave agent.name out")
        # Agents under the user's own srun have only the step to know each other by.
        part = nonce if prefixes or len(names) == 1 else allocation.step
        launch = Launch(
            id=f"{series}-{allocation.requeues}-{part}", owner=allocation.owner, series=series, turn=allocation.requeues
        )
    else:
        names = ()
        same = config.run.job or digest("\0".join([command.name, *command.args]))
        same += "" if "://" in config.run.dir else f"-{os.getuid()}"  # another user's agents are another job
        owner = f"the job `{command}` of {user()}, started on {socket.gethostname()}"
        launch = Launch(id=f"hosts-{same}", owner=owner.encode(errors="replace").decode(), reusable=True)

    least, most = bounds(config.nodes, len(names) or None)
    rdzv = config.rdzv
    job = Job(
        config=config,
        command=command,
        launch=launch,
        policy=Policy(
            least=least,
            most=most,
            unit=config.nodes.unit,
            expected=names,
            max_restarts=config.worker.max_restarts,
            dead_after=rdzv.dead_after,
            timeout=rdzv.timeout,
            settle=rdzv.settle,
        ),
        one_host=bool(config.nodes.local) or len(names) == 1,
        shared_console=len(names) > 1,
        supervised=bool(prefixes),
        signals_job=bool(names),
        submission=submission,
        began=_process_start(),
        token=secrets.token_hex(32) if prefixes or len(names) == 1 else "",
    )
    return job, prefixes


def _process_start() -> float:
    """psutil's own answer may be a second off, as it knows the time of the boot no better."""
    since_boot = psutil.Process().create_time() - psutil.boot_time()
    return time.time() - max(time.clock_gettime(time.CLOCK_BOOTTIME) - since_boot, 0)


def start(job: Job, prefixes: Mapping[str, list[str]], note: str = "") -> int:
    config, allocation = job.config, Allocation.find(os.environ)
    if config.nodes.local or not prefixes:
        address.choose(config.agent.address, config.agent.interface, alone=True)
    probe("run.dir", config.run.dir, coordinates=True)
    probe("ckpt.dir", config.ckpt.dir, coordinates=False)
    make_log_dir(config)
    if allocation and allocation.task:
        arrays.claim(config, allocation.label.partition("_")[0], allocation.task)
    if not job.shared_console or prefixes or node_name() == job.policy.expected[0]:
        say(story.opening(job))
        say(f"running {job.command} with {sys.executable}" + (f" ({note})" if note else ""))
        if not prefixes and len(job.policy.expected) > 1:
            say("warning: one srun over all nodes ends with any one of them. To outlive a node, leave srun out")
    if not prefixes:
        serve(job, config.agent.name or node_name())
    if allocation and not config.nodes.local:
        return batch.run(job, allocation, prefixes)
    return Supervisor(job, prefixes, os.environ).run().status
