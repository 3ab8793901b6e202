"""`slurmflash ckpt ...`: listing, verifying and exporting commits."""

import argparse
import contextlib
import json
import os
import re
import sys
import time
from typing import TYPE_CHECKING, Any

from slurmflash.cli.common import Commands, command
from slurmflash.errors import CheckpointError, DamagedError, Status, UsageError

if TYPE_CHECKING:
    from slurmflash.snapshot.format.model import SnapshotId
    from slurmflash.store import Store


def add_to(commands: Commands) -> None:
    ckpt = command(commands, "ckpt", "look at checkpoints", "slurmflash ckpt list runs/a/checkpoints")
    verbs = ckpt.add_subparsers(required=True, metavar="VERB")
    listing = command(verbs, "list", "list the commits, oldest first", "slurmflash ckpt list s3://ckpts/a --json")
    listing.add_argument("dir", metavar="CKPT_DIR", help="a folder or URL")
    listing.add_argument("--json", action="store_true", help="print a JSON list")
    listing.set_defaults(handler=_list)

    verify = command(verbs, "verify", "check every byte of the commits", "slurmflash ckpt verify runs/a --step 120")
    verify.add_argument("dir", metavar="CKPT_DIR", help="a folder or URL, or a step-N in one")
    verify.add_argument("--step", help="a step or a pin (default: all commits)")
    verify.add_argument("--json", action="store_true", help="print a JSON list")
    verify.set_defaults(handler=_verify)

    examples = """
        slurmflash ckpt export runs/a all.pt
        slurmflash ckpt export runs/a model.safetensors --step best --key model
    """
    export = command(verbs, "export", "write a commit as one torch.save or safetensors file", examples)
    export.add_argument("dir", metavar="CKPT_DIR", help="a folder or URL, or a step-N in one")
    export.add_argument("out", metavar="FILE", help="safetensors if it ends in .safetensors, else torch.save")
    export.add_argument("--step", help="a step or a pin (default: the newest commit)")
    export.add_argument("--key", default="", help="only what is under this dotted key, such as model")
    export.add_argument("--force", action="store_true", help="replace FILE if it exists")
    export.add_argument("--allow-pickle", action="store_true", help="load pickled objects, which runs their code")
    export.set_defaults(handler=_export)


def _open(text: str) -> "Store":
    from slurmflash.config.values import location
    from slurmflash.store import is_url, open_store

    url = location("CKPT_DIR", text)
    if not is_url(url) and not os.path.isdir(url):
        raise UsageError(f"there is no folder {url}")
    store = open_store(url, retry_for=5)
    if {"run.json", "checkpoints"} <= store.list().keys():  # it is the run's folder
        return open_store(store.url("checkpoints"), retry_for=5)
    return store


def _list(arguments: argparse.Namespace) -> int:
    from slurmflash.snapshot.format.model import human
    from slurmflash.snapshot.storage import catalog

    store = _open(arguments.dir)
    rows: list[dict[str, Any]] = []
    listing = catalog.scan(store)
    for snapshot in listing.commits:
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
                "pins": sorted(name for name, pinned in listing.pins.items() if pinned == snapshot),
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
            path = " ".join([row["path"], *(f"({name})" for name in row["pins"])])
            print(f"{row['step']:>9}  {row['world_size']:>5}  {human(row['bytes']):>10}  {when}  {path}")
    return 0


def _choose(arguments: argparse.Namespace) -> tuple["Store", list["SnapshotId"]]:
    """The commits that the arguments name, oldest first."""
    from slurmflash.snapshot.storage import catalog

    folder, step = arguments.dir, arguments.step
    if step is None and (match := re.fullmatch(r"(.*/|)step-(\d+)/*", folder)):
        folder, step = match[1] or ".", match[2]
    store = _open(folder)
    listing = catalog.scan(store)
    if not listing.commits:
        raise CheckpointError(f"no commits in {store.root}")
    if step is None:
        return store, listing.commits
    if not (found := [c for c in listing.commits if str(c.step) == step or c == listing.pins.get(step)]):
        steps = ", ".join([*(str(commit.step) for commit in listing.commits[-20:]), *listing.pins])
        raise UsageError(f"{store.root} has no commit {step}; it has {steps}")
    return store, found


def _bar(title: str, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(desc=title, total=total, unit="B", unit_scale=True, unit_divisor=1024, leave=False, disable=None)


def _verify(arguments: argparse.Namespace) -> int:
    from slurmflash.snapshot.storage import catalog, integrity, leases

    store, chosen = _choose(arguments)
    rows: list[dict[str, Any]] = []
    for snapshot in chosen:
        with leases.reading(store, snapshot.step):
            try:
                commit = catalog.read_commit(store, snapshot)
                with _bar(f"step {snapshot.step}", sum(file.size for file in (*commit.files, *commit.derived))) as bar:
                    faults = integrity.faults(store, commit, bar.update)
            except DamagedError as error:
                faults = [str(error)]
        if faults and len(chosen) > 1 and snapshot not in catalog.scan(store, [snapshot.step]).commits:
            continue  # a running job has just retired it
        path = store.url(catalog.step_folder(snapshot.step))
        rows.append({"step": snapshot.step, "path": path, "ok": not faults, "faults": faults})
        if not arguments.json:
            print(f"step {snapshot.step}: {'DAMAGED' if faults else 'ok'}", *faults, sep="\n  ", flush=True)
    if arguments.json:
        print(json.dumps(rows, indent=2))
    return Status.FINISHED if all(row["ok"] for row in rows) else Status.FAILED


def _export(arguments: argparse.Namespace) -> int:
    out = arguments.out
    if "://" in out or os.path.isdir(out) or not os.path.isdir(os.path.dirname(out) or "."):
        raise UsageError(f"FILE must be a file in a folder that exists, not {out}")
    if os.path.lexists(out) and not arguments.force:
        raise UsageError(f"{out} exists; add --force to replace it")
    store, (*_, snapshot) = _choose(arguments)

    from slurmflash.ckpt.convert import export, outside
    from slurmflash.snapshot.format.model import human
    from slurmflash.snapshot.storage import catalog, leases

    write = export.to_safetensors if out.endswith(".safetensors") else export.to_torch
    staged = f"{out}.{os.getpid()}.part"
    try:
        with leases.reading(store, snapshot.step), open(staged, "wb") as file:
            state = outside.open_commit(store, catalog.read_commit(store, snapshot), arguments.allow_pickle)
            state = export.select(state, arguments.key)
            sizes = [tensor.nbytes for _, tensor in export.tensors(state)]
            with _bar(f"step {snapshot.step}", sum(sizes)) as bar:
                write(state, file, bar.update)
            file.flush()
            os.fsync(file.fileno())
        os.replace(staged, out)
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        raise CheckpointError(f"cannot write {out}: {getattr(error, 'strerror', None) or error}") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(staged)
    print(f"wrote step {snapshot.step} to {out}: {len(sizes)} tensors, {human(sum(sizes))}")
    return 0
