"""Real checks: alone, on this machine, on bare metal, under srun, and in a job."""

import json
import os
import re
import shlex
import sys

import pytest
from harness import ROOT, SCRIPTS, until
from harness.checks import CHECK, BadHardware, srun_check

from slurmflash.rendezvous.driver import newest_state

PLUGINS = ROOT / "examples/plugins"
TIMEOUT = "check.timeout=4"


def check(machine, *words, env=None):
    return machine.start(*CHECK, f"run.dir={machine.run_dir}", f"ckpt.shm_dir={machine.shm}", *words, env=env)


def train(machine, hardware, *words, run_dir=None):
    return machine.run("check.on_start=true", *hardware.settings, *words, env=hardware.env, run_dir=run_dir)


def waiting_script(machine):
    (script := machine.folder / "waits.py").write_text(
        "import os, time\nprint('training')\nwhile not os.path.exists('end'):\n    time.sleep(0.05)\n"
    )
    return script


def install(folder, entry_points):
    (info := folder / "site/site_checks-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: site-checks\nVersion: 1\n")
    (info / "entry_points.txt").write_text(entry_points)
    return {"PYTHONPATH": f"{ROOT}:{info.parent}:{PLUGINS}"}


def test_an_unknown_accelerator_lists_the_known_ones(machine):
    env = install(machine.folder, "[slurmflash.accelerators]\nfp64 = fp64_cpu:Fp64Cpu\n")
    console = check(machine, "check.accelerator=tpu", env=env).wait(2).console
    assert "unknown check.accelerator 'tpu'; known are auto, cpu, cuda, rocm, xpu, npu, fp64" in console
    assert not machine.run_dir.exists()


def test_a_check_in_a_batch_script_runs_inside_the_wrapper_and_ends_if_no_step_begins(machine):
    (srun := machine.folder / "srun").write_text('#!/bin/sh\necho "$@" >>steps\nexec sleep 300\n')
    (scontrol := machine.folder / "scontrol").write_text("#!/bin/sh\nexit 1\n")
    for program in (srun, scontrol):
        program.chmod(0o755)
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "PATH": f"{machine.folder}:{os.environ['PATH']}"}
    words = ["slurm.wrapper=box exec", "slurm.python=py3", "check.wait=0.2", "rdzv.dead_after=1"]
    assert check(machine, *words, env=env).wait(1, 30).find(r"no node has begun the check within 0.2 s \(check.wait\)")
    steps = re.findall(r"--nodelist=(\w+) .* box exec py3 .*check.command\n", (machine.folder / "steps").read_text())
    assert sorted(steps) == ["n1", "n2"]


@pytest.mark.slow
def test_one_node_checks_its_devices_with_the_example_plugins_and_keeps_its_results(machine):
    points = "[slurmflash.accelerators]\nfp64 = fp64_cpu:Fp64Cpu\n[slurmflash.checks]\ntmp = scratch_space:check\n"
    env = install(machine.folder, points)
    (found,) = json.loads(check(machine, "check.accelerator=fp64", "--json", env=env).wait().console)["nodes"].values()
    assert found["verdict"] == "ok" and found["hardware"].endswith("(fp64)")
    assert found["speeds"].keys() == {"matmul", "memory", "shm", "run.dir", "ckpt.dir"}

    (kept,) = (machine.run_dir / "checks/history").iterdir()
    history = json.loads(kept.read_text())
    history["entries"][0]["speeds"]["matmul"] *= 100
    kept.write_text(json.dumps(history))
    job = check(machine, f"check.accelerator={PLUGINS}/fp64_cpu.py:Fp64Cpu", "check.floor.memory=1e6").wait(1)
    assert job.find(r"is slow: device 0: memory reaches \S+ GB/s, below check.floor.memory")
    assert job.find(r"note on \S+ matmul is \S+ x slower than in its earlier checks")
    assert [entry["verdict"] for entry in json.loads(kept.read_text())["entries"]] == ["ok", "slow"]

    command = shlex.join([sys.executable, str(PLUGINS / "scratch_space.py"), "/", "1e9"])
    job = check(machine, f"check.commands.scratch={command}").wait(1)
    assert job.find(r"is faulty: check scratch: exit status 1: OSError: / has \S+ GB free")


