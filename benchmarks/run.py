"""Measures slurmflash beside its peers, in one run: python benchmarks/run.py [NAME ...]

Each NAME is a module of this folder with a `measure(folder)` that yields lines. docs/performance.md
has the method and the figures.
"""

import importlib
import os
import platform
import sys
import tempfile
from pathlib import Path

import torch

NAMES = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(NAMES):
        sys.exit(f"no benchmark {unknown.pop()}; there are: {', '.join(NAMES)}")
    print(
        f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}, torch {torch.__version__}"
    )
    for name in sys.argv[1:] or NAMES:
        print(f"\n{name}")
        with tempfile.TemporaryDirectory(prefix="slurmflash-bench-") as folder:
            for line in importlib.import_module(f"bench_{name}").measure(Path(folder)):
                print(f"  {line}", flush=True)
