"""What is decided about Slurm, without a cluster: times, requeues, bad nodes and submissions."""

import json
import os
import subprocess
import sys
import time

import pytest
from harness import ROOT
from hypothesis import given
from hypothesis import strategies as st

from slurmflash.agent.plugins import numa
from slurmflash.cli.main import main
from slurmflash.cli.submit import sort_words
from slurmflash.config.slurm import SlurmSettings as Settings
from slurmflash.launcher.standby import SilenceTimer
from slurmflash.slurm import commands, requeue, timing
from slurmflash.slurm.allocation import Allocation
from slurmflash.slurm.commands import JobInfo, Slurm, SlurmError, SlurmRefused
from slurmflash.slurm.memory import Memory
from slurmflash.slurm.requeue import Fate, History
from slurmflash.slurm.submission import Submission, option, outside_job

SHOWN = """JobId=7 ArrayJobId=5 ArrayTaskId=2 JobName=my JobState=FAKE
   JobState=RUNNING Reason=None Dependency=(null)
   Requeue=1 Restarts=2 BatchFlag=1 Reboot=0 ExitCode=0:0
   RunTime=00:00:03 TimeLimit=01:00:00 TimeMin=N/A
   StartTime=1000 EndTime=4600 Deadline=N/A
   PreemptEligibleTime=1000 PreemptTime=None
   Partition=main AllocNode:Sid=host:1
   ReqNodeList=(null) ExcNodeList=n[7-8]
   NodeList=n[1,3]
   WorkDir=/a Requeue=0
"""


def program(folder, name, text):
    (folder / name).write_text(f"#!/bin/sh\n{text}\n")
    (folder / name).chmod(0o755)


def test_a_job_is_read_whatever_its_name_and_folder():
    nodes = {"partition": "main", "nodes": ("n1", "n3"), "excluded": ("n7", "n8")}
    assert JobInfo.parse(SHOWN) == JobInfo(requeues=2, start=1000, end=4600, **nodes)
    assert JobInfo.parse(SHOWN.replace("01:00:00", "UNLIMITED")).end is None
    assert JobInfo.parse(SHOWN.replace("PreemptTime=None", "PreemptTime=2000")).preempted
    assert not JobInfo.parse(SHOWN.replace("PreemptTime=None", "PreemptTime=900")).preempted, "an earlier allocation"
    with pytest.raises(SlurmError, match="gave no job"):
        JobInfo.parse("No jobs in the system\n")


@pytest.mark.parametrize(
    ("info", "resumable", "signalled", "fate"),
    [
        (JobInfo(), True, False, Fate.GOES_ON),
        (JobInfo(), False, False, Fate.ENDS),
        (JobInfo(), True, True, Fate.CANCELLED),  # scancel --signal=TERM
        (JobInfo(state="COMPLETING"), True, False, Fate.CANCELLED),
        (JobInfo(state="CANCELLED", preempted=True), True, True, Fate.CANCELLED),
        (JobInfo(preempted=True), False, True, Fate.PREEMPTED),
        (JobInfo(state="COMPLETING", requeues=1), False, True, Fate.REQUEUED),
        (JobInfo(state="COMPLETING", reason="TimeLimit"), False, True, Fate.GOES_ON),
    ],
)
def test_what_follows_an_allocation(info, resumable, signalled, fate):
    assert requeue.fate(info, 0, resumable=resumable, signalled=signalled) is fate


def test_only_a_higher_step_is_progress():
    history, idle = History(), []
    for step in (None, 5, 5, 3, 6, None, None, 6):
        idle.append((history := requeue.account(history, step, trusted=False)).idle)
    assert idle == [1, 0, 1, 2, 0, 1, 2, 3]
    assert "slurm.max_idle" in requeue.objection(history, Settings())
    trusted = requeue.account(history, None, trusted=True)
    assert not requeue.objection(trusted, Settings(max_requeues=9))
    assert "slurm.max_requeues" in requeue.objection(trusted, Settings(max_requeues=8))


@given(*[st.lists(st.sampled_from("abcdef"), unique=True)] * 3, st.integers(1, 6))
def test_exclusions_leave_a_job_that_can_start(wanted, usable, required, needed):
    excluded = requeue.affordable(wanted, usable, required, needed)
    possible = {*wanted} & {*usable} - {*required}
    assert {*excluded} <= possible
    assert not excluded or len(usable) - len(excluded) >= needed
    assert {*excluded} == possible or len(usable) - len(excluded) <= needed


def test_the_stop_comes_early_enough_for_the_measured_persist():
    assert timing.leads(86400, timing.Pace(), None) == timing.Leads(ask=660, force=360)
    assert timing.leads(86400, timing.Pace(persist_s=200, save_gap_s=9), None) == timing.Leads(ask=680, force=660)
    assert timing.leads(60, timing.Pace(), None).ask == 30, "guesses leave a short job half its time"
    assert timing.leads(600, timing.Pace(persist_s=150), 0).force == 450
    assert timing.leads(600, timing.Pace(persist_s=900), None).ask == 525, "one slow persist leaves time to train"


