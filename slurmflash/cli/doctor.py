"""`slurmflash doctor`."""

import argparse
import json
import math
import os
import re

from slurmflash.cli.common import Commands, add_settings, command, load_settings, stray_word
from slurmflash.errors import Status, UsageError

_EXAMPLES = """
slurmflash doctor run.dir=/shared/runs                                 on a login node: storage and Slurm's settings
srun -N4 --exclusive slurmflash doctor run.dir=/shared/runs            also each node's memory, and the network
srun -N4 --exclusive slurmflash doctor --state 60G ckpt.dir=s3://b/c   whether that fits, and is committed in time
"""
_MORE = """

Give it your job's settings; `slurmflash run --help` lists them. Without run.dir, it tries run.root.
exit status: 1 if there is a problem, else 0."""
_MOODS = {"ok": "good", "note": "bold", "warning": "fair", "problem": "bad"}


def add_to(commands: Commands) -> None:
    parser = command(commands, "doctor", "try what a job relies on, and say what to change", _EXAMPLES, more=_MORE)
    add_settings(parser)
    parser.add_argument("--state", default="0", metavar="SIZE", help="what a node saves, such as 500M or 60G")
    parser.add_argument("--wait", type=float, default=60, metavar="SECONDS", help="for the other nodes (default: 60)")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(handler=_doctor)


def _doctor(arguments: argparse.Namespace) -> int:
    import msgspec

    from slurmflash.doctor.examination import Examination
    from slurmflash.report.formatting import coloured, count, host_list, plain
    from slurmflash.slurm.allocation import Allocation

    if stray := stray_word(arguments.settings) or arguments.script:
        raise UsageError(f"doctor takes only KEY=VALUE settings, not {stray!r}")
    if not (size := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])i?)?B?", arguments.state, re.IGNORECASE)):
        raise UsageError(f"--state must be a size such as 500M or 60G, not {arguments.state!r}")
    if not 0 < arguments.wait < math.inf:
        raise UsageError(f"--wait must be a positive number of seconds, not {arguments.wait:g}")
    config = load_settings(arguments, arguments.settings, ".")
    allocation = Allocation.find(os.environ)
    if allocation and allocation.step and int(os.environ.get("SLURM_LOCALID", 0)):
        return Status.FINISHED  # one task examines all of its node
    state = int(float(size[1]) * 1024 ** " KMGT".index((size[2] or " ").upper()))
    if (found := Examination(config, allocation, state, arguments.wait).run()) is None:
        return Status.FINISHED
    found.sort(key=lambda finding: [*_MOODS].index(finding.level))
    levels = [finding.level for finding in found]
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(found)))
    else:
        several = len({name for finding in found for name in finding.nodes}) > 1
        for finding in found:
            where = f"{host_list(finding.nodes)}: " if several and finding.nodes else ""
            where *= not finding.text.startswith(where[:-2] + " ")
            print(
                coloured(f"{finding.level:8}", _MOODS[finding.level]), plain(f"{finding.topic:14}{where}{finding.text}")
            )
            if finding.remedy:
                print(f"{'':23}-> {plain(finding.remedy)}")
        print(f"{count(levels.count('problem'), 'problem')}, {count(levels.count('warning'), 'warning')}")
    return Status.FAILED if "problem" in levels else Status.FINISHED
