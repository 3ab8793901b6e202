"""The package installs from a wheel and from a git URL, and runs from any folder."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from harness import ROOT

pytestmark = pytest.mark.slow


def run(*command, **options):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    env |= options.pop("env", {})
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=env, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_its_sbatch_script_and_example(tmp_path, shm, source):
    repository, venv, empty = tmp_path / "repository", tmp_path / "venv", tmp_path / "empty"
    for folder in ("slurmflash", "conf", "sbin", "examples"):
        shutil.copytree(ROOT / folder, repository / folder)
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, repository)
    if source == "wheel":  # by way of the sdist, as a release would be
        run(sys.executable, "-m", "build", "--no-isolation", repository)
        (package,) = repository.glob("dist/*.whl")
    else:
        git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            run(*git, *words)
        package = f"git+file://{repository}"

    # The dependencies are borrowed, as torch is large. A .pth file does not bring the checkout's own along.
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    (site,) = venv.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    run(venv / "bin/python", "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    shutil.rmtree(repository)

    empty.mkdir()
    (empty / "yaml.py").write_text("raise SystemExit('a file of the user shadows a library')")
    sbatch_script = run(venv / "bin/slurmflash", "path", "sbatch", cwd=empty).strip()
    assert sbatch_script.startswith(str(site))
    example = run(venv / "bin/slurmflash", "path", "example", cwd=empty).strip()
    words = [f"ckpt.shm_dir={shm}", "nodes.local=1", "--", example, "--steps", "2"]
    console = run("bash", sbatch_script, *words, cwd=empty, env={"PATH": f"{venv}/bin:/usr/bin:/bin"})
    assert f"with {venv}/bin/python" in console and "step 2 loss" in console
    assert list(empty.glob("runs/train_gpt-*/checkpoints/step-2/.metadata"))
