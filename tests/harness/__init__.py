"""What the tests share: waiting, jobs, the Slurm test cluster and S3."""

import os
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SCRIPTS = ROOT / "tests/scripts"
EXAMPLE = ROOT / "examples/train_gpt.py"
SLURMFLASH = [sys.executable, "-m", "slurmflash"]


def until(condition, what, timeout=60):
    """The first true value of `condition()`. `what` may be a function, to describe the state at the end."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what() if callable(what) else what}"
        time.sleep(0.05)
    return value


def unavailable(why):
    """A missing test bed is a skip for a developer, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(why)
