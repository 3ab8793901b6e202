"""`slurmflash drill`."""

import argparse
import json
import math
import os
import signal
import sys

from slurmflash.bundled import bundled
from slurmflash.cli.common import Commands, add_settings, command, load_settings, source_options
from slurmflash.errors import SlurmflashError, Status, UsageError

_USAGE = "slurmflash drill [OPTIONS] [KEY=VALUE ...] [-- SCRIPT|-m MODULE [ARGS ...]]"
_EXAMPLES = """
slurmflash drill                                the bundled example, on two local nodes
slurmflash drill -- train.py --lr 3e-4          your script, up to its twelfth save
sbatch -N2 --wrap 'slurmflash drill run.dir=/shared/runs -- train.py'    on real nodes
"""
_MORE = """

It works in a new folder inside run.dir, or else run.root. `slurmflash run --help` lists the settings.
exit status: 0 if all recoveries worked and the state came out the same, else 1."""


def add_to(commands: Commands) -> None:
    summary = "put a script through faults, and see whether it resumes exactly"
    parser = command(commands, "drill", summary, _EXAMPLES, usage=_USAGE, more=_MORE)
    add_settings(parser)
    parser.add_argument("--saves", type=int, default=12, metavar="N", help="how far each run goes (default: 12)")
    parser.add_argument("--timeout", type=float, default=600, metavar="SECONDS", help="for a save (default: 600)")
    parser.add_argument("--keep", action="store_true", help="keep the runs, as a drill that fails does")
    parser.add_argument("--json", action="store_true", help="print the verdict as JSON")
    parser.set_defaults(handler=_drill)


def _drill(arguments: argparse.Namespace) -> int:
    import msgspec

    from slurmflash.cli.run import check_module
    from slurmflash.config.bounds import bounds
    from slurmflash.drill import output, procedure
    from slurmflash.drill.plan import FEWEST_SAVES
    from slurmflash.drill.workspace import Workspace
    from slurmflash.proc.command import parse
    from slurmflash.report.formatting import plain, plain_lines
    from slurmflash.slurm.allocation import Allocation

    if arguments.saves < FEWEST_SAVES:
        raise UsageError(f"--saves must be at least {FEWEST_SAVES}, not {arguments.saves}")
    if not 0 < arguments.timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {arguments.timeout:g}")
    allocation = Allocation.find(os.environ)
    settings = [*([] if allocation else ["nodes.local=2"]), *arguments.settings]
    config = load_settings(arguments, settings, ".")
    if not config.nodes.local and (not allocation or allocation.step):
        raise UsageError("a drill starts its own agents: run it in a batch script without srun, or with nodes.local=2")
    bounds(config.nodes, config.nodes.local or len(allocation.nodes if allocation else ()))
    script = parse(arguments.script or [str(bundled("examples/train_gpt.py"))], settings)
    if script.kind == "program":
        raise UsageError(f"a drill needs the Python script or module itself, and {script.target} is a program")
    check_module(script, config)

    def say(text: str) -> None:
        print(plain(text), file=sys.stderr, flush=True)

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    workspace = Workspace(config, [*source_options(arguments), *settings], script, arguments.timeout)
    say(f"drilling {script} in {workspace.folder}")
    keep = arguments.keep
    try:
        verdict = procedure.run_drill(workspace, arguments.saves, say)
        keep |= not verdict.passed
    except SlurmflashError as error:
        keep = True
        raise SlurmflashError(
            "\n".join([*plain_lines(str(error)), f"the runs are in {plain(workspace.folder)}"])
        ) from None
    finally:
        workspace.clear(keep_records=keep)
    verdict.folder = workspace.folder if keep else ""
    print(json.dumps(msgspec.to_builtins(verdict)) if arguments.json else "\n".join(output.lines(verdict)))
    return Status.FINISHED if verdict.passed else Status.FAILED