@pytest.mark.slow
@pytest.mark.further
def test_hosts_meet_in_the_run_dir_and_a_device_or_a_missing_host_is_named(machine):
    hardware = BadHardware(machine.folder, b="wrong@1")
    env = hardware.env | {"BAD_HARDWARE_DEVICES": "2"}
    words = [*hardware.settings, "agent.address=127.0.0.1", "nodes.max=2"]
    hosts = [check(machine, *words, f"agent.name={name}", env=env) for name in "ab"]
    assert [host.wait(1).find("--exclude=(.*)") for host in hosts] == [["b"], ["b"]]
    assert hardware.findings()["b"]["reason"] == "device 1: wrong arithmetic in 1 of the 384 rows of a matrix product"

    # The second check in this run.dir owes nothing to the first.
    hardware.add(b="raise")
    alone = check(machine, *words, "agent.name=b", "check.wait=1", env=env).wait(1)
    assert alone.find("check failed: 1 faulty, 1 never showed up")
    assert {name: found["reason"] for name, found in hardware.findings().items()} == {
        "b": "start: RuntimeError: the driver is too old"
    }


@pytest.mark.cluster
@pytest.mark.further
def test_under_srun_each_fault_is_pinned_on_its_node(cluster):
    done, hardware = srun_check(cluster, 5, {"n1": "slow", "n2": "throttled", "n5": "hang"}, TIMEOUT)
    assert hardware.verdicts() == {"n1": "slow", "n2": "slow", "n3": "ok", "n4": "ok", "n5": "faulty"}, done.stdout
    reasons = {node: finding["reason"] for node, finding in hardware.findings().items()}
    assert reasons["n1"].startswith("device 0: matrix multiply is 1.") and "link" not in reasons["n1"]
    assert reasons["n2"].startswith("the link over eth0 is slow") and "device" not in reasons["n2"]
    assert reasons["n5"] == "device 0: the probe hung for 4 s (check.timeout)"
    assert done.returncode == 1 and done.stdout.count("--exclude=") == 1
    assert done.stdout.endswith("--exclude=n1,n2,n5\n")
    assert cluster.leftovers() == {}


@pytest.mark.cluster
def test_one_slow_link_between_two_nodes_is_undecided(cluster):
    done, hardware = srun_check(cluster, 2, {"n2": "throttled"})
    assert hardware.verdicts() == {"n1": "undecided", "n2": "undecided"}, done.stdout
    assert done.returncode == 1 and "--exclude" not in done.stdout


@pytest.mark.cluster
@pytest.mark.further
def test_in_a_batch_script_it_starts_the_steps_and_names_a_node_that_never_shows_up(cluster):
    folder = cluster.folder()
    (prolog := folder / "prolog").write_text('#!/bin/sh\n[ "$SLURMD_NODENAME" != n3 ]\n')
    prolog.chmod(0o755)
    words = [*CHECK, "check.wait=8", f"slurm.srun_args=--task-prolog={prolog}"]
    (script := folder / "check.sbatch").write_text(f"#!/bin/sh\n{shlex.join(words)}\n")
    job = cluster.sbatch(folder, "-N3 --nodelist=n[1-3]", script=script, run_dir="").wait(1)
    assert job.find(r"n3 is faulty: never showed up \(waited 8 s\)\ncheck failed: 2 ok, 1 faulty\n--exclude=n3\n")


@pytest.mark.slow
def test_a_job_replaces_a_slow_node_and_one_whose_probe_crashes_but_not_its_partner(machine):
    hardware = BadHardware(machine.folder, local0="crash in a pair", local1="crash once", local2="slow")
    words = ["nodes.local=4", "nodes.spares=2", "check.exclude_stragglers=true", "check.timeout=8"]
    job = train(machine, hardware, *words, "worker.resume_args=--resume", "--", SCRIPTS / "echo.py").wait()
    assert set(job.find(r'"argv": \[".*echo.py"(.*?)\]')) == {""}, "no worker had run before"
    assert hardware.verdicts() == {"local0": "faulty", "local1": "ok", "local2": "slow", "local3": "ok"}
    assert "passed only at the second try" in hardware.findings()["local1"]["notes"][0]
    assert job.find(r"the check found local0 faulty: the link over lo failed \(the probe crashed: killed by SIGKILL")
    assert sorted(event["node"] for event in job.events("workers")) == ["local1", "local3"]
    assert len(job.events("check")) == 1, "the spare was checked with the others, and not again"


