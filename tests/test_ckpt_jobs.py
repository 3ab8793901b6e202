"""Checkpoints of several ranks, under agents, torchrun and plain python."""

import json
import sys

import pytest
from harness import ROOT, SCRIPTS, until
from harness.faults import check_journal, small_example, with_kills
from harness.jobs import commits, committed_steps
from harness.stock import stock_load

pytestmark = pytest.mark.slow
TWO_BY_TWO = ["nodes.local=2", "worker.per_node=2"]


@pytest.mark.parametrize(
    ("case", "with_state"),
    [
        ("only-rank-0-has-state", "0"),
        ("only-rank-0-calls", "0123"),
        ("all-load-but-rank-0-saves", "0123"),
        ("half-have-none", "02"),
        ("different-keys", "0123"),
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


def slow_storage(seconds):
    return {"PYTHONPATH": f"{SCRIPTS / 'slow_storage'}:{ROOT}", "SLOW_STORAGE_S": str(seconds)}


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


def test_a_persist_that_cannot_wait_is_given_up_loudly(machine):
    job = machine.run(
        "ckpt.max_wait=0.1", "ckpt.keep=99", "--", SCRIPTS / "counter.py", "3", "0", "1", env=slow_storage(2)
    )
    job.wait()
    assert job.find(r"warning: rank 0 gave up persisting step (\d).*ckpt.max_wait") == ["2", "3"]
    assert committed_steps(machine.ckpt_dir) == [1, 3]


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
            if seal["id"]["step"] >= 19:
                shares[seal["rank"]] = sum(file["size"] for file in seal["files"] if file["name"].startswith("shared"))
        return len(shares) == 4

    until(whole_step, "a seal of each rank")
    assert all(abs(share - (1 << 20)) < 1 << 14 for share in shares.values()), shares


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


def test_under_plain_python_it_resumes_from_the_commit(machine):
    machine.start(sys.executable, *small_example(machine.folder, 3)).wait()
    job = machine.start(sys.executable, *small_example(machine.folder, 5)).wait()
    assert job.find(r"step (\d) loss") == ["4", "5"]
    assert committed_steps(machine.folder / "checkpoints") == [3, 5]
