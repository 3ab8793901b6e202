"""`slurmflash ckpt ...`: looking at a checkpoint folder."""

import argparse
import json
import os
import sys
import time
from typing import TYPE_CHECKING, Any

from slurmflash.cli.common import Commands, command
from slurmflash.errors import DamagedError, UsageError

if TYPE_CHECKING:
    from slurmflash.store import Store


def add_to(commands: Commands) -> None:
    ckpt = command(commands, "ckpt", "look at checkpoints", "slurmflash ckpt list runs/a/checkpoints")
    verbs = ckpt.add_subparsers(required=True, metavar="VERB")
    listing = command(verbs, "list", "list the commits, oldest first", "slurmflash ckpt list s3://ckpts/a --json")
    listing.add_argument("dir", metavar="CKPT_DIR", help="a folder or s3://...")
    listing.add_argument("--json", action="store_true", help="print a JSON list")
    listing.set_defaults(handler=_list)


def _open(text: str) -> "Store":
    from slurmflash.config.values import location
    from slurmflash.store import open_store

    url = location("CKPT_DIR", text)
    if not url.startswith("s3://") and not os.path.isdir(url):
        raise UsageError(f"there is no folder {url}")
    store = open_store(url, retry_for=5)
    if {"run.json", "checkpoints"} <= store.list().keys():  # it is the run's folder
        return open_store(store.url("checkpoints"), retry_for=5)
    return store


def _list(arguments: argparse.Namespace) -> int:
    from slurmflash.snapshot import catalog
    from slurmflash.snapshot.model import human

    store = _open(arguments.dir)
    rows: list[dict[str, Any]] = []
    for snapshot in catalog.scan(store).commits:
        try:
            commit = catalog.read_commit(store, snapshot)
        except DamagedError as error:
            if snapshot in catalog.scan(store, [snapshot.step]).records:  # else a running job just retired it
                print(f"slurmflash: warning: passing over step {snapshot.step}: {error}", file=sys.stderr)
            continue
        rows.append(
            {
                "step": snapshot.step,
                "path": store.url(catalog.step_folder(snapshot.step)),
                "attempt": snapshot.attempt,
                "world_size": commit.about.world_size,
                "bytes": sum(file.size for file in commit.files),
                "time": commit.time,
            }
        )
    if arguments.json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        print(f"no commits in {store.root}")
    else:
        print(f"{'STEP':>9}  {'RANKS':>5}  {'SIZE':>10}  {'COMMITTED':19}  PATH")
        for row in rows:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(row["time"]))
            print(f"{row['step']:>9}  {row['world_size']:>5}  {human(row['bytes']):>10}  {when}  {row['path']}")
    return 0
