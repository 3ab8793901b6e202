"""A job that trains on and on while a test takes its nodes away, and is then compared with a calm one."""

import re

import s3fs
import torch

from harness import SCRIPTS, SLURMFLASH, until
from harness.cluster import MINICLUSTER
from harness.faults import small_example
from harness.jobs import Job, cli, commits
from harness.stock import stock_load
from slurmflash.rendezvous.driver import newest_state

DEAD_AFTER = 3


class Endless(Job):
    """Watches a run through its store. `consoles` are the jobs whose output is searched."""

    def __init__(self, machine, run_dir, folder, *options):
        super().__init__(None, run_dir)
        self.machine = machine
        self.consoles = []
        self.settings = [f"rdzv.dead_after={DEAD_AFTER}", "worker.env.OMP_NUM_THREADS=1"]  # threads change rounding
        self.script = [SCRIPTS / "paced.py", "0.2", *small_example(folder, 99999), "--width=16", *options]

    @property
    def console(self):
        return "\n".join(job.console for job in self.consoles)

    def status(self):
        return None

    @property
    def state(self):
        return newest_state(self.store)

    def start_on(self, cluster, node, *settings, env=None, before=()):
        """An agent on a node of the test cluster, as on bare metal."""
        words = [f"run.dir={self.run_dir}", *self.settings, *settings, "--", *self.script]
        command = [MINICLUSTER, "exec", node, *before, *SLURMFLASH, "run", *words]
        self.consoles.append(self.machine.start(*command, env=cluster.env | (env or {})))
        return self.consoles[-1]

    def start_here(self, *settings, env=None):
        words = [*self.settings, "agent.address=127.0.0.1", *settings, "--", *self.script]
        self.consoles.append(self.machine.run(*words, run_dir=self.run_dir, env=env))
        return self.consoles[-1]

    def trains_on(self, size, *, without=(), after=-1):
        """Waits for a generation that has loaded, trained and been mirrored. Returns its members' names."""

        def ready():
            state = self.state
            if not (state and state.phase == "running" and state.attempt > after and len(state.members) == size):
                return None
            names = [member.name for member in state.members]
            own = [e for e in self.events("workers", "mirrored") if e["node"] == names[0]]
            mirrored = [e["kind"] for e in own[-2:]] == ["workers", "mirrored"] and own[-2]["attempt"] == state.attempt
            return mirrored and not set(names) & set(without) and names

        return until(ready, lambda: f"training on {size} nodes without {without}:\n{self.state}\n{self.console}", 90)

    def stands_by(self, name):
        def waiting():
            marks = self.store.list(f"rdzv/marks/{self.state.generation}")
            return any(re.fullmatch(rf"{name}@\w+\.waiting", mark) for mark in marks)

        until(waiting, lambda: f"{name} to stand by:\n{self.console}")

    def stop(self):
        done = cli("stop", self.run_dir)
        assert done.returncode == 0 and "stopped by" in done.stdout, done.stderr + self.console

    def assert_like_undisturbed(self, ranks, *, exactly):
        last = commits(f"{self.run_dir}/checkpoints")[-1]
        if last["path"].startswith("s3://"):
            s3fs.S3FileSystem(skip_instance_cache=True).get(
                last["path"], copy := str(self.machine.folder / "copy"), recursive=True
            )
            last["path"] = copy
        calm = self.machine.folder / f"calm-{len(self.machine.jobs)}"
        script = [*self.script[2:], f"--steps={last['step']}"]
        self.machine.run(f"worker.per_node={ranks}", "--", *script, run_dir=calm).wait()
        ours, theirs = stock_load(last["path"]), stock_load(calm / f"checkpoints/step-{last['step']}")
        assert (ours["data"], ours["tokens"]) == (theirs["data"], theirs["tokens"])
        for weights in (ours["model"], theirs["model"]) if not exactly else ():
            # The keys' bias has no gradient but rounding noise, which Adam scales up to full steps.
            weights["blocks.0.self_attn.in_proj_bias"].view(3, -1)[1] = 0
        torch.testing.assert_close(ours["model"], theirs["model"], rtol=0, atol=0 if exactly else 1e-4)
