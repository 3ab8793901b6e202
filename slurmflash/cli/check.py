"""`slurmflash check`."""

import argparse
import os

from slurmflash.cli.common import Commands, add_settings, command, load_settings, stray_word
from slurmflash.errors import Status, UsageError

_EXAMPLES = """
srun -N8 python -m slurmflash.check check.out=check.json   on each node of a step
slurmflash check                                           in a batch script: on all its nodes; else on this host
slurmflash check run.dir=/shared/check nodes.max=4         on each of four hosts
"""
_MORE = """

exit status: 0 if every node is ok, else 1. `slurmflash run --help` lists the check.* settings."""


def add_to(commands: Commands) -> None:
    check = command(commands, "check", "find slow and faulty nodes", _EXAMPLES, more=_MORE)
    add_settings(check)
    check.add_argument("--json", action="store_true", help="print the verdict as check.out has it")
    check.set_defaults(handler=_check)


def _check(arguments: argparse.Namespace) -> int:
    from slurmflash.check import output
    from slurmflash.check.command import run
    from slurmflash.check.node import settled
    from slurmflash.slurm.allocation import Allocation

    if stray := stray_word(arguments.settings) or arguments.script:
        raise UsageError(f"check takes only KEY=VALUE settings, not {stray!r}")
    config = settled(load_settings(arguments, arguments.settings, "check"))
    if not (verdict := run(config, Allocation.find(os.environ))):
        return Status.FINISHED
    print(output.as_json(verdict).decode().rstrip() if arguments.json else output.table(verdict), flush=True)
    if config.check.out:
        output.write(config.check.out, verdict)
    return Status.FINISHED if verdict.passed else Status.FAILED