def test_a_stall_of_the_observer_is_no_silence():
    pulse, now = SilenceTimer(longest_gap=3), time.monotonic()
    seen = [(b"1", 0), (b"1", 2), (b"1", 4), (b"1", 60), (b"1", 62), (b"2", 63)]
    assert [round(pulse.silence(beat, now + at)) for beat, at in seen] == [0, 2, 4, 0, 2, 0]


def test_commands_that_hang_fail_or_refuse(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    monkeypatch.setattr(commands.tenacity.nap.time, "sleep", lambda _: None)
    warnings = []
    slurm = Slurm(10, warnings.append)
    program(tmp_path, "scontrol", "echo Unable to contact slurm controller >&2; exit 1")
    with pytest.raises(SlurmError, match="Unable to contact"):
        slurm.insist(lambda: slurm.job("1"))
    assert len(warnings) == 5
    program(tmp_path, "scontrol", "echo Requested operation is presently disabled for job 1 >&2; exit 1")
    with pytest.raises(SlurmRefused):
        slurm.insist(lambda: slurm.call("scontrol", "requeue", "1"))
    assert len(warnings) == 5
    program(tmp_path, "scontrol", "exec sleep 60")
    with pytest.raises(SlurmError, match=r"did not answer in 0\.05 s"):
        Slurm(0.05, warnings.append).job("1")


def test_bad_nodes_expire_and_can_be_forgiven(tmp_path, capsys):
    memory, where = Memory(str(tmp_path / "bad")), f"slurm.nodes_dir={tmp_path / 'bad'}"
    assert memory.recall() == []
    for node, cluster, seconds in (("n1", "a", 60), ("n2", "a", -1), ("n3", "b/c", 60), ("n4", "a", 60)):
        memory.remember(node, cluster, "slow: 2.1 x", "7", seconds)
    (tmp_path / "bad/torn.json").write_text("{")
    assert [bad.node for bad in memory.recall("a")] == ["n4", "n1"]
    assert main(["nodes", where, "--forgive", "n[1-2]"]) == 2
    assert "not remembered as bad" in capsys.readouterr().err and len(memory.recall()) == 3
    assert main(["nodes", where, "--forgive", "n1", "--json"]) == 0
    assert [bad["node"] for bad in json.loads(capsys.readouterr().out)] == ["n4", "n3"]
    assert main(["nodes", where, "--forgive", "all"]) == 0
    assert memory.recall() == []


def test_options_are_told_from_settings():
    words = "-N 4 --exclusive nodes.min=2 --export A=b -t1 --config a.yaml per_node=2 --comment=a.b=c --config=b.yaml"
    options = ["-N", "4", "--exclusive", "--export", "A=b", "-t1", "--comment=a.b=c"]
    theirs, ours, settings = sort_words([*words.split(), "--hold", "queue=preemptible"])
    assert (theirs, ours.config) == ([*options, "--hold"], ["a.yaml", "b.yaml"])
    assert settings == ["nodes.min=2", "per_node=2", "queue=preemptible"]
    for spelling in ("-N 4", "-N4", "--nodes 4", "--nodes=4", "-N1 --nodelist=a -N4"):
        assert option(spelling.split(), "--nodes", "-N") == "4"


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("-N2 good.py", "no script given"),
        ("-N2 -- missing.py", "no such script"),
        ("-N2 -- broken.py", "broken.py is not valid Python"),
        ("-N2 -- -m no_such_module", "no module named"),
        ("-N2 nodes.min=3 -- good.py", "nodes.min is 3, but the job has 2 nodes"),
        ("-N2 per_node=3 -- good.py", "the nearest is worker.per_node"),
        ("-N2 -D nowhere -- good.py", "there is no folder nowhere"),
        ("--array=0-3 run.dir=a -- good.py", "as in run.dir=a-%a"),
        ("-N2 -x n[a-b] -- good.py", "--exclude takes a host list such as"),
        ("-N2 --nodelist=n[1-2 -- good.py", "--nodelist takes a host list such as"),
        ("-N2 -x ./hosts -- good.py", "--exclude: cannot read ./hosts"),
        ("-N2 -- good.py", ""),
    ],
)
def test_submit_queues_only_what_can_run(tmp_path, monkeypatch, capsys, words, error):
    program(tmp_path, "sbatch", ": >queued")
    (tmp_path / "good.py").write_text("pass")
    (tmp_path / "broken.py").write_text("def")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert main(["submit", *words.split()]) == (2 if error else 0)
    assert error in capsys.readouterr().err
    assert (tmp_path / "queued").exists() == (not error)


