"""A site's own check: the node's scratch folder has room. It needs nothing from slurmflash.

    slurmflash check check.commands.scratch='python examples/plugins/scratch_space.py /scratch 100'

Or, to have it run in every check, in the pyproject.toml of a package that holds this file:

    [project.entry-points."slurmflash.checks"]
    scratch = "scratch_space:check"

A command fails by its exit status, and its last line is the reason. A function fails by raising.
"""

import shutil
import sys
import tempfile


def check(folder: str = "", least_gb: float = 1) -> None:
    folder = folder or tempfile.gettempdir()
    if (free := shutil.disk_usage(folder).free / 1e9) < least_gb:
        raise OSError(f"{folder} has {free:.1f} GB free, not {least_gb:g}")


if __name__ == "__main__":
    check(sys.argv[1], float(sys.argv[2]))
