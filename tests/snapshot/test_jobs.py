"""Checkpoints of several ranks, under agents, torchrun and plain python."""

import json
import os
import subprocess
import sys

import pytest
from harness import ROOT, SCRIPTS, SLURMFLASH, unavailable, until
from harness.faults import check_journal, small_example, with_kills
from harness.jobs import cli, commits, committed_steps
from harness.stock import stock_load

pytestmark = pytest.mark.slow
TWO_BY_TWO = ["nodes.local=2", "worker.per_node=2"]


@pytest.mark.parametrize(
    ("case", "with_state"),
    [
        pytest.param("only-rank-0-has-state", "0", marks=pytest.mark.further),
        pytest.param("only-rank-0-calls", "0123", marks=pytest.mark.further),
        ("all-load-but-rank-0-saves", "0123"),
        pytest.param("half-have-none", "02", marks=pytest.mark.further),
        pytest.param("different-keys", "0123", marks=pytest.mark.further),
    ],
)
def test_ranks_with_unequal_state_commit_and_resume(machine, case, with_state):
    first = machine.run(*TWO_BY_TWO, "--", SCRIPTS / "uneven.py", case, "6").wait()
    assert first.find("rank 0 on local0 failed: killed by SIGKILL")
    assert sorted(first.find(r"rank (\d) checked step 3 from (?:memory|peer)")) == list(with_state)
    assert committed_steps(machine.ckpt_dir)[-2:] == [4, 6]
    second = machine.run("nodes.local=1", "worker.per_node=4", "--", SCRIPTS / "uneven.py", case, "6").wait()
    assert sorted(second.find(r"rank (\d) checked step 6 from storage")) == list(with_state)
    assert not list(machine.shm.iterdir())


def test_a_saver_that_never_calls_is_named_with_the_remedy(machine):
    settings = ["worker.per_node=3", "ckpt.saver_timeout=1", "worker.max_restarts=0"]
    job = machine.run(*settings, "--", SCRIPTS / "uneven.py", "silent-ranks", "2").wait(1)
    assert job.find(r"first error: rank 0 .* ranks 1, 2 .*step 1.* Checkpointer\(ranks=\[...\]\) names the savers")


def test_a_persist_that_only_one_rank_asks_for_fails_the_job_even_without_close(machine):
    (script := machine.folder / "train.py").write_text(
        "import os, slurmflash\n"
        "ckpt = slurmflash.Checkpointer()\n"
        "if os.environ['RANK'] == '0':\n"
        "    ckpt.save(10, {}, persist=True)\n"
    )
    job = machine.run("worker.per_node=2", "--", script).wait(1)
    assert job.find(r"step 10 was not committed: rank 1 never saved step 10.*names the savers")


def slow_storage(seconds):
    return {"PYTHONPATH": f"{SCRIPTS / 'slow_storage'}:{ROOT}", "SLOW_STORAGE_S": str(seconds)}


@pytest.mark.further
def test_with_storage_ten_times_slower_than_a_step_every_persist_holds_exactly_its_step(machine):
    job = machine.run(
        *TWO_BY_TWO, "ckpt.keep=99", "--", SCRIPTS / "counter.py", "24", "0.05", "3", env=slow_storage(0.5)
    )
    job.wait()
    assert min(event["seconds"] for event in job.events("commit")) >= 0.5
    assert committed_steps(machine.ckpt_dir) == list(range(3, 25, 3))
    for commit in commits(machine.ckpt_dir):
        state = stock_load(commit["path"])
        assert state.pop("step") == commit["step"]
        assert sorted(state) == ["common", "own0", "own1", "own2", "own3"]
        assert all(tensor.eq(commit["step"]).all() for tensor in state.values())
        assert commit["bytes"] < 1.1 * sum(tensor.nbytes for tensor in state.values()), "replicas are written once"


@pytest.mark.further
def test_a_persist_that_cannot_wait_is_given_up_loudly(machine):
    job = machine.run(
        "ckpt.max_wait=0.1", "ckpt.keep=99", "--", SCRIPTS / "counter.py", "3", "0", "1", env=slow_storage(2)
    )
    job.wait()
    assert job.find(r"warning: rank 0 gave up persisting step (\d).*ckpt.max_wait") == ["2", "3"]
    assert committed_steps(machine.ckpt_dir) == [1, 3]


