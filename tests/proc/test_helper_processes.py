"""Each process that slurmflash starts beside the workers is killed from outside. The job must name it and go on."""

import contextlib
import json
import os
import signal
import sys

import psutil
import pytest
from harness import SLURMFLASH, until
from harness.jobs import cli

pytestmark = pytest.mark.slow

STORE, PARENT, STANDBY = "slurmflash: TCPStore", "slurmflash: parent", "slurmflash: a worker for the next start"
# It needs the store all along, and so would fail by itself, with a message that names no cause.
WAITS = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
print("ready", os.environ["SLURMFLASH_ATTEMPT"])
while not os.path.exists("go"):
    dist.distributed_c10d._get_default_store().add("polls", 1)
    time.sleep(0.05)
"""
SAVES = """
import time, torch
from slurmflash import Checkpointer
ckpt, state = Checkpointer("checkpoints", shm_dir={shm!r}), {{"x": torch.ones(9)}}
print("loaded", done := ckpt.load(state) or 0, flush=True)
for step in range(done + 1, {steps}):
    ckpt.save(step, state, persist=True)
    ckpt.wait()
    print("saved", step, flush=True)
    time.sleep(0.05)
"""


def write(machine, name, text):
    (machine.folder / name).write_text(text)
    return name


def find(job, title, below=None):
    """A process of the job whose command line has `title`."""

    def look():
        for process in psutil.Process(below or job.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if title in " ".join(process.cmdline()):
                    return process
        return None

    return until(look, lambda: f"a process called {title}:\n{job.console}")


def blamed(job):
    causes = [event["cause"] for event in job.events("state") if event["phase"] == "running"]
    return [cause["text"].partition(" (")[0] for cause in causes[1:]]


def test_the_store_a_standby_and_the_parent_are_each_named(machine):
    job = machine.run("worker.per_node=2", "agent.name=a", "--", write(machine, "waits.py", WAITS))
    job.expect("ready 0")
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTERM, signal.SIGHUP):  # as Slurm sends to a whole job
        find(job, STORE).send_signal(number)
    find(job, STANDBY).kill()
    job.expect("a worker that was forked for the next start died: killed by SIGKILL")
    find(job, STORE).kill()
    job.expect("ready 1")
    find(job, PARENT).kill()
    job.expect("ready 2")
    (machine.folder / "go").touch()
    job.wait()
    assert blamed(job) == [
        "the TCPStore process on a failed: killed by SIGKILL",
        "the parent process of the workers on a failed: killed by SIGKILL",
    ]
    incidents = json.loads(cli("report", machine.run_dir, "--json").stdout)["incidents"]
    assert [incident["rank"] for incident in incidents] == [None, None]


@pytest.mark.further
def test_other_nodes_do_not_take_the_blame_and_a_spares_parent_is_missed_too(machine):
    job = machine.run("nodes.local=3", "nodes.spares=1", "--", write(machine, "waits.py", WAITS))
    job.expect(r"rank 1\] ready 0")
    find(job, PARENT, below=job.agent_pid("local2")).kill()
    job.expect("local2 .*the parent process of the workers died: killed by SIGKILL")
    find(job, STORE).kill()
    job.expect(r"rank 0\] ready 1")
    find(job, PARENT, below=job.agent_pid("local1")).kill()
    job.expect("ready 2")
    (machine.folder / "go").touch()
    job.wait()
    assert blamed(job) == [
        "the TCPStore process on local0 failed: killed by SIGKILL",
        "the parent process of the workers on local1 failed: killed by SIGKILL",
    ]


@pytest.mark.further
def test_a_store_that_cannot_start_ends_the_job_with_its_error(machine):
    broken = "import torch.distributed\ndef refuse(*_, **__): raise OSError('no store here')\n"
    write(machine, "broken.py", broken + "import slurmflash.proc.tcp_store as it\nit.TCPStore = refuse")
    job = machine.run("worker.preload=[broken]", "worker.max_restarts=1", "--", write(machine, "waits.py", WAITS))
    assert job.wait(1).find("first error: the TCPStore process on .* failed: OSError: no store here")


@pytest.mark.further
@pytest.mark.parametrize("check", ["true", "false"])
def test_an_import_that_crashes_the_parent_is_named_and_bars_no_node(machine, check):
    write(machine, "crashes.py", "import os, signal; os.kill(os.getpid(), signal.SIGSEGV)")
    (machine.folder / "go").touch()
    job = machine.run("worker.preload=[crashes]", f"check.on_start={check}", "--", write(machine, "waits.py", WAITS))
    assert job.wait().find("parent process of the workers died: killed by SIGSEGV, while it imported torch and worker")
    assert not job.find("faulty")


@pytest.mark.further
@pytest.mark.parametrize(
    ("title", "named"),
    [("slurmflash: probe", "the probe crashed: killed by SIGKILL"), (PARENT, "workers died: killed by SIGKILL")],
    ids=["probe", "parent"],
)
def test_a_death_during_the_node_check_is_named_and_bars_no_node(machine, title, named):
    (machine.folder / "go").touch()
    once = "check.commands.slow=test -e begun || (touch begun; sleep 100)"
    job = machine.run("check.on_start=true", once, "--", write(machine, "waits.py", WAITS))
    until((machine.folder / "begun").exists, lambda: f"the check:\n{job.console}")
    find(job, title).kill()
    assert job.wait().find(f"warning: .*{named}") and job.find("check passed")


@pytest.mark.further
def test_a_node_process_of_the_check_command_is_named(machine):
    settings = [f"run.dir={machine.run_dir}", f"ckpt.shm_dir={machine.shm}", "rdzv.dead_after=4", "nodes.local=2"]
    job = machine.start(*SLURMFLASH, "check", *settings)
    find(job, "check.probe", below=(node := find(job, "check.command local1")).pid)
    node.kill()
    assert job.wait(1).find("the check's process on local1 died: killed by SIGKILL")


@pytest.mark.further
def test_a_hook_and_git_are_named(machine):
    (git := machine.folder / "git").write_text("#!/bin/sh\nexec sleep 101")
    git.chmod(0o755)
    env = {"PATH": f"{machine.folder}:{os.environ['PATH']}"}
    script = write(machine, "waits.sh", "until test -e go; do sleep 0.1; done")
    job = machine.run("hook.command=exec sleep $((100 + 2))", "--", "sh", script, env=env)
    find(job, "sleep 101").kill()
    job.expect("the git revision is not recorded: git was killed by SIGKILL")
    (machine.folder / "go").touch()
    find(job, "sleep 102").kill()
    assert job.wait().find("hook.command for the finish event was killed by SIGKILL")


@pytest.mark.further
def test_the_saver_of_a_script_without_an_agent_is_named_and_no_commit_is_lost(machine):
    job = machine.start(sys.executable, write(machine, "saves.py", SAVES.format(shm=str(machine.shm), steps=9999)))
    job.expect("saved 3")
    find(job, ".saver").kill()
    assert job.wait(1, timeout=30).find("the saver process on .* died: killed by SIGKILL")
    again = machine.start(sys.executable, write(machine, "saves.py", SAVES.format(shm=str(machine.shm), steps=0)))
    assert int(again.wait().find(r"loaded (\d+)")[0]) >= int(job.find(r"saved (\d+)")[-1])


@pytest.mark.further
def test_a_process_that_cannot_be_forked_is_named(machine):
    # Root is exempt from the limit on processes. The first fork is the parent's trial of its preloaded modules.
    text = "import os\nfirst = [os.fork]\ndef fork():\n    if first: return first.pop()()\n"
    write(machine, "limit.py", text + "    raise OSError(11, os.strerror(11))\nos.fork = fork")
    job = machine.run("worker.preload=[limit]", "worker.max_restarts=0", "--", write(machine, "waits.py", WAITS))
    assert job.wait(1).find("first error: the TCPStore process .* could not be started: Resource temporarily")
