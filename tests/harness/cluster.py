"""A real Slurm cluster in namespaces; see tests/testbed/minicluster."""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from harness import ROOT, SCRIPTS, unavailable, until
from harness.jobs import Job

MINICLUSTER = ROOT / "tests/testbed/minicluster"
SBATCH_SCRIPT = ROOT / "sbin/flashrun.sbatch"
_ACTIVE = ("PENDING", "RUNNING", "COMPLETING", "CONFIGURING", "REQUEUED", "SUSPENDED")
RELEASES = ("22.05", "24.11")  # Debian 12's, and the one that tests/testbed/setup unpacks


class Cluster:
    def __init__(self, nodes, *options, release=RELEASES[0], conf=""):
        """`options` are for `minicluster up`, and `conf` is added to slurm.conf."""
        if os.geteuid():
            unavailable("the Slurm test cluster needs root")
        if not shutil.which("slurmctld", path="/usr/sbin:/usr/local/sbin"):
            unavailable("Slurm is not installed; run tests/testbed/setup")
        if release != RELEASES[0]:
            options += (f"--slurm={ROOT}/.tools/slurm-{release}",)
            if not (ROOT / f".tools/slurm-{release}/installed").exists():
                unavailable(f"Slurm {release} is not unpacked; run tests/testbed/setup")
        routes = subprocess.run(["ip", "route"], capture_output=True, text=True, check=True).stdout
        net = next(n for n in range(os.getpid() % 200, 256) if f"10.213.{n}.0/24" not in routes)
        self.names = [f"n{number}" for number in range(1, nodes + 1)]
        self.env = {"MINICLUSTER_NET": str(net), "SLURMFLASH_PYTHON": sys.executable, "MINICLUSTER_CONF": conf}
        self.env["PATH"] = os.environ["PATH"]  # `minicluster env` puts another release's commands first
        self.control("up", str(nodes), *options)
        self.env |= dict(shlex.split(line)[1].split("=", 1) for line in self.control("env").splitlines())
        self.shared = Path(self.env["MINICLUSTER_SHARED"])
        self.host = self.env["MINICLUSTER_HOST_IP"]
        self.broken = {}  # for each node, the verb that mends it

    def command(self, *words, check=True, env=None, cwd=None):
        done = subprocess.run(
            list(map(os.fspath, words)),
            env=os.environ | self.env | (env or {}),
            cwd=cwd,
            capture_output=True,
            text=True,
            timeout=120,
        )
        assert not (check and done.returncode), f"{words}: {done.stdout}{done.stderr}"
        return done.stdout

    def control(self, *words, check=True):
        return self.command(MINICLUSTER, *words, check=check)

    def folder(self):
        """A new folder that all nodes share."""
        (folder := self.shared / secrets.token_hex(4)).mkdir()
        return folder

    def sbatch(self, folder, options, *words, run_dir=None, script=SBATCH_SCRIPT, env=None):
        """`sbatch OPTIONS flashrun.sbatch run.dir=... WORDS...`, from `folder`. `run_dir=""` leaves it unset."""
        run_dir = folder / "run" if run_dir is None else run_dir
        words = [f"run.dir={run_dir}", *words] if run_dir else words
        job_id = self.command("sbatch", "--parsable", *options.split(), script, *words, env=env, cwd=folder).strip()
        return SlurmJob(self, job_id, folder / f"slurm-{job_id}.out", run_dir)

    def wrapped(self, name, folder, *lines):
        """An environment in which one of Slurm's commands runs these lines first. They may add to the path $0."""
        folder.mkdir()
        real = shutil.which(name, path=self.env["PATH"])
        (folder / name).write_text("\n".join(["#!/bin/sh", f"real={real}", *lines, 'exec $real "$@"\n']))
        (folder / name).chmod(0o755)
        return {"PATH": f"{folder}:{self.env['PATH']}"}

    def kill(self, node):
        self.control("kill", node)
        self.broken[node] = "revive"

    def cut(self, node):
        self.control("cut", node)
        self.broken[node] = "heal"

    def mend(self, node, *, had_job=True):
        if self.broken[node] == "revive" and had_job:  # else Slurm may take a minute to miss the node's job
            until(lambda: "down" in self.states()[node], f"Slurm to mark {node} down")
        self.control(self.broken.pop(node), node)

    def states(self):
        return dict(line.split() for line in self.command("sinfo", "-hN", "-p", "main", "-o", "%N %T").splitlines())

    def leftovers(self):
        """What jobs have left in shared memory, or running, on the live nodes."""
        look = "ls /dev/shm; pgrep -af 'slurmflas[h]|pytho[n]'; true"
        found = {n: self.control("exec", n, "sh", "-c", look) for n in self.names if self.broken.get(n) != "revive"}
        return {node: text for node, text in found.items() if text}

    def reset(self):
        self.command("scancel", "--user=root")
        for node in list(self.broken):
            self.mend(node)
        until(lambda: not self.command("squeue", "-h"), lambda: f"the queue to empty: {self.command('squeue')}", 120)
        until(lambda: set(self.states().values()) == {"idle"}, lambda: f"idle nodes: {self.states()}", 120)
        for node in self.names:
            self.control("exec", node, "sh", "-c", "rm -rf /dev/shm/slurmflash-*")

    def down(self):
        self.control("down")
        shutil.rmtree(self.env["MINICLUSTER_DIR"], ignore_errors=True)


class SlurmJob(Job):
    def __init__(self, cluster, job_id, output, run_dir):
        super().__init__(output, run_dir)
        self.cluster = cluster
        self.id = job_id

    def field(self, name):
        return re.search(rf"\b{name}=(\S*)", self.cluster.command("scontrol", "show", "job", self.id))[1]

    def status(self):
        shown = self.cluster.command("scontrol", "show", "job", self.id)
        if re.search(r"JobState=(\w+)", shown)[1] in _ACTIVE:
            return None
        code, signal = map(int, re.search(r" ExitCode=(\d+):(\d+)", shown).groups())
        return -signal or code


class Gate:
    """Where scripts/gated.py waits. The folder is common to all nodes, and not cached."""

    def __init__(self, path, step):
        self.path = path
        self.script = [SCRIPTS / "gated.py", path]
        path.parent.mkdir(exist_ok=True)
        self.move(step)

    def move(self, step):
        self.path.with_suffix(".new").write_text(str(step))
        self.path.with_suffix(".new").rename(self.path)
