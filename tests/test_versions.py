"""Every torch and Python that pyproject.toml accepts works, and any other torch is refused by name.

`make test-versions` installs the versions that the Makefile names. CI has the oldest.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import zipfile

import pytest
from harness import EXAMPLE, ROOT, SCRIPTS, SLURMFLASH, unavailable
from packaging.requirements import Requirement

from slurmflash.errors import UsageError
from slurmflash.proc.torch_version import require_torch

INSTALLED = ROOT / ".tools/versions"
PAIRS = re.findall(r"(?m)^VERSIONS := (.*)", (ROOT / "Makefile").read_text())[0].split()
TORCH = next(
    requirement
    for requirement in map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    if requirement.name == "torch"
)
STEPS = 30
OPTIONS = ["--batch=6", f"--text={EXAMPLE}"]  # the default text differs between releases of Python


def python_of(pair):
    if not (python := INSTALLED / pair / "bin/python").exists():
        unavailable(f"run tests/testbed/versions {pair}")
    return python


def train(machine, python, run_dir, *settings, steps=STEPS):
    words = [f"run.dir={run_dir}", f"ckpt.shm_dir={machine.shm}", *settings, "--", EXAMPLE, f"--steps={steps}"]
    return machine.start(python, "-m", "slurmflash", "run", *words, *OPTIONS, run_dir=run_dir)


def kill_and_resume(machine, python, run_dir, *settings):
    job = train(machine, python, run_dir, *settings)
    job.expect("step 3 loss")
    os.kill(job.worker_pid(1), signal.SIGKILL)
    job.wait()
    assert job.find("rank 1 on .* failed: killed by SIGKILL") and len(job.find("step 1 loss")) == 1
    assert not job.find("warning: |leaked"), job.console
    return job


def opens_in(machine, python, jobs):
    """Stock torch reads the weights that each job printed, and slurmflash trains on from there."""
    commits = [f"{job.run_dir}/checkpoints/step-{STEPS}" for job in jobs]
    read = machine.start(python, SCRIPTS / "stock_digest.py", *commits).wait()
    assert read.find(r"(?m)^\w{16}$") == [job.weights for job in jobs]
    for job in jobs:
        copy = shutil.copytree(job.run_dir, machine.folder / f"copy-{len(machine.jobs)}")
        resumed = train(machine, python, copy, steps=STEPS + 1).wait()
        ((step, loss),) = resumed.find(r"step (\d+) loss (\S+)")
        assert int(step) == STEPS + 1 and float(loss) < float(job.find(r"step 1 loss (\S+)")[0]) - 1


@pytest.mark.slow
def test_the_oldest_torch_passes_the_node_check_resumes_after_a_kill_and_ours_opens_its_commit(machine):
    job = kill_and_resume(machine, python_of(PAIRS[0]), machine.run_dir, "nodes.local=2", "check.on_start=true")
    assert job.find("check passed")
    opens_in(machine, sys.executable, [job])


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.timeout(1200)
def test_each_version_resumes_exactly_and_opens_what_the_others_stored(machine):
    jobs = {}
    for number, python in enumerate([sys.executable, *map(python_of, PAIRS)]):
        jobs[python] = kill_and_resume(machine, python, machine.folder / f"killed-{number}", "worker.per_node=3")
        calm = train(machine, python, machine.folder / f"calm-{number}", "worker.per_node=3").wait()
        assert jobs[python].weights == calm.weights
    for python in jobs:
        opens_in(machine, python, [job for writer, job in jobs.items() if writer != python])


def fake_torch(folder, version):
    (folder / "torch").mkdir()
    (folder / "torch/__init__.py").write_text("raise SystemExit('torch was imported')")
    (folder / "torch/version.py").write_text(f"__version__ = {version!r}")
    return str(folder)


@pytest.mark.parametrize(
    ("version", "works"),
    [
        ("1.13.1", False),
        ("2.6.0+cu124", False),
        ("2.6.0a0+ecf3bae40a.nv25.01", False),
        ("2.7.0.dev20250301+cu126", True),
        ("2.7.0a0+79aa17489c.nv25.04", True),
        ("2.7.1+rocm6.3", True),
        ("2.10.0", True),
        ("3.0.0", True),
    ],
)
def test_pyproject_and_the_check_at_the_start_accept_the_same_versions(tmp_path, version, works):
    assert TORCH.specifier.contains(version, prereleases=True) == works
    if works:
        require_torch(fake_torch(tmp_path, version))
    else:
        with pytest.raises(UsageError, match=r"needs torch 2\.7 or later") as refusal:
            require_torch(fake_torch(tmp_path, version))
        assert f"has torch {version}" in str(refusal.value)


def test_a_missing_torch_is_named(monkeypatch, tmp_path):
    (tmp_path / "torch").mkdir()  # as pip may leave behind
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    with pytest.raises(UsageError, match="has no torch"):
        require_torch()


@pytest.mark.parametrize("words", [["run"], ["run", "nodes.local=2"], ["check", "nodes.local=2"]], ids=" ".join)
def test_an_older_torch_ends_the_command_at_once_with_status_2(machine, words):
    settings = [f"run.dir={machine.run_dir}", f"ckpt.shm_dir={machine.shm}"]
    env = {"PYTHONPATH": f"{fake_torch(machine.folder, '2.6.0+cu124')}:{ROOT}"}
    job = machine.start(*SLURMFLASH, *words, *settings, *["--example"] * (words[0] == "run"), env=env)
    assert job.wait(2, timeout=30).find(r"error on \S+: slurmflash needs torch 2.7 or later, but .* has torch 2.6.0")
    assert not job.find("torch was imported")


def test_a_checkpointer_without_an_agent_names_an_older_torch(machine):
    env = {"PYTHONPATH": f"{fake_torch(machine.folder, '2.6.0')}:{ROOT}"}
    job = machine.start(sys.executable, "-c", "from slurmflash import Checkpointer", env=env)
    assert job.wait(1).find("needs torch 2.7 or later")


@pytest.mark.versions
def test_pip_keeps_a_vendors_build(tmp_path):
    def pip(*words):
        command = [sys.executable, "-m", "pip", "--python", tmp_path / "venv/bin/python", "install", *words]
        return subprocess.check_output(command, text=True)

    version = "2.7.0a0+abc"
    with zipfile.ZipFile(wheel := tmp_path / f"torch-{version}-py3-none-any.whl", "w") as archive:
        info = f"torch-{version}.dist-info"
        archive.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    pip(wheel)
    plan = pip("--dry-run", ROOT).partition("Would install")[2].split()
    assert any(name.startswith("slurmflash-") for name in plan) and not any(name.startswith("torch-") for name in plan)
