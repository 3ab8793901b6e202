"""`slurmflash logs`: a rank's output over all its attempts."""

import argparse
import re
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from slurmflash.cli.common import Commands, command, open_folder
from slurmflash.errors import UsageError

if TYPE_CHECKING:
    from slurmflash.store import Store

_EXAMPLES = """
slurmflash logs runs/a                 what rank 0 has printed, in every attempt
slurmflash logs runs/a -f --rank 3     and go on, across restarts, until the job has ended
"""
_POLL_S = 0.5
_LOOKS_PER_STATUS = 4
_CHUNK = 1 << 20


def add_to(commands: Commands) -> None:
    parser = command(commands, "logs", "print a rank's output, across restarts", _EXAMPLES)
    parser.add_argument("dir", metavar="RUN_DIR", help="a folder or URL")
    parser.add_argument("-f", "--follow", action="store_true", help="keep printing until the job has ended")
    parser.add_argument("--rank", type=int, default=0, help="default: 0")
    parser.set_defaults(handler=_logs)


def _logs(arguments: argparse.Namespace) -> int:
    from slurmflash.report.status import RunReader

    run, name = RunReader(open_folder("RUN_DIR", arguments.dir)), f"rank-{arguments.rank}.log"
    printed: dict[int, int] = {}  # bytes, by attempt
    while True:
        going_on = run.look().state in ("waiting", "running") and arguments.follow
        logs = _log_folder(run.store)
        for _ in range(_LOOKS_PER_STATUS if going_on else 1):
            time.sleep(_POLL_S * arguments.follow)
            for data in _news(logs, name, printed):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()
        if not going_on:
            break
    if not printed:
        raise UsageError(f"{logs.root} has no {name} of any attempt")
    return 0


def _log_folder(run: "Store") -> "Store":
    from slurmflash.launcher.kept_settings import newest
    from slurmflash.store import open_store

    return open_store(newest(run).get("log.dir") or run.url("logs"), retry_for=5)


def _news(logs: "Store", name: str, printed: dict[int, int]) -> Iterator[bytes]:
    """The attempt before the newest may still be writing its last lines. Older ones are not looked at again."""
    attempts = sorted(int(found[1]) for folder in logs.list() if (found := re.fullmatch(r"attempt-(\d+)", folder)))
    for attempt in (each for each in attempts if each not in sorted(printed)[:-2]):
        while (data := logs.get(f"attempt-{attempt}/{name}", printed.get(attempt, 0), _CHUNK)) is not None:
            if attempt not in printed:
                yield b"==> attempt %d <==\n" % attempt
            printed[attempt] = printed.get(attempt, 0) + len(data)
            yield data
            if len(data) < _CHUNK:
                break