def test_wait_makes_up_for_a_persist_that_was_given_up(machine):
    (script := machine.folder / "waits.py").write_text(
        "import os, slurmflash\n"
        "ckpt = slurmflash.Checkpointer()\n"
        "ckpt.save(1, {'a': 1}, persist=True), ckpt.save(2, {'a': 2}, persist=True)\n"
        "ckpt.wait()\n"
        "print('readable:', os.path.exists(f'{ckpt.dir}/step-2/.metadata'))\n"
    )
    job = machine.run("ckpt.max_wait=0", "--", script, env=slow_storage(0.5)).wait()
    assert job.find("gave up persisting step 2") and job.find("readable: True")


def test_local_ranks_each_copy_a_share_of_replicated_state(machine):
    job = machine.run("worker.per_node=4", "--", SCRIPTS / "counter.py", "9999", "0.05", "9999")
    job.expect("step 20 loss")
    shares = {}

    def whole_step():
        for path in machine.shm.glob("*/*/*.seal"):
            try:
                seal = json.loads(path.read_bytes())
            except (OSError, ValueError):
                continue  # it is being replaced
            if seal["id"]["step"] >= 19 and not seal["extra"]:  # which a rank fills for a late neighbour
                shares[seal["rank"]] = sum(file["size"] for file in seal["files"] if file["name"].startswith("shared"))
        return len(shares) == 4

    until(whole_step, "a seal of each rank")
    assert all(abs(share - (1 << 20)) < 1 << 14 for share in shares.values()), shares


def test_ranks_that_save_different_steps_are_shown_both(machine):
    job = machine.run("worker.per_node=2", "worker.max_restarts=0", "--", SCRIPTS / "uneven.py", "other-steps", "2")
    (message,) = job.wait(1).find("first error: .*different steps(.*)")
    assert "rank 0 gave step 1" in message and "rank 1 gave step 11" in message


def test_all_ranks_pass_over_damaged_commits_to_the_same_step(machine):
    counter = [*TWO_BY_TWO, "ckpt.keep=9", "--", SCRIPTS / "counter.py", "4", "0", "1"]
    machine.run(*counter).wait()
    (flipped,) = machine.ckpt_dir.glob("step-4/*/rank-3.distcp")
    flipped.write_bytes(flipped.read_bytes()[:9000] + b"!" + flipped.read_bytes()[9001:])
    os.truncate(next(machine.ckpt_dir.glob("step-3/*/shared-*-1.distcp")), 1000)
    next(machine.ckpt_dir.glob("step-2/*/rank-2.json")).unlink()
    job = machine.run(*counter).wait()
    assert job.find(r"warning: passing over step (\d): .*(checksum|1000 bytes|missing)") == [
        ("4", "checksum"),
        ("3", "1000 bytes"),
        ("2", "missing"),
    ]
    assert [event["step"] for event in job.events("restore")] == [1] * 4
    assert cli("ckpt", "verify", machine.ckpt_dir).returncode == 0, "the steps were saved again"


def test_ranks_share_a_cadence_and_roll_back_together_across_a_restart(machine):
    settings = ["ckpt.every=0.1", "ckpt.persist_every=0.3", "ckpt.keep=999"]
    job = machine.run(*TWO_BY_TWO, *settings, "--", SCRIPTS / "spike.py").wait()
    assert len(job.find("rank 1 on local0 failed: killed by SIGKILL")) == 1
    ((back,),) = {(event["step"],) for event in job.events("rollback")}
    for attempt in (0, 1):
        assert job.find(rf"attempt {attempt} skips from (\d+) to (\d+)") == [(str(back), "99")] * 4
    saved = job.find(r"saved (\[.*\])")
    assert len(saved) == 4 and len(set(saved)) == 1 and 1 < len(json.loads(saved[0])) < 200 - back
    found = commits(machine.ckpt_dir)
    assert found[-1]["step"] == 200 and len(found) > 2
    assert not any(stock_load(commit["path"])["poisoned"] for commit in found if commit["step"] > back)


STAGES = ["replace .distcp", "replace done-", "replace /.metadata", "link commit-", "unlink commit-", "unlink .distcp"]


def test_no_commit_is_lost_when_the_agent_is_killed_at_any_stage(machine):
    counter = ["worker.per_node=2", "ckpt.keep=1", "--", SCRIPTS / "counter.py"]
    newest = 0
    for stage in STAGES:
        env = {"PYTHONPATH": f"{SCRIPTS / 'dying_agent'}:{ROOT}", "DIE_AT": stage}
        job = machine.run(*counter, "999", "0", "1", env=env)
        job.expect(f"dying at {stage}")
        job.kill()
        assert all(int(step) >= newest for step in job.find(r"checked step (\d+)"))
        records = sorted(int(path.parent.name[5:]) for path in machine.ckpt_dir.glob("step-*/commit-*"))
        assert records[-1] >= max([newest, *map(int, job.find(r"committed step (\d+)"))])
        for step in records:
            assert stock_load(machine.ckpt_dir / f"step-{step}")["common"].eq(step).all()
        newest = records[-1]
    job = machine.run(*counter, str(newest + 5), "0", "1").wait()
    assert not job.find("passing over") and job.find("resumed at step .* from memory")
    assert [path.name for path in machine.ckpt_dir.glob("step-*")] == [f"step-{newest + 5}"]


