"""`slurmflash status` and `slurmflash report`: a run, seen through its store alone."""

import argparse
import json
import math
import os
import sys
import time
from pathlib import Path

from slurmflash.cli.common import Commands, command, open_folder
from slurmflash.errors import SlurmflashError, UsageError

_STATUS_EXAMPLES = """
slurmflash status runs/a                    state, step, nodes, checkpoints and the last failure
slurmflash status runs/a --watch            again and again, until the job has ended
slurmflash status runs                      one table of all runs in a folder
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
    status.add_argument("dirs", nargs="+", metavar="RUN_DIR", help="folders or URLs of runs, or of folders of runs")
    report.add_argument("dir", metavar="RUN_DIR", help="a folder or URL")
    for parser in (status, report):
        parser.add_argument("--json", action="store_true", help="print one line of JSON")
    status.add_argument("--watch", action="store_true", help="repeat until the job has ended")
    status.add_argument("--every", type=float, default=2, metavar="SECONDS", help="the pause of --watch (default: 2)")
    report.add_argument("--html", metavar="FILE", help="write one self-contained page there")


def _status(arguments: argparse.Namespace) -> int:
    from concurrent.futures import ThreadPoolExecutor

    from slurmflash.report import terminal
    from slurmflash.report.status import RunReader, runs_in

    if not 0 < arguments.every < math.inf:
        raise UsageError(f"--every must be a positive number of seconds, not {arguments.every:g}")
    stores = [open_folder("RUN_DIR", text) for text in arguments.dirs]
    runs = [RunReader(store) for parent in stores for store in runs_in(parent) or [parent]]
    several = [run.store for run in runs] != stores[:1]
    while True:
        with ThreadPoolExecutor(16) as threads:
            standings = [*threads.map(RunReader.look_or_say if several else RunReader.look, runs)]
        if arguments.json:
            _print_json(standings if several else standings[0])
        else:
            lines = terminal.table(standings) if several else terminal.status(standings[0])
            print(_CLEAR * (arguments.watch and sys.stdout.isatty()) + "\n".join(lines), flush=True)
        if not arguments.watch or not {"waiting", "running"} & {standing.state for standing in standings}:
            return 0
        time.sleep(arguments.every)


def _report(arguments: argparse.Namespace) -> int:
    from slurmflash.report import page, terminal
    from slurmflash.report.formatting import plain
    from slurmflash.report.summary import summarize

    out = arguments.html
    if out is not None and (not out or os.path.isdir(out) or not os.path.isdir(os.path.dirname(out) or ".")):
        raise UsageError(f"--html must be a file in a folder that exists, not {out!r}")
    summary = summarize(open_folder("RUN_DIR", arguments.dir))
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