def test_submit_adds_bad_nodes_to_the_exclusions_in_a_file_but_keeps_those_asked_for(tmp_path, monkeypatch):
    program(tmp_path, "sbatch", 'printf "%s\\n" "$@" >queued')
    program(tmp_path, "scontrol", "echo 'ClusterName = here'")
    program(tmp_path, "sinfo", "echo n1 n2 n3 n4 n5 n6")
    (tmp_path / "good.py").write_text("pass")
    (tmp_path / "unwanted").write_text("n[1-2]  # old\r\n\r\nn3\r\n")
    (tmp_path / "wanted").write_text("n5\n")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for node in ("n4", "n5"):
        Memory("").remember(node, "here", "faulty", "7", 60)
    assert main(["submit", "-N1", "-x", "./unwanted", "-w./wanted", "--", "good.py"]) == 0
    assert option((tmp_path / "queued").read_text().split("\n"), "--exclude", "-x") == "n1,n2,n3,n4"
    (tmp_path / "unwanted").write_text("# none today\n")
    assert main(["submit", "-N1", "-x", "./unwanted", "--", "good.py"]) == 0
    assert option((tmp_path / "queued").read_text().split("\n"), "--exclude", "-x") == "n4,n5"


def test_a_chain_keeps_its_name_its_task_and_the_users_exclusions():
    env = {"SLURM_JOB_ID": "9", "SLURM_JOB_NODELIST": "n1", "SLURM_ARRAY_JOB_ID": "7", "SLURM_ARRAY_TASK_ID": "2"}
    first = Submission(options=("--wait", "-a0-3", "-x", "n5"), words=("--", "a b"), folder="/", python="/p")
    command = first.successor(Allocation.find(env), ["n2"])
    assert {"--dependency=afterany:7_2", "--array=2", "--exclude=n2,n5"} <= set(command) and "--wait" not in command
    second = Submission.from_text(command[-3].removeprefix("--submitted="))
    third = second.successor(Allocation.find(env | {"SLURM_ARRAY_JOB_ID": "12"}), [])
    assert Submission.from_text(third[-3].removeprefix("--submitted=")).first == "7_2"
    assert third[-2:] == ["--", "a b"] and not any(word.startswith("--exclude") for word in third)
    assert outside_job(env | {"SLURM_CONF": "c", "HOME": "h"}) == {"SLURM_CONF": "c", "HOME": "h"}


def test_workers_are_bound_to_the_cpus_next_to_their_gpus(tmp_path):
    table = "0, GPU-aa, 00000000:1B:00.0\n1, GPU-bb, 00000001:C0:00.0\n"
    for device, cpus in (("0000:1b:00.0", "0-3,8-11\n"), ("0001:c0:00.0", "4-7,12\n")):
        (tmp_path / device).mkdir()
        (tmp_path / device / "local_cpulist").write_text(cpus)
    allowed = range(2, 10)
    assert numa.cpus_by_rank(table, None, allowed, tmp_path) == [{2, 3, 8, 9}, {4, 5, 6, 7}]
    assert numa.cpus_by_rank(table, "GPU-bb,0", allowed, tmp_path) == [{4, 5, 6, 7}, {2, 3, 8, 9}]
    with pytest.raises(ValueError, match="no GPU MIG-1"):
        numa.cpus_by_rank(table, "MIG-1", allowed, tmp_path)

    threaded = "import sys, threading; threading.Thread(target=sys.stdin.read).start(); print(flush=True)"
    with subprocess.Popen([sys.executable, "-c", threaded], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        numa.bind(worker.pid, one := {max(os.sched_getaffinity(0))})
        assert [os.sched_getaffinity(int(thread)) for thread in os.listdir(f"/proc/{worker.pid}/task")] == [one, one]


def test_the_batch_script_under_bash_runs_here_with_the_python_that_was_named(tmp_path, shm):
    program(tmp_path, "python3", "exit 1")
    program(tmp_path, "nvidia-smi", "exit 9")
    settings = [f"ckpt.shm_dir={shm}", "worker.bind_numa=true"]
    words = ["bash", ROOT / "sbin/flashrun.sbatch", f"--python={sys.executable}", *settings, "--", "true"]
    env = os.environ | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    done = subprocess.run(words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "this is no Slurm job, so it runs on this machine" in done.stderr
    assert f"running true with {sys.executable}" in done.stdout
    assert "worker.bind_numa leaves local ranks 0 free" in done.stdout


@pytest.mark.slow
def test_what_a_scripts_exit_means(machine):
    two = ["nodes.local=2", "worker.fatal_exit_codes=[42]", "run.done_file=done", "worker.max_restarts=5"]
    (machine.folder / "exits.py").write_text(
        "import os, time\nif os.environ['RANK'] == '0':\n    time.sleep(600)\n"
        "raise SystemExit(41 + int(os.environ['SLURMFLASH_ATTEMPT']))"
    )
    fatal = machine.run(*two, "worker.warm=false", "--", "exits.py").wait(1)
    assert fatal.find(r"attempt (\d): 2 ranks") == ["0", "1"], "41 is a failure like any other"
    assert fatal.find("job failed: rank 1 on local1 failed: exit status 42, which is in worker.fatal_exit_codes")
    assert machine.run(*two, "--", "true").wait(3).find("exited with 0, but it was interrupted: .*/done does not exist")
    machine.run(*two, "--", "touch", "done").wait(0)
