"""DeepSpeed: an engine's `save_checkpoint` and `load_checkpoint` go through memory. See docs/deepspeed.md."""

import os
from typing import Any

from slurmflash.ckpt.native import NativeCheckpointer
from slurmflash.integrations import common
from slurmflash.integrations.capture import Captured, Saves, capture, loading
from slurmflash.snapshot.format.model import Publication
from slurmflash.snapshot.storage.publishing import STAMP
from slurmflash.store import is_url

TESTED = ("0.20",)
_SERIES = "global_step"


def enable(
    engine: Any,
    save_dir: str | os.PathLike[str],
    *,
    dir: str | os.PathLike[str] | None = None,
    total_limit: int = 0,
    **settings: Any,
) -> NativeCheckpointer:
    """Call it on every rank, after `deepspeed.initialize`. Then `engine.save_checkpoint` also takes `persist=False`.

    Args:
        save_dir: The folder that the script saves to and loads from. Calls with another one stay DeepSpeed's own.
        dir: Where those checkpoints really go, such as `s3://...`.
        total_limit: How many `global_stepN` folders stay. Default: all.
        **settings: `memory_steps`, and any `ckpt.*` setting.
    """
    check(engine)
    own = common.root(save_dir)
    ckpt = NativeCheckpointer(common.folder(dir, own), rng=True, **settings)
    saves, stock_save, stock_load = Saves(ckpt), engine.save_checkpoint, engine.load_checkpoint

    def save_checkpoint(save_dir: Any, tag: Any = None, *args: Any, persist: bool = True, **options: Any) -> bool:
        if common.inside(own, save_dir) != "":
            return bool(persist and stock_save(save_dir, tag, *args, **options))
        name = f"{_SERIES}{engine.global_steps}" if tag is None else str(tag)

        def make() -> tuple[Captured, Publication]:
            files = capture(ckpt, lambda scratch: stock_save(scratch, name, *args, **options)).files
            latest = {"latest": name.encode()} if files.pop("latest", None) else {}
            scripts = {path: path for path in files if not path.startswith(f"{name}/")}  # zero_to_fp32.py
            shown = Publication(folder=name, aliases=scripts, pointers=latest, series=_SERIES, keep=total_limit)
            return Captured({path.removeprefix(f"{name}/"): file for path, file in files.items()}), shown

        return saves.save(engine.global_steps, persist, make)

    def load_checkpoint(load_dir: Any, tag: Any = None, *args: Any, **options: Any) -> Any:
        if common.inside(own, load_dir) != "":
            return stock_load(load_dir, tag, *args, **options)

        def load(top: str, name: str) -> Any:
            path, client_state = stock_load(top, name, *args, **options)
            return path and ckpt.dir + path.removeprefix(top), client_state

        step = ckpt.newest_step()  # it also waits for the commits, and lets the steps begin anew
        name = (ckpt.store.get("latest") or b"").decode().strip() if tag is None else str(tag)
        theirs = common.last_number(name) if name and STAMP not in ckpt.store.list(name) else -1
        if tag is None and step is not None and step >= theirs:
            with ckpt.reading() as found:
                assert found
                with loading(found, below=found.shown.folder) as top:
                    return load(top, found.shown.folder)
        if not name:
            return None, None
        if not is_url(ckpt.dir):
            return load(ckpt.dir, name)
        with loading(ckpt.stored(name), below=name) as top:
            return load(top, name)

    engine.save_checkpoint, engine.load_checkpoint = save_checkpoint, load_checkpoint
    return ckpt


def check(engine: Any) -> None:
    common.check_version("deepspeed", TESTED)
    hooks = ("checkpoint_engine", "global_steps", "save_checkpoint", "load_checkpoint", "zero_nvme_offload_optimizer")
    common.require(engine, "DeepSpeed", *hooks, "use_node_local_storage", "load_universal_checkpoint")
    writer = type(engine.checkpoint_engine).__name__
    options = {
        f"{writer} (checkpoint.writer or datastates_ckpt)": writer != "TorchCheckpointEngine",
        "offload_optimizer.device=nvme": engine.zero_nvme_offload_optimizer(),
        "checkpoint.use_node_local_storage": engine.use_node_local_storage(),
        "checkpoint.load_universal": engine.load_universal_checkpoint(),
    }
    common.refuse("DeepSpeed", options)
