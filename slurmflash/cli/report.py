"""`slurmflash status` and `slurmflash report`: a run, seen through its store alone."""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from slurmflash.cli.common import Commands, command
from slurmflash.errors import SlurmflashError, UsageError

if TYPE_CHECKING:
    from slurmflash.store import Store

_STATUS_EXAMPLES = """
slurmflash status runs/a                    state, step, nodes, checkpoints and the last failure
slurmflash status runs/a --watch            again and again, until the job has ended
slurmflash status s3://bucket/a --json
"""
_STATES = "\n\nstates: waiting, running, finished, stopped, failed, dead. The exit status is 0 in all of them."
_REPORT_EXAMPLES = """
slurmflash report runs/a                       goodput, incidents, checks and save intervals
slurmflash report runs/a --html report.html    also a page with a timeline, logs and stacks
"""
_CLEAR = "\x1b[H\x1b[2J"


def add_to(commands: Commands) -> None:
    status = command(commands, "status", "show where a run stands", _STATUS_EXAMPLES, more=_STATES)
    status.set_defaults(handler=_status)
    report = command(commands, "report", "show what a run did, and what each incident cost", _REPORT_EXAMPLES)
    report.set_defaults(handler=_report)
    for parser in (status, report):
        parser.add_argument("dir", metavar="RUN_DIR", help="a folder or URL")
        parser.add_argument("--json", action="store_true", help="print one line of JSON")
    status.add_argument("--watch", action="store_true", help="repeat until the job has ended")
    status.add_argument("--every", type=float, default=2, metavar="SECONDS", help="the pause of --watch (default: 2)")
    report.add_argument("--html", metavar="FILE", help="write one self-contained page there")


def _open(text: str) -> "Store":
    from slurmflash.config.values import location
    from slurmflash.store import is_url, open_store

    url = location("RUN_DIR", text)
    if not is_url(url) and not os.path.isdir(url):
        raise UsageError(f"there is no folder {url}")
    return open_store(url, retry_for=5, request_timeout=10)


def _status(arguments: argparse.Namespace) -> int:
    from slurmflash.report import terminal
    from slurmflash.report.status import RunReader

    if not 0 < arguments.every < math.inf:
        raise UsageError(f"--every must be a positive number of seconds, not {arguments.every:g}")
    run = RunReader(_open(arguments.dir))
    while True:
        standing = run.look()
        if arguments.json:
            _print_json(standing)
        else:
            print(_CLEAR * (arguments.watch and sys.stdout.isatty()) + "\n".join(terminal.status(standing)), flush=True)
        if not arguments.watch or standing.state not in ("waiting", "running"):
            return 0
        time.sleep(arguments.every)


def _report(arguments: argparse.Namespace) -> int:
    from slurmflash.report import page, terminal
    from slurmflash.report.formatting import plain
    from slurmflash.report.summary import summarize

    out = arguments.html
    if out is not None and (not out or os.path.isdir(out) or not os.path.isdir(os.path.dirname(out) or ".")):
        raise UsageError(f"--html must be a file in a folder that exists, not {out!r}")
    summary = summarize(_open(arguments.dir))
    if out:
        text = page.render(summary)
        try:
            Path(out).write_text(text, encoding="utf-8")
        except OSError as error:
            raise SlurmflashError(f"cannot write {out}: {error.strerror}") from None
    if arguments.json:
        _print_json(summary)
    else:
        print("\n".join([*terminal.report(summary), *(["", f"wrote {plain(out)}"] if out else [])]))
    return 0


def _print_json(facts: object) -> None:
    import msgspec

    print(json.dumps(msgspec.to_builtins(facts)), flush=True)
