"""Several short trainings in one job, as a framework takes longer to import than to train.

A scene is a dict with a `name`. What its ranks print goes to NAME.txt. A scene with `kill_after` has a rank killed
after that step, and is played again by the next attempt.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import torch.distributed as dist

from harness import ROOT, SCRIPTS
from harness.jobs import Machine

PYTHONPATH = f"{ROOT}:{ROOT / 'examples'}:{ROOT / 'tests'}"


def play(run):
    """The script's side. `run` takes a scene."""
    for scene in json.loads(Path(sys.argv[1]).read_text()):
        if not (done := Path(f"{scene['name']}.done")).exists():
            with open(f"{scene['name']}.txt", "a", buffering=1) as file, contextlib.redirect_stdout(file):
                run(scene)
            dist.barrier()
            done.touch()
    dist.barrier()
    if "SLURMFLASH_ATTEMPT" in os.environ:
        os._exit(0)  # unloading the frameworks would take seconds; torchrun's forked workers skip it by themselves


def before_step(scene, step):
    killed = Path(f"{scene['name']}.killed")
    if step - 1 == scene.get("kill_after") and not killed.exists():
        dist.barrier()
        if dist.get_rank() == dist.get_world_size() - 1:
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        dist.barrier()


def torchrun(preload, ranks, restarts):
    """It forks the workers, having imported the framework once."""
    return [
        *[sys.executable, "-c", f"import {preload}, torch.distributed.run as run; run.main()"],
        *[f"--nproc-per-node={ranks}", f"--max-restarts={restarts}", "--start-method=fork", "--run-path"],
        *["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"],
    ]


def torchrun_env(machine):
    return {
        "PYTHONPATH": PYTHONPATH,
        "OMP_NUM_THREADS": "1",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
        "SLURMFLASH_CKPT": json.dumps({"shm_dir": str(machine.shm)}),
    }


def _kills(scenes):
    return sum("kill_after" in scene for scene in scenes)


class Stage:
    """The test's side."""

    def __init__(self, machine, script, preload):
        self.machine = machine
        self._script = SCRIPTS / script
        self._preload = preload

    def _words(self, scenes):
        (plan := self.machine.folder / f"scenes-{len(self.machine.jobs)}.json").write_text(json.dumps(scenes))
        return [self._script, plan]

    def under_agent(self, scenes, *settings, env=None):
        run_dir = self.machine.folder / f"run-{len(self.machine.jobs)}"
        words = [f"worker.preload=[{self._preload}]", f"worker.max_restarts={_kills(scenes)}", *settings]
        words += ["--", *self._words(scenes)]
        return self.machine.run(*words, env={"PYTHONPATH": PYTHONPATH, **(env or {})}, run_dir=run_dir)

    def under_torchrun(self, scenes, ranks, env=None):
        command = torchrun(self._preload, ranks, restarts=_kills(scenes))
        return self.machine.start(*command, *self._words(scenes), env=torchrun_env(self.machine) | (env or {}))

    def said(self, name, pattern):
        return re.findall(pattern, (self.machine.folder / f"{name}.txt").read_text())

    def losses(self, name):
        return [(int(step), float(loss)) for step, loss in self.said(name, r"step (\d+) loss (\S+)")]

    def weights(self, name):
        return self.said(name, r"weights (\w{16})")[-1]

    def resumed(self, name):
        """Each rank's step and source."""
        return [(int(step), source) for step, source in self.said(name, r"resumed (\d+) from (\w+)")]

    def was_killed(self, name):
        return (self.machine.folder / f"{name}.killed").exists()


@contextlib.contextmanager
def stage(folder, script, preload):
    """For a fixture that several tests share."""
    machine = Machine(folder, Path(tempfile.mkdtemp(prefix="test-", dir="/dev/shm")))
    try:
        yield Stage(machine, script, preload)
    finally:
        machine.stop()
        shutil.rmtree(machine.shm, ignore_errors=True)
