"""`slurmflash stacks`: where every rank of a running job is, through its store alone."""

import argparse
import json
import math
import sys

from slurmflash.cli.common import Commands, command
from slurmflash.errors import SlurmflashError, Status, StoreDenied, UsageError

_EXAMPLES = """
slurmflash stacks runs/a           equal stacks once, the rarest first
slurmflash stacks runs/a --json    every thread of every rank
"""
_STANDING_S = 2  # before that, ranks differ only by the moment at which they were seen


def add_to(commands: Commands) -> None:
    parser = command(commands, "stacks", "show every rank's Python stack, without disturbing the job", _EXAMPLES)
    parser.add_argument("dir", metavar="RUN_DIR", help="a folder or URL")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--timeout", type=float, default=15, metavar="SECONDS", help="to wait for a node (default: 15)")
    parser.set_defaults(handler=_stacks)


def _stacks(arguments: argparse.Namespace) -> int:
    import msgspec

    from slurmflash.config.values import location
    from slurmflash.rendezvous.driver import newest_state
    from slurmflash.store import open_store
    from slurmflash.watch import diagnosis, survey

    if not 0 < arguments.timeout < math.inf:
        raise UsageError(f"--timeout must be a positive number of seconds, not {arguments.timeout:g}")
    store = open_store(location("RUN_DIR", arguments.dir), retry_for=10)
    if (state := newest_state(store)) is None:
        raise UsageError(f"{store.root} is not the folder of a run")
    if not state.training:
        raise SlurmflashError(f"the job in {store.root} has no workers now: {(state.outcome or state.cause).text}")
    try:
        token = survey.ask(store, state.generation)
    except StoreDenied as error:
        raise StoreDenied(f"{error}. To ask a job for its stacks, you need write access to its run folder") from None
    while not (answers := survey.gather(store, state, token, arguments.timeout)):
        token = survey.asked(store, state.generation)  # answers to a later request serve as well
    ranks = answers.ranks
    if not ranks:
        raise SlurmflashError(
            f"no agent has answered in {arguments.timeout:g} s; the job is dead or restarting, or has hang.watch=false"
        )
    standing = all(rank.quiet >= _STANDING_S for rank in ranks if rank.state != "exited")
    odd = [rank.rank for rank in diagnosis.odd_ones(ranks)[0] if standing or rank.state == "stopped"]
    if arguments.json:
        facts = {"attempt": state.attempt, "odd": odd, "silent": answers.silent, "ranks": msgspec.to_builtins(ranks)}
        print(json.dumps(facts))
    else:
        print(f"attempt {state.attempt}: {diagnosis.headline(ranks) if standing else 'the job is making progress'}")
        print(diagnosis.describe(ranks, brief=False))
    if answers.silent:
        print(f"slurmflash: no answer from {', '.join(answers.silent)} in {arguments.timeout:g} s", file=sys.stderr)
    return Status.FAILED if answers.silent else 0