@pytest.mark.slow
@pytest.mark.further
def test_a_first_failure_is_not_checked_but_one_that_repeats_is_here_through_s3(machine, bucket):
    hardware = BadHardware(machine.folder)
    (script := machine.folder / "fails.py").write_text(
        "import os, pathlib\n"
        "pathlib.Path(os.environ['BAD_HARDWARE'], 'local1').write_text('wrong')\n"
        "raise SystemExit(7)\n"
    )
    job = train(machine, hardware, "nodes.local=2", "--", script, run_dir=f"s3://{bucket}/run").wait(1)
    assert job.find("checking 2 nodes (.*)") == ["before training", "after 2 failures in a row"]
    assert hardware.verdicts() == {"local0": "ok", "local1": "faulty"}
    assert job.find(r"job failed: the check found local1 faulty: device 0: wrong arith.* fewer than 2 nodes")


@pytest.mark.slow
@pytest.mark.further
def test_a_check_is_abandoned_with_a_lost_node_and_a_bad_newcomer_never_trains(machine):
    hardware = BadHardware(machine.folder, b="hang")
    script = waiting_script(machine)

    def host(name):
        words = [f"agent.name={name}", "agent.address=127.0.0.1", "nodes.min=1", "nodes.max=2", "rdzv.dead_after=4"]
        return train(machine, hardware, *words, "rdzv.settle=60", "rdzv.park_timeout=0.1", "--", script)

    first, second = host("a"), host("b")
    until(lambda: hardware.fired("b"), lambda: f"the probe to hang:\n{first.console}")
    second.kill()
    first.expect(r"(?s)lost b; attempt 1: 1 rank on a.*\] training")
    hardware.add(c="wrong")
    third = host("c")
    first.expect(r"(?s)checking 2 nodes as c joined.*the check found c faulty.*1 rank on a.*\] training")
    (machine.folder / "end").touch()
    first.wait(), third.wait()
    assert hardware.verdicts() == {"a": "ok", "c": "faulty"}
    assert {event["node"] for event in first.events("workers")} == {"a"}


@pytest.mark.slow
@pytest.mark.further
def test_late_spares_check_themselves_while_they_stand_by_and_a_bad_one_refuses_its_rank(machine):
    hardware = BadHardware(machine.folder, b="wrong")
    script = waiting_script(machine)

    def host(name):
        words = [f"agent.name={name}", "agent.address=127.0.0.1", "rdzv.dead_after=4"]
        return train(machine, hardware, *words, "--", script)

    first = host("a")
    first.expect(r"\] training")
    bad = host("b")
    bad.expect("b will not train, as it is faulty: device 0: wrong arithmetic")
    until(lambda: len(first.events("check")) == 2, "each node's check")
    assert [event["phase"] for event in first.events("state")] == ["forming", "running"], "training was not disturbed"
    first.kill()
    until(lambda: "b" in newest_state(first.store).barred, "b to refuse its rank")
    good = host("c")  # only now, as a place goes to whichever spare notices it first
    good.expect(r"\] training")
    (machine.folder / "end").touch()
    good.wait(), bad.wait()
    assert len(first.events("check")) == 3 and hardware.fired("b")
    assert [event["node"] for event in first.events("workers")] == ["a", "c"]


@pytest.mark.slow
@pytest.mark.further
def test_a_node_that_dies_in_mid_check_is_named_and_a_check_that_runs_nowhere_bars_nobody(machine):
    hardware = BadHardware(machine.folder, b="hang in a pair")
    words = [*hardware.settings, "agent.address=127.0.0.1", "nodes.max=2", "rdzv.dead_after=3"]
    first, second = (check(machine, *words, f"agent.name={name}", env=hardware.env) for name in "ab")
    until(lambda: hardware.fired("b"), lambda: f"the probe to hang:\n{first.console}")
    second.kill()
    assert first.wait(1).find("b is faulty: fell silent during the check")
    assert hardware.verdicts() == {"a": "ok", "b": "faulty"}

    hardware.add(local0="raise")
    job = train(machine, hardware, "nodes.local=1", "--", SCRIPTS / "echo.py").wait()
    assert job.find("the driver is too old; it stays in the job") and job.find("could not run on any node")


@pytest.mark.slow
def test_a_job_keeps_only_its_last_checks(machine):
    for number in range(4):
        (folder := machine.run_dir / f"checks/generation-{number - 9}/round-1").mkdir(parents=True)
        (folder / "local0.json").touch()
    (script := machine.folder / "waits.py").write_text(
        "import glob, time\nwhile len(glob.glob('run/checks/generation-*')) > 3:\n    time.sleep(0.05)\n"
    )
    train(machine, BadHardware(machine.folder), "nodes.local=1", "--", script).wait()
    assert len([*machine.run_dir.glob("checks/generation-*/verdict.json")]) == 1
