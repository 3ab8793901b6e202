"""`slurmflash nodes`: the nodes that are remembered as bad."""

import argparse
import json
import time

from slurmflash.cli.common import Commands, add_sources, command, load_settings
from slurmflash.errors import UsageError

_EXAMPLES = """
slurmflash nodes                      list them, with reason and expiry
slurmflash nodes --forgive 'n[3-4]'   let jobs use these again
slurmflash nodes --forgive all
"""


def add_to(commands: Commands) -> None:
    parser = command(commands, "nodes", "list or forgive the nodes that are kept out of your Slurm jobs", _EXAMPLES)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="such as slurm.nodes_dir=FOLDER")
    parser.add_argument("--forgive", action="append", default=[], metavar="NODES", help="a host list, or `all`")
    parser.add_argument("--json", action="store_true", help="print the list as JSON")
    add_sources(parser)
    parser.set_defaults(handler=_nodes)


def _nodes(arguments: argparse.Namespace) -> int:
    import msgspec

    from slurmflash.slurm.allocation import expand_hosts
    from slurmflash.slurm.memory import Memory

    memory = Memory(load_settings(arguments, arguments.settings).slurm.nodes_dir)
    known = memory.recall()
    try:
        names = set(expand_hosts(",".join(arguments.forgive)))
    except ValueError:
        raise UsageError(f"--forgive takes a host list such as n[1-3],n7, not {','.join(arguments.forgive)}") from None
    if unknown := names - {"all", *(bad.node for bad in known)}:
        raise UsageError(f"not remembered as bad in {memory.folder}: {', '.join(sorted(unknown))}")
    for bad in known:
        if names & {"all", bad.node}:
            memory.forgive(bad.node, bad.cluster)
            if not arguments.json:
                print(f"forgave {bad.node}")
    known = memory.recall()
    if arguments.json:
        print(json.dumps(msgspec.to_builtins(known)))
        return 0
    for bad in known:
        until = time.strftime("%Y-%m-%d %H:%M", time.localtime(bad.until))
        print(f"{bad.node}  until {until}  (job {bad.job} on {bad.cluster})  {bad.reason}")
    if not known:
        print("no node is remembered as bad")
    return 0
