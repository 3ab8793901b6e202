"""A job's whole life on a real Slurm: time limits, preemption, requeues, lost hosts and bad nodes.

A requeue takes 11 to 35 s and a time limit a minute, so independent jobs run side by side.
"""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from harness import ROOT, SCRIPTS, SLURMFLASH, until
from harness.checks import BadHardware
from harness.cluster import Gate, SlurmJob
from harness.faults import small_example
from harness.jobs import cli, committed_steps

from slurmflash.slurm.allocation import expand_hosts

pytestmark = pytest.mark.cluster
QUICK = ["worker.per_node=1", "rdzv.dead_after=6", "slurm.poll=2"]
NO_SLURM = "slurm.wrapper=env PATH=/nonexistent"  # as in a container without Slurm's commands
SLOW_AT_FIRST = ["/bin/sh", "-c", 'echo "on $SLURMFLASH_NODE"; [ $SLURMFLASH_ATTEMPT != 0 ] || exec sleep 600']
# Exits with 0 and work left, except in its second attempt.
TWICE = ["/bin/sh", "-c", 'echo "on $SLURMFLASH_NODE"; [ $SLURMFLASH_ATTEMPT = 0 ] || : >"$SLURMFLASH_RUN_DIR/done"']


def submit(cluster, options, *words, run_dir=None, folder=None):
    folder = folder or cluster.folder()
    settings = [f"run.dir={run_dir}"] if run_dir else []
    answer = cluster.command(*SLURMFLASH, "submit", "--parsable", *options.split(), *settings, *words, cwd=folder)
    return SlurmJob(cluster, answer.strip(), folder / f"slurm-{answer.strip()}.out", run_dir)


def resumed(job):
    return [(event["step"], event["source"]) for event in job.events("restore") if event["rank"] == 0]


def kill_on(cluster, node, pid):
    cluster.control("exec", node, "kill", "-KILL", str(pid))


def wait_for_end(job, status, requeues):
    job.wait(status)
    assert job.field("Restarts") == str(requeues), job.console
    return job


