"""Megatron-LM's `pretrain` loop. It needs Python 3.12, so only `make test-megatron-lm` runs these."""

import shutil
import sys

import pytest
from harness import SCRIPTS, scenes, until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.frameworks,
    pytest.mark.timeout(600),
    pytest.mark.skipif(sys.version_info < (3, 12), reason="megatron.training needs Python 3.12: make test-megatron-lm"),
]
TRACKER = "latest_checkpointed_iteration.txt"
PARALLEL = ["--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2"]
LAYOUTS = {"tp2-pp2-dp2": PARALLEL, "tp2-dp2-distributed": [PARALLEL[0], "--use-distributed-optimizer"]}
RANKS = {"tp2-pp2-dp2": 8, "tp2-dp2-distributed": 4}
ENV = {"PYTHONPATH": scenes.PYTHONPATH, "CUDA_DEVICE_MAX_CONNECTIONS": "1", "OMP_NUM_THREADS": "1"}


def pretrain(machine, mode, *args, ranks=1, settings=(), torchrun=False):
    script = [SCRIPTS / "pretrain_faults.py", mode, "--train-iters=6", "--save-interval=2", "--seq-length=8", *args]
    if torchrun:
        command = [*scenes.torchrun("pretrain_megatron", ranks, restarts=1), *script]
        return machine.start(*command, env=ENV | scenes.torchrun_env(machine))
    settings = [f"worker.per_node={ranks}", "worker.max_restarts=1", *settings]
    return machine.run(*settings, "--", *script, env=ENV, run_dir=machine.folder / f"run-{len(machine.jobs)}")


def history(job):
    """Each iteration's loss, and the weights after it."""
    losses = job.find(r"iteration +(\d+)/ .* lm loss: (\S+)")
    weights = job.find(r"after (\d+) weights (\w+)")
    assert [step for step, _ in losses] == [step for step, _ in weights], job.console
    return [(int(step), loss, digest) for (step, loss), (_, digest) in zip(losses, weights, strict=True)]


def names(folder):
    return {path.name for path in folder.iterdir() if path.is_file() and path.suffix != ".distcp"}


@pytest.mark.parametrize(("layout", "torchrun"), [("tp2-pp2-dp2", False), ("tp2-dp2-distributed", True)])
def test_it_resumes_from_memory_from_storage_and_without_slurmflash(machine, layout, torchrun):
    def run(mode, *args):
        return pretrain(machine, mode, *LAYOUTS[layout], *args, ranks=RANKS[layout], torchrun=torchrun).wait(
            timeout=200
        )

    calm = history(run("stock", "--save=calm"))
    assert len(calm) == 6
    killed = run("3", "--save=ckpt", "--exit-interval=4")
    assert killed.find("killing the last rank") and killed.find(r"resumed at step (\d) from (?:\S+ )*memory") == ["3"]
    assert history(killed) == calm[:4]

    until(lambda: not list(machine.shm.iterdir()), "the memory to be cleared")
    ours, theirs = machine.folder / "ckpt", machine.folder / "calm"
    assert (ours / TRACKER).read_text() == "4"
    assert names(ours) == names(theirs)
    assert names(ours / "iter_0000004") == names(theirs / "iter_0000004") | {".slurmflash.json"}
    shutil.copytree(ours, machine.folder / "copy", ignore=shutil.ignore_patterns("step-*"))
    assert history(run("stock", "--save=copy", "--load=copy")) == calm[4:]
    later = run("flash", "--save=ckpt")
    assert later.find(r"resumed at step 4 from \S*/ckpt") and history(later) == calm[4:]


def test_a_run_begun_without_slurmflash_goes_on_and_old_folders_are_retired_as_by_megatron(machine):
    calm = history(pretrain(machine, "stock", "--save=calm").wait())
    pretrain(machine, "stock", "--save=ckpt", "--save-interval=1", "--exit-interval=2").wait()
    later = pretrain(machine, "flash", "--save=ckpt", "--save-interval=1", "--save-retain-interval=4").wait()
    assert history(later) == calm[2:]
    assert sorted(int(path.name[5:]) for path in machine.folder.glob("ckpt/iter_*")) == [1, 4, 6]


def test_a_restart_of_a_fine_tuning_resumes_it_from_s3(machine, bucket, s3_server):
    pretrain(machine, "stock", "--save=base", "--exit-interval=2").wait()
    tuning = ["--load=base", "--finetune", "--no-load-optim", "--no-load-rng"]
    calm = history(pretrain(machine, "stock", "--save=calm", *tuning).wait())
    killed = pretrain(machine, "3", "--save=unused", *tuning, settings=[f"ckpt.dir=s3://{bucket}/run"]).wait()
    assert killed.find("killing the last rank") and history(killed) == calm and len(calm) == 6
    assert s3_server.fs.cat(f"{bucket}/run/{TRACKER}") == b"6"
    assert not list(machine.folder.glob("unused/*"))


def test_a_stop_commits_the_step_reached(machine):
    job = pretrain(machine, "flash", "--save=ckpt", "--train-iters=99999", "--save-interval=99999")
    job.expect("after 4 weights")  # which follows the save of step 3
    job.process.terminate()
    job.wait(3)
    assert int((machine.folder / "ckpt" / TRACKER).read_text()) >= 3


@pytest.mark.parametrize(
    ("args", "named"),
    [
        (
            ["--ckpt-format=torch", "--non-persistent-ckpt-type=global"],
            "--ckpt-format torch.*--non-persistent-ckpt-type",
        ),
        (["--load=ckpt/", "--finetune"], "--finetune while --load is --save"),
    ],
)
def test_unsupported_options_are_refused_by_name_before_the_first_step(machine, args, named):
    job = pretrain(machine, "flash", "--save=ckpt", *args, settings=["worker.max_restarts=0"]).wait(1)
    assert job.find(f"first error: .*slurmflash does not support Megatron-LM with {named}") and not history(job)
