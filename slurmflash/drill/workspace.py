"""The drill's scratch folders, and the jobs that it runs in them."""

import contextlib
import os
import secrets
import shutil
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from slurmflash.bundled import module_command
from slurmflash.config.schema import Config
from slurmflash.drill.plan import NOTES, DrillPlan, WorkerNote, read_notes
from slurmflash.errors import SlurmflashError, Status
from slurmflash.proc.command import Command
from slurmflash.proc.signals import die_with_parent
from slurmflash.slurm import steps
from slurmflash.slurm.allocation import Allocation
from slurmflash.store import Store, open_store
from slurmflash.store.probe import probe
from slurmflash.store.scratch import remove_tree

# A setting on the command line overrides these...
DEFAULTS = [
    "check.on_start=false",
    "hook.command=",
    "hook.on_commit=",
    "metrics.dir=",
    "straggler.action=off",
    "hang.watch=true",
]
# ...but not these, which keep the drill out of other runs, and out of the queue.
_FORCED = ["log.dir=", "check.out=", "check.history=", "run.done_file=", "ckpt.archive=", "ckpt.resume_from="]
_FORCED += ["slurm.max_requeues=0", "slurm.remember_for=0"]
_POLL_S = 0.1
_STOP_S = 60
_LAST_LINES = 25


@dataclass
class JobResult:
    """One job of the drill."""

    store: Store
    notes: list[WorkerNote]
    trouble: str  # why it did not come to its end, with its last output


class Workspace:
    def __init__(self, config: Config, words: Sequence[str], script: Command, patience: float) -> None:
        """`words` are the user's own, for `slurmflash run`."""
        self._config, self._words, self._script, self._patience = config, words, script, patience
        self._name = f"drill-{secrets.token_hex(4)}"
        self.folder = f"{config.run.dir}/{self._name}"
        own = config.ckpt.dir != f"{config.run.dir}/checkpoints"
        self._roots = [config.run.dir, *([config.ckpt.dir] if own else [])]
        self._shm = f"{config.ckpt.shm_dir}/slurmflash-{self._name}"
        probe("run.dir", config.run.dir, coordinates=True)

    def run_job(self, name: str, plan: DrillPlan, defaults: Sequence[str]) -> JobResult:
        run_dir, script = f"{self.folder}/{name}", self._script
        own = [f"run.dir={run_dir}", f"ckpt.dir={self._roots[-1]}/{self._name}/{name}/checkpoints"]
        command = [*module_command("slurmflash"), "run", *DEFAULTS, *defaults, *self._words, *_FORCED, *own]
        command += [f"ckpt.shm_dir={self._shm}", "--", "-m", "slurmflash.drill.worker"]
        command += [msgspec.json.encode(plan).decode(), script.kind, script.target, *script.args]
        store = open_store(run_dir)
        with tempfile.NamedTemporaryFile("a+b", prefix="slurmflash-drill-") as console:
            job = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=console,
                stderr=console,
                start_new_session=True,
                preexec_fn=die_with_parent,
            )
            try:
                trouble = self._follow(job, store)
            finally:
                _end(job)
            lines = Path(console.name).read_text(errors="replace").splitlines()
        return JobResult(store, read_notes(store), trouble and "\n    ".join([f"{trouble}:", *lines[-_LAST_LINES:]]))

    def clear(self, *, keep_records: bool) -> None:
        shutil.rmtree(self._shm, ignore_errors=True)
        if (allocation := Allocation.find(os.environ)) and not self._config.nodes.local:
            prefixes = [steps.srun([node], "--gres=none", "--quiet") for node in allocation.nodes]
            env = steps.step_environment(os.environ)
            for process in [subprocess.Popen([*prefix, "rm", "-rf", self._shm], env=env) for prefix in prefixes]:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_STOP_S)
                process.kill()
        for root in [] if keep_records else self._roots:
            with contextlib.suppress(SlurmflashError):
                remove_tree(open_store(root, retry_for=5), self._name)

    def _follow(self, job: "subprocess.Popen[bytes]", store: Store) -> str:
        count, heard = 0, time.monotonic()
        while job.poll() is None:
            names = store.list(NOTES)
            if any(name.startswith("end-") for name in names):
                return ""
            if len(names) != count:
                count, heard = len(names), time.monotonic()
            elif time.monotonic() - heard > self._patience:
                return f"no save began for {self._patience:g} s (--timeout)"
            time.sleep(_POLL_S)
        return "" if job.returncode == Status.FINISHED else f"the job ended with status {job.returncode}"


def _end(job: "subprocess.Popen[bytes]") -> None:
    job.terminate()
    try:
        job.wait(_STOP_S)
    except subprocess.TimeoutExpired:
        job.kill()  # its agents and their workers die with it
        job.wait()
