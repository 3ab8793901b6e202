"""Finds conf/, sbin/ and examples/, in a checkout and in an installed wheel."""

import sys
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent


def bundled(name: str) -> Path:
    installed = _PACKAGE / "_bundled"
    return (installed if installed.is_dir() else _PACKAGE.parent) / name


def module_command(module: str) -> list[str]:
    """The command that runs one of our modules in this Python."""
    # -P keeps a user's yaml.py or random.py from shadowing what we import. It is left out only
    # where the working folder may be the very reason that slurmflash can be imported.
    safe_path = [] if _PACKAGE.parent == Path.cwd() else ["-P"]
    return [sys.executable, *safe_path, "-m", module]