def test_a_worker_killed_at_any_stage_of_save_resumes_a_whole_step(machine):
    stages = "before:ShareGroups before:LeaseSlot after:LeaseSlot before:SealSlot after:SealSlot before:AwaitCommits"
    job = machine.run(*TWO_BY_TWO, "ckpt.keep=99", "--", SCRIPTS / "counter.py", "21", "0", "2", stages).wait()
    assert job.find(r"dying (\S+)") == stages.split()
    resumed = [int(step) for step in job.find(r"rank 0 checked step (\d+)")]
    lost = [int(died) - step for died, step in zip(job.find(r"dying \S+ at step (\d+)"), resumed[1:], strict=True)]
    assert lost[:4] == [1] * 4 and set(lost[4:]) <= {0, 1}, "only the save that it died in, if any"
    assert set(range(2, 21, 2)) <= set(committed_steps(machine.ckpt_dir))


def on_tmpfs(machine, folder, size, *words):
    """A job that sees a small file system at `folder`."""
    if subprocess.run(["unshare", "-rm", "true"]).returncode:
        unavailable("mount namespaces are not allowed here")
    folder.mkdir(exist_ok=True)
    mount = f'mount -t tmpfs -o size={size} none "$0" && exec "$@"'
    settings = [f"run.dir={machine.run_dir}", f"ckpt.shm_dir={machine.shm}"]
    return machine.start("unshare", "-rm", "sh", "-c", mount, folder, *SLURMFLASH, "run", *settings, *words)


@pytest.mark.further
def test_with_little_shared_memory_it_says_so_and_goes_on(machine):
    script = ["--", SCRIPTS / "counter.py", "8", "0", "2", "after:SealSlot"]
    job = on_tmpfs(machine, machine.shm, "6m", *TWO_BY_TWO, *script).wait()
    assert job.find(r"a slot needs [\d.]+ MiB, but .* has room for .* tmpfs: saves go straight to files in")
    assert job.find(r"dying (\S+)") and not job.find("SIGBUS")
    assert committed_steps(machine.ckpt_dir)[-1] == 8 and not list(machine.ckpt_dir.glob(".slurmflash-*"))
    job = on_tmpfs(machine, machine.shm, "2m", *TWO_BY_TWO, *script[:-1]).wait()
    assert len(job.find("checked step 8")) == 4


def test_a_full_disk_is_foreseen_and_if_the_last_persist_fails_so_does_the_job(machine):
    settings = [f"ckpt.dir={machine.folder / 'disk'}", "ckpt.retry_for=0.2", "worker.max_restarts=1"]
    job = on_tmpfs(machine, machine.folder / "disk", "6m", *settings, "--", SCRIPTS / "counter.py", "4", "0", "2")
    job.wait(1)
    assert job.find(r"will not fit in .* 4 x 4\.3 MiB = 17\.\d MiB, but .* are free")
    assert job.find(r"committed step (\d)") == ["2"] and job.find("step 4 loss")
    assert job.find("step 4 was not committed: the files of rank 0 are missing.*No space left on device")


def test_under_torchrun_it_resumes_from_memory_exactly(machine):
    script = small_example(machine.folder, 12)
    expected = machine.run("worker.per_node=3", "--", *script).wait().weights
    plan = [{"rank": 1, "step": 8, "when": "copy"}]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "--max-restarts=1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "SLURMFLASH_CKPT": json.dumps({"shm_dir": str(machine.shm)})}
    job = machine.start(*torchrun, *with_kills(machine.folder, plan, script), "--ckpt-dir=ckpt", env=env).wait()
    check_journal(machine.folder, plan, ranks=3)
    assert job.weights == expected
    assert committed_steps(machine.folder / "ckpt") == [7, 12], "the step in memory is persisted after a crash"
    until(lambda: not list(machine.shm.iterdir()), "the saver to clear up")


@pytest.mark.further
def test_under_plain_python_it_resumes_from_the_commit(machine):
    machine.start(sys.executable, *small_example(machine.folder, 3)).wait()
    job = machine.start(sys.executable, *small_example(machine.folder, 5)).wait()
    assert job.find(r"step (\d) loss") == ["4", "5"]
    assert committed_steps(machine.folder / "checkpoints") == [3, 5]
