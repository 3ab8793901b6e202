"""`slurmflash report --html` on 1,000 nodes and a million events, and `status` on a small run."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from common import HERE, SLURMFLASH, row, timed

sys.path.append(str(HERE.parent / "tests"))
from harness.synthetic import large_run

_PEAK = "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
_PEAK += "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"


def measure(folder: Path) -> Iterator[str]:
    count = large_run(large := folder / "large", nodes=1000, events=1_000_000).count
    large_run(small := folder / "small", nodes=4, events=10_000)
    page, peaks = folder / "page.html", []

    def parse() -> None:
        for file in large.glob("events/*"):
            for line in file.read_bytes().splitlines():
                json.loads(line)

    def report() -> None:
        command = [sys.executable, "-c", _PEAK, *SLURMFLASH, "report", large, "--html", page]
        peaks.append(int(subprocess.check_output(command)))

    peer, ours = [timed(parse) for _ in range(3)], [timed(report) for _ in range(3)]
    yield row(f"json.loads of {count:,} events", peer)
    yield row("report --html", ours, peer, "json.loads")
    yield f"its peak memory is {max(peaks) / 1024:.0f} MiB, and the page has {page.stat().st_size / 1024:.0f} KiB"
    start = [timed(lambda: subprocess.check_output([*SLURMFLASH, "--help"])) for _ in range(5)]
    status = [timed(lambda: subprocess.check_output([*SLURMFLASH, "status", small])) for _ in range(5)]
    yield row("status of 4 nodes and 10,000 events", status, start, "--help")
