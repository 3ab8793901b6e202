"""`slurmflash shm`: the shared memory that the user's dead jobs hold on this node."""

import argparse
import contextlib
import json
import os
from pathlib import Path

from slurmflash.cli.common import Commands, add_settings, command, load_settings
from slurmflash.errors import UsageError

_EXAMPLES = """
slurmflash shm                       show what your dead jobs hold on this node
srun -w n1 slurmflash shm --delete   free it
"""
_MORE = (
    "\n\nA save that was never committed is lost with it. A new job of the same run on this node would resume from it."
)


def add_to(commands: Commands) -> None:
    parser = command(commands, "shm", "find and free the shared memory of dead jobs", _EXAMPLES, more=_MORE)
    add_settings(parser)
    parser.add_argument("--delete", action="store_true", help="free it; without this, nothing is changed")
    parser.add_argument("--json", action="store_true", help="print a JSON list")
    parser.set_defaults(handler=_shm)


def _shm(arguments: argparse.Namespace) -> int:
    from slurmflash.errors import DamagedError
    from slurmflash.report.formatting import plain
    from slurmflash.snapshot.format.model import human
    from slurmflash.snapshot.memory import home
    from slurmflash.snapshot.memory.seals import SealFile

    if not os.path.isdir(folder := load_settings(arguments, arguments.settings).ckpt.shm_dir):
        raise UsageError(f"there is no folder {folder} (ckpt.shm_dir)")
    rows = []
    for path in home.abandoned(Path(folder)):
        steps = []
        for seal in path.glob("*/*.seal"):
            with contextlib.suppress(DamagedError, OSError):
                steps.append(SealFile(seal).read().id.step)
        size = sum(slot.lstat().st_blocks * 512 for slot in path.glob("*/*.slot"))
        rows.append({"path": str(path), "bytes": size, "step": max(steps, default=None)})
        if arguments.delete:
            home.remove(path)
        if not arguments.json:
            holding = f", with a save of step {max(steps)}" if steps else ""
            print(f"{'freed' if arguments.delete else 'would free'} {plain(str(path))}: {human(size)}{holding}")
    if arguments.json:
        print(json.dumps(rows))
    elif not (rows and arguments.delete):
        print("add --delete to do it" if rows else f"no dead job of yours holds memory in {folder}")
    return 0
