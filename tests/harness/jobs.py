"""Jobs as a user sees them: a console, an exit status, and the files of the run."""

import contextlib
import functools
import json
import os
import re
import subprocess

import psutil

from harness import SLURMFLASH, until
from slurmflash import events
from slurmflash.store import open_store


def cli(*words, **options):
    return subprocess.run([*SLURMFLASH, *map(str, words)], capture_output=True, text=True, timeout=120, **options)


def commits(folder):
    listed = cli("ckpt", "list", folder, "--json")
    assert listed.returncode == 0, listed.stderr
    return json.loads(listed.stdout)


def committed_steps(folder):
    return [commit["step"] for commit in commits(folder)]


class Job:
    """Subclasses give `status()`: the exit status, or None while the job runs."""

    def __init__(self, output, run_dir):
        self.output = output
        self.run_dir = str(run_dir)

    @functools.cached_property
    def store(self):
        return open_store(self.run_dir)

    @property
    def console(self):
        return self.output.read_text(errors="replace") if self.output.exists() else ""

    def find(self, pattern):
        return re.findall(pattern, self.console)

    def expect(self, pattern, timeout=90):
        """Waits for console output, and returns its matches."""
        until(lambda: self.find(pattern) or self.status() is not None, lambda: f"{pattern}:\n{self.console}", timeout)
        assert self.find(pattern), f"the job ended without {pattern}:\n{self.console}"
        return self.find(pattern)

    def wait(self, status=0, timeout=120):
        until(lambda: self.status() is not None, lambda: f"the job to end:\n{self.console}", timeout)
        assert self.status() == status, f"status {self.status()}:\n{self.console}"
        return self

    def events(self, *kinds):
        found = [event for event in events.read(self.store) if event["kind"] in kinds]
        return sorted(found, key=lambda event: event["time"])

    def worker_pid(self, rank, attempt=0):
        def pids():
            return [
                e["pids"][str(rank)]
                for e in self.events("workers")
                if e["attempt"] == attempt and str(rank) in e["pids"]
            ]

        return until(pids, lambda: f"rank {rank} of attempt {attempt}:\n{self.console}")[0]

    def agent_pid(self, node):
        return until(lambda: [e["pid"] for e in self.events("agent") if e["node"] == node], f"agent {node}")[-1]

    @property
    def weights(self):
        """The hash that the example prints at its end."""
        return self.expect(r"weights (\w{16})")[-1]


class LocalJob(Job):
    def __init__(self, command, output, run_dir, cwd, env):
        super().__init__(output, run_dir)
        with open(output, "wb") as file:
            self.process = subprocess.Popen(
                list(map(os.fspath, command)),
                cwd=cwd,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def status(self):
        return self.process.poll()

    def kill(self):
        """SIGKILL for the whole job, as in a power cut."""
        if self.status() is None:
            family = [root := psutil.Process(self.process.pid), *root.children(recursive=True)]
            for action in ("suspend", "kill"):
                for process in family:
                    with contextlib.suppress(psutil.Error):
                        getattr(process, action)()
            self.process.wait()


class Machine:
    """Starts jobs on this machine, in a folder and a shared-memory folder of their own."""

    def __init__(self, folder, shm):
        self.folder = folder
        self.shm = shm
        self.run_dir = folder / "run"
        self.ckpt_dir = self.run_dir / "checkpoints"
        self.jobs = []

    def start(self, *command, env=None, run_dir=None):
        output = self.folder / f"console-{len(self.jobs)}.txt"
        self.jobs.append(LocalJob(command, output, run_dir or self.run_dir, self.folder, env or {}))
        return self.jobs[-1]

    def run(self, *words, env=None, run_dir=None):
        """`slurmflash run WORDS...`"""
        defaults = [f"run.dir={run_dir or self.run_dir}", f"ckpt.shm_dir={self.shm}"]
        return self.start(*SLURMFLASH, "run", *defaults, *words, env=env, run_dir=run_dir)

    def stop(self):
        for job in self.jobs:
            job.kill()