def test_one_job_outlives_a_kill_a_lost_node_preemption_and_a_time_limit(cluster, machine, tmp_path):
    gate, folder = Gate(tmp_path / "gate", 3), cluster.folder()
    example, same = small_example(folder, 20), "worker.env.OMP_NUM_THREADS=1"
    # The commit must take longer than Slurm's signals take to reach srun and the steps.
    slow = f"{NO_SLURM} PYTHONPATH={SCRIPTS / 'slow_storage'}:{ROOT} SLOW_STORAGE_S=2"
    settings = [*QUICK, same, slow, "nodes.spares=1", "slurm.margin=10m"]
    job = submit(cluster, "-N4 -t 60", *settings, "--", *gate.script, *example, folder=folder)
    job.run_dir = str(folder / f"runs/gated-{job.id}")
    job.expect(r"attempt 0 of run \w+ holds at 3")
    first, second, third, spare = expand_hosts(job.field("NodeList"))  # Slurm chooses four of the five
    assert job.find(f"attempt 0: 3 ranks on {first}, {second}, {third}"), job.console
    kill_on(cluster, third, job.worker_pid(2))
    job.expect(r"attempt 1 of run \w+ holds at 3")
    gate.move(7)
    job.expect("holds at 7")
    cluster.kill(second)
    job.expect(f"lost {second}; attempt 2: 3 ranks on {first}, {spare}, {third}")
    job.expect(r"attempt 2 of run \w+ holds at 7")
    gate.move(11)
    job.expect("holds at 11")
    until(lambda: "down" in cluster.states()[second], f"Slurm to miss {second}")

    cluster.command("sbatch", "-p", "urgent", "-N3", "--exclusive", "-o", os.devnull, "--wrap", "true")
    job.expect(rf"job {job.id} is requeued \(by Slurm\)")
    assert committed_steps(job.run_dir)[-1] == 11, "saved to memory only, by a loop that never saved again"
    undisturbed = machine.run("nodes.local=3", *QUICK, same, "--", *example).wait().weights
    gate.move(14)
    job.expect("holds at 14", timeout=120)

    cluster.command("scontrol", "update", f"JobId={job.id}", "TimeLimit=10")  # which leaves less than the margin
    job.expect(rf"job {job.id} is requeued \(1 of 50\)")
    cluster.command("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.find(r"job stopped: the time limit is \d+ s away")
    gate.move(99)
    assert wait_for_end(job, 0, requeues=2).field("JobState") == "COMPLETED"
    assert job.weights == undisturbed
    assert resumed(job)[-2:] == [(11, "storage"), (14, "storage")]
    assert len(set(job.find(r"of run (\w+) holds"))) == 1, "one run id"
    assert len(list(Path(job.run_dir).glob("logs/attempt-*/rank-0.log"))) == 5
    assert cli("nodes", "--json").stdout == "[]\n", "no node is blamed"
    assert cluster.leftovers() == {}


@pytest.mark.further
def test_time_limits_budgets_arrays_chains_and_scancel(cluster, tmp_path):
    folder = cluster.folder()
    words = [*QUICK, "slurm.command_timeout=3", "--", SCRIPTS / "endless.py"]
    hangs = "mkdir $0.hung 2>/dev/null && exec sleep 60"
    fails = '[ $1 = requeue ] && mkdir $0.failed 2>/dev/null && echo "Socket timed out" >&2 && exit 1'
    env = cluster.wrapped("scontrol", tmp_path / "unreliable", hangs, fails)
    mute = cluster.wrapped(
        "scontrol", tmp_path / "mute", "$real show job $SLURM_JOB_ID | grep -q JobState=RUNNING && exit 1"
    )
    # Since 23.02, Slurm also gives the time limit in a variable.
    (python := tmp_path / "python").write_text(f'#!/bin/sh\nunset SLURM_JOB_END_TIME\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    mute["SLURMFLASH_PYTHON"] = str(python)
    surprised = cluster.sbatch(folder, "-N1 -t 1", *QUICK, "--", *SLOW_AT_FIRST, env=mute)
    long = cluster.sbatch(folder, "-N1 -t 1 --array=1", *words, run_dir=folder / "task-%a", env=env)
    array = cluster.sbatch(
        folder, "-N1 --array=2,3", *QUICK, "run.done_file=done-%a", "slurm.max_requeues=1", "--", "true", run_dir=""
    )
    (folder / "done-3").touch()
    idle = cluster.sbatch(
        cluster.folder(), "-N1 -t 5", *QUICK, "slurm.margin=5m", "slurm.max_idle=2", "--", "sleep", "600"
    )
    run = cluster.folder() / "run"
    chain = submit(cluster, "-N1 --no-requeue", *QUICK, f"run.done_file={run}/done", "--", *TWICE, run_dir=run)
    slow_to_stop = ["/bin/sh", "-c", 'trap "exit 0" TERM; echo up; sleep 600 & wait']
    cancelled = cluster.sbatch(cluster.folder(), "-N1 -t 60", *QUICK, "slurm.margin=10m", "--", *slow_to_stop)
    shared = cluster.sbatch(cluster.folder(), "-N1 --array=0-1%1", *QUICK, "--", "true")

    def task(job, number, run_dir=""):
        return SlurmJob(cluster, f"{job.id}_{number}", job.output.with_name(f"slurm-{job.id}_{number}.out"), run_dir)

    # scancel wins, even over a stop that is under way and would requeue.
    cancelled.expect(r"\[rank 0\] up")
    cluster.command("scontrol", "update", f"JobId={cancelled.id}", "TimeLimit=13")
    cancelled.expect("the time limit is .* away; the workers stop at their next save")
    cluster.command("scancel", cancelled.id)
    assert wait_for_end(cancelled, 3, requeues=0).find("is not requeued: it was cancelled")

    successor = chain.wait(3).expect(r"does not let this job requeue, so job (\d+) goes on \(1 of 50\)")[0]
    assert chain.find("exited with 0, but it was interrupted")
    SlurmJob(cluster, successor, chain.output.with_name(f"slurm-{successor}.out"), run).wait().expect("attempt 1")

    assert wait_for_end(idle, 3, requeues=1).find("is not requeued: it saved no new step in 2 allocations in a row")
    assert wait_for_end(task(array, 2), 3, requeues=1).find("is not requeued: it has used its 1 requeues")
    wait_for_end(task(array, 3), 0, requeues=0)
    assert {path.name for path in (folder / "runs").iterdir()} == {f"true-{array.id}_2", f"true-{array.id}_3"}
    task(shared, 0).wait()
    assert task(shared, 1).wait(2).find("belongs to another task of job array")

    # Slurm's own clock, with the default margin: every step is taken once.
    long = wait_for_end(task(long, 1, folder / "task-1"), 0, requeues=1)
    steps = [int(step) for step in long.find(r"task 1 saves (\d+)")]
    assert steps == list(range(1, len(steps) + 1))
    assert resumed(long) == [(len(steps) - 5, "storage")]
    assert long.find("the time limit is .* away; the workers stop at their next save")
    assert long.find("`scontrol show` did not answer in 3 s") and long.find("requeue` failed: Socket timed out")
    assert json.loads((folder / "task-1/slurm/pace.json").read_text())["persist_s"] > 0

    assert wait_for_end(surprised, 0, requeues=1).find("the time limit comes without notice")
    assert surprised.find("DUE TO TIME LIMIT") and surprised.find(r"is requeued \(1 of 50\)")
    assert cluster.leftovers() == {}


def test_a_job_finishes_without_its_batch_host(cluster, tmp_path):
    script = ["/bin/sh", "-c", f'echo "on $SLURMFLASH_NODE"; until [ -e {tmp_path}/end ]; do sleep 0.1; done']
    job = cluster.sbatch(cluster.folder(), "-N2 -w n1,n2", *QUICK, "nodes.min=1", "--", *script)
    until(lambda: len(job.find(r"\] on n\d")) == 2, lambda: job.console)
    cluster.kill("n1")
    job.expect("the batch host is silent, so n2 looks after the job")
    job.expect("lost n1; attempt 1: 1 rank on n2")
    (tmp_path / "end").touch()
    job.expect("job finished: all workers finished")
    cluster.mend("n1")  # or Slurm would try for a minute to deliver the steps' output there
    until(lambda: job.field("JobState") != "RUNNING", lambda: f"the nodes to be given back: {job.console}")
    assert job.find("giving the nodes back")


def test_a_node_that_failed_its_check_is_left_out_of_later_jobs(cluster, tmp_path):
    hardware, where = BadHardware(tmp_path, n2="wrong"), ["--", "/bin/sh", "-c", 'echo "on $SLURMFLASH_NODE"']
    settings = [*QUICK, "nodes.min=1"]
    checked = [*settings, "check.on_start=true", *hardware.settings]
    first = cluster.sbatch(cluster.folder(), "-N2 -w n1,n2", *checked, *where, env=hardware.env).wait()
    assert hardware.fired("n2") and first.find("n2 stays out of your jobs for 24 h")
    second = cluster.sbatch(cluster.folder(), "-N2 -w n1,n2", *settings, *where).wait()
    assert second.find("remembered as bad: n2") and second.find(r"\] on (n\d)") == ["n1"]
    assert submit(cluster, "-N1", *QUICK, *where).wait().field("ExcNodeList") == "n2"


@pytest.mark.further
def test_a_repeat_offender_is_remembered_but_not_the_node_of_a_rank_that_crashes_anywhere(cluster):
    def remembered_after(condition):
        script = ["/bin/sh", "-c", f"if {condition}; then sleep 1; kill -SEGV $$; fi; sleep 3"]
        job = cluster.sbatch(cluster.folder(), "-N3 -w n1,n2,n3", *QUICK, "nodes.spares=1", "--", *script)
        until(lambda: job.status() is not None, lambda: job.console, 120)
        assert job.find(r"n\d is out \(failed first 3 times"), job.console
        return [bad["node"] for bad in json.loads(cli("nodes", "--json").stdout)]

    assert remembered_after('[ "$RANK" = 0 ]') == []
    assert remembered_after('[ "$SLURMFLASH_NODE" = n2 ]') == ["n2"]


@pytest.mark.further
def test_jobs_go_on_end_and_requeue_without_their_batch_hosts(cluster, tmp_path):
    def start(name, options, *settings):
        gate = Gate(tmp_path / name, 2)
        script = [*gate.script, SCRIPTS / "counter.py", "9", "0", "2"]
        return gate, cluster.sbatch(cluster.folder(), options, *QUICK, NO_SLURM, *settings, "--", *script)

    gate, job = start("ends", "-N3 -w n1,n2,n3", "nodes.min=2")
    small_gate, small = start("requeues", "-N2")
    for each, host in ((job, "n1"), (small, "n4")):
        each.expect("holds at 2")
        each.expect("committed step 2")
        assert each.field("BatchHost") == host
    cluster.kill("n1")
    cluster.kill("n4")

    job.expect("the batch host is silent, so n3 looks after the job")
    job.expect(r"attempt 1 of run \w+ holds at 2")
    (tmp_path / "ends.chatty").touch()  # more than the dead srun's buffers take
    gate.move(5)
    job.expect(r"attempt 1 of run \w+ holds at 5")
    (tmp_path / "ends.chatty").unlink()
    kill_on(cluster, "n2", job.agent_pid("n2"))
    job.expect(r"attempt 2 of run \w+ holds at 5")
    until(lambda: (5, "memory") in resumed(job), lambda: f"a restore from memory; so far {resumed(job)}")
    gate.move(99)
    job.expect("job finished: all workers finished")
    until(lambda: job.field("JobState") != "RUNNING", lambda: f"the nodes to be given back: {job.console[-2000:]}")
    assert committed_steps(job.run_dir)[-1] == 9

    small.expect(r"only 1 of the 2 nodes needed \(nodes.min\) are left; out: n4 \(down\)")
    small.expect(rf"job {small.id} is requeued \(1 of 50\)")
    small_gate.move(99)
    cluster.mend("n1")  # or Slurm would try for a minute to deliver the steps' output there
    cluster.mend("n4")
    assert wait_for_end(small, 0, requeues=1).field("JobState") == "COMPLETED"
    assert committed_steps(small.run_dir)[-1] == 9
    until(lambda: job.field("JobState") == "CANCELLED", "Slurm to clear the steps away", 120)
    assert cluster.leftovers() == {}


@pytest.mark.further
def test_a_bad_node_is_kept_out_until_it_is_forgiven(cluster, tmp_path):
    hardware = BadHardware(tmp_path, n1="wrong")
    checked = [*QUICK, "check.on_start=true", *hardware.settings]
    where = ["--", "/bin/sh", "-c", 'echo "on $SLURMFLASH_NODE"']
    job = cluster.sbatch(cluster.folder(), "-N2 -x n5", *checked, *where, env=hardware.env)
    job.expect(r"is requeued \(1 of 50\), without n1")
    (bad,) = json.loads(cli("nodes", "--json").stdout)
    assert bad["node"] == "n1" and "wrong arithmetic" in bad["reason"] and hardware.fired("n1")
    assert bad["until"] - bad["since"] == pytest.approx(86400)

    others = cluster.command("sbatch", "--parsable", "-N4", "-xn1", "--exclusive", "-o", os.devnull, "--wrap=sleep 99")
    until(lambda: cluster.command("squeue", "-h", "-tR", "-j", others.strip()), "n1 to be the only free node")
    plain = cluster.sbatch(cluster.folder(), "-N1", *QUICK, *where)
    plain.expect("remembered as bad: n1 .*; asking for other nodes")
    cluster.command("scancel", others.strip())
    submitted = submit(cluster, "-N1 -x n2", *QUICK, *where)
    assert expand_hosts(submitted.wait().field("ExcNodeList")) == ("n1", "n2")
    elastic = cluster.sbatch(cluster.folder(), "-N2 -w n1", *QUICK, "nodes.min=1", *where).wait()
    assert len(elastic.find(r"\] on n[2-5]")) == 1 and not elastic.find(r"\] on n1")
    insisting = cluster.sbatch(cluster.folder(), "-N1 -w n1", *QUICK, *where).wait()
    assert insisting.find("using n1 all the same") and insisting.find(r"\] on n1")

    assert not wait_for_end(plain, 0, requeues=1).find(r"\] on n1")
    assert expand_hosts(wait_for_end(job, 0, requeues=1).field("ExcNodeList")) == ("n1", "n5")
    assert len(job.find(r"\] on n[2-4]")) == 2 and not job.find(r"\] on n1")
    assert cli("nodes", "--forgive", "n1").stdout.startswith("forgave n1\n")
    assert submit(cluster, "-N1", *QUICK, *where).wait().field("ExcNodeList") == "(null)"


@pytest.mark.further
def test_other_ways_to_start_site_settings_and_what_a_killed_job_leaves(cluster, tmp_path):
    def own_script(options, line, env=None):
        folder = cluster.folder()
        (folder / "own.sbatch").write_text(f"#!/bin/bash\n{line}\n")
        return cluster.sbatch(folder, options, script=folder / "own.sbatch", run_dir="", env=env)

    run = f"{sys.executable} -m slurmflash run run.dir=run {' '.join(QUICK)}"
    twice = "run.done_file=run/done -- /bin/sh -c '" + TWICE[2] + "'"
    under_srun = own_script("-N2 --open-mode=append", f"srun {run} {twice}")
    crowded = own_script("-N2 --ntasks-per-node=2", f"srun {run} -- true")
    seen = 'echo "sees $SITE $CUDA_VISIBLE_DEVICES $SLURM_CPUS_ON_NODE $PASSED $(command -v python)"'
    (tmp_path / "site.yaml").write_text(
        Path(os.environ["SLURMFLASH_CONFIG"]).read_text()
        + "worker: {env: {SITE: from-file}}\nslurm: {srun_args: '--export=ALL,PASSED=on'}\n"
    )
    site = {
        "SLURMFLASH_CONFIG": str(tmp_path / "site.yaml"),
        "PATH": f"{Path(shutil.which('srun', path=cluster.env['PATH'])).parent}:/usr/bin:/bin",
    }
    tasks = own_script("-N2 --ntasks-per-node=4 -c2 --gpus-per-node=2", f"{run} -- /bin/sh -c '{seen}'", site)

    assert crowded.wait(2).find("srun started 4 tasks on 2 nodes.*Leave srun out")
    python = re.escape(f"{Path(sys.executable).parent}/python")
    assert len(tasks.wait().find(rf"\[rank \d\] sees from-file 0,1 8 on {python}\n")) == 2
    assert tasks.find("add `#SBATCH --no-kill`") and tasks.find("add `#SBATCH --open-mode=append`")
    assert wait_for_end(under_srun, 0, requeues=1).find("one srun over all nodes ends with any one of them")
    assert cluster.leftovers() == {}

    killed = cluster.sbatch(cluster.folder(), "-N1 -w n5", *QUICK, "--", *SLOW_AT_FIRST)
    killed.expect(r"\] on n5")
    # The node has its own processes, and no other job. `scancel --signal=KILL` would send SIGTERM first.
    pids = cluster.control("exec", "n5", "pgrep", "-f", "python.* -m slurmflash").split()
    cluster.control("exec", "n5", "sh", "-c", 'kill -STOP "$@"; kill -KILL "$@"; true', "-", *pids)
    until(lambda: killed.status() is not None, "the killed job to end")
    assert "slurmflash-0-" in cluster.leftovers()["n5"]
    cluster.sbatch(cluster.folder(), "-N1 -w n5", *QUICK, "--", "true").wait().expect("which a dead job of yours left")
    assert cluster.leftovers() == {}


@pytest.mark.further
def test_the_batch_script_prints_the_resolved_settings_of_a_group(cluster):
    folder = cluster.folder()
    (folder / "mine/site").mkdir(parents=True)
    (folder / "mine/site/lab.yaml").write_text("run.root: ${oc.env:SCRATCH}/runs\n")
    words = [
        "--config-dir",
        "mine",
        "--cfg",
        "job",
        "--resolve",
        "site=lab",
        "run.name=a",
        "ckpt.keep_every=${ckpt.keep}",
    ]
    job = cluster.sbatch(folder, "-N1", *words, run_dir="", env={"SCRATCH": str(folder)}).wait()
    assert job.find(r"(?m)^  dir: (.*)")[0] == f"{folder}/runs/a" and job.find(r"keep_every: (\d+)") == ["3"]
    assert not (folder / "runs").exists()


@pytest.mark.further
def test_a_sweep_is_one_array_whose_tasks_are_preempted_and_resume_alone(cluster):
    folder = cluster.folder()
    (folder / "mine/site").mkdir(parents=True)
    for name in "ab":
        (folder / f"mine/site/{name}.yaml").write_text(f"worker.env.SITE: {name}\nrun.root: all\n")
    words = ["--multirun", "--config-dir", "mine", *QUICK, "site=a,b"]
    array = submit(cluster, "-N1", *words, "--", SCRIPTS / "endless.py", "--lr", "1e-3,3e-4", folder=folder).id
    sweep = folder / f"all/endless-{array}"
    tasks = [SlurmJob(cluster, f"{array}_{n}", folder / f"slurm-{array}_{n}.out", sweep / str(n)) for n in range(4)]
    tasks[1].expect("task 1 saves 4")
    for task in (tasks[0], *tasks[2:]):
        task.wait()
    cluster.command("sbatch", "-p", "urgent", "-N5", "--exclusive", "-o", os.devnull, "--wrap", "true")
    assert wait_for_end(tasks[1], 0, requeues=1).find(r"is requeued \(by Slurm\)")
    assert [source for _, source in resumed(tasks[1])] == ["storage"]
    rows = [line.split()[:2] for line in cli("status", sweep).stdout.splitlines()[1:]]
    assert rows == [[task.run_dir, "finished"] for task in tasks]
    assert [task.find(r"with site (\w) and --lr (\S+)")[-1] for task in tasks] == [
        (site, rate) for site in "ab" for rate in ("1e-3", "3e-4")
    ]
