"""`slurmflash ckpt prune` and `branch`: the commands that change a checkpoint folder."""

import argparse
import json

from slurmflash.cli.common import Commands, command
from slurmflash.errors import UsageError


def add_verbs(verbs: Commands) -> None:
    examples = """
        slurmflash ckpt prune runs/a --keep 2                            show what would go
        slurmflash ckpt prune runs/a --keep 2 --keep-every 1000 --delete
    """
    prune = command(verbs, "prune", "delete old commits, but none that is pinned or being read", examples)
    prune.add_argument("dir", metavar="CKPT_DIR", help="a folder or URL")
    prune.add_argument("--keep", required=True, metavar="N", help="the newest commits to keep")
    prune.add_argument("--keep-every", default="0", metavar="N", help="also keep the steps that are multiples of this")
    prune.add_argument("--delete", action="store_true", help="do it; without this, nothing is changed")
    prune.add_argument("--json", action="store_true", help="print a JSON list of the steps")
    prune.set_defaults(handler=_prune)

    example = "slurmflash ckpt branch runs/a runs/b --step 1000"
    branch = command(verbs, "branch", "begin a new run at a commit of another", example)
    branch.add_argument("dir", metavar="CKPT_DIR", help="a folder or URL, or a step-N in one")
    branch.add_argument("run", metavar="RUN_DIR", help="the new run's run.dir")
    branch.add_argument("--step", help="a step or a pin (default: the newest commit)")
    branch.add_argument("--to", metavar="CKPT_DIR", help="the new run's checkpoint folder, if it is not in RUN_DIR")
    branch.set_defaults(handler=_branch)


def _prune(arguments: argparse.Namespace) -> int:
    from slurmflash.cli.ckpt import open_checkpoints
    from slurmflash.config.ckpt import Ckpt
    from slurmflash.config.values import parse
    from slurmflash.snapshot.storage import catalog, integrity, leases, retention

    keep, every = parse("ckpt.keep", arguments.keep)[1], parse("ckpt.keep_every", arguments.keep_every)[1]
    store, settings = open_checkpoints(arguments.dir), Ckpt(keep=keep, keep_every=every)
    listing = catalog.scan(store)
    steps: list[int] = []
    if listing.commits:
        newest = listing.commits[-1]
        integrity.check_sizes(store, catalog.read_commit(store, newest))  # or the older ones are all that there is
        if arguments.delete:
            steps = retention.retire(store, settings, newest, lambda _: ())
        else:
            kept = {snapshot.step for snapshot in retention.staying(listing, settings, newest)}
            steps = sorted({snapshot.step for snapshot in listing.records} - kept - leases.being_read(store))
    if arguments.json:
        print(json.dumps(steps))
        return 0
    for step in steps:
        print("deleted" if arguments.delete else "would delete", store.url(catalog.step_folder(step)))
    if not (steps and arguments.delete):
        print("add --delete to do it" if steps else f"nothing to delete in {store.root}")
    return 0


def _branch(arguments: argparse.Namespace) -> int:
    from slurmflash.cli.ckpt import choose
    from slurmflash.config.values import location
    from slurmflash.snapshot.storage import archive, catalog
    from slurmflash.store import open_store

    store, (*_, snapshot) = choose(arguments)
    run = location("RUN_DIR", arguments.run)
    target = open_store(location("--to", arguments.to or f"{run}/checkpoints"), retry_for=60)
    if catalog.scan(target).records or "run.json" in open_store(run, retry_for=5).list():
        raise UsageError(f"{run} is a run already, or {target.root} has commits; a branch needs a new place")
    target.ensure()
    archive.copy_commit(store, target, snapshot)
    print(f"copied step {snapshot.step} to {target.root}; a job with run.dir={run} goes on from there")
    return 0
