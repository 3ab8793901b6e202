"""Gives Megatron-LM's `pretrain` flash checkpoints, by wrapping the functions that its loop calls.

Megatron's own `save_checkpoint` and `load_checkpoint` still build and apply the state. Only its way to storage differs.
"""

import importlib
import inspect
import os
from collections.abc import Callable
from functools import partial, wraps
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing

from slurmflash.ckpt.save.writer import Wanted
from slurmflash.ckpt.settings import settings_for
from slurmflash.ckpt.state import documents
from slurmflash.errors import UsageError
from slurmflash.integrations import common
from slurmflash.integrations.megatron.checkpointer import TESTED, MegatronCheckpointer, folder_name
from slurmflash.integrations.patching import replaced

_NAME = "Megatron-LM"
_PATHS = ("get_checkpoint_name", "get_checkpoint_tracker_filename", "get_checkpoint_train_state_filename")
# Options that are about the checkpoint in --load, and so not about a later one of this run.
_OF_FIRST_LOAD = {"finetune": False, "load_optim": True, "load_rng": True, "ckpt_step": None}
_enabled = False


def enable(dir: str | os.PathLike[str] | None = None, *, memory_steps: int | None = None, **settings: Any) -> None:
    """Call it before `pretrain`. `--save-interval` is then the storage interval, and the run resumes from `--save`.

    Args:
        dir: Where checkpoints go in place of `--save`, such as `s3://...`. Default: the job's bucket, if it has one.
        memory_steps: Saves to memory at the multiples of this step. Default: by `ckpt.every`, or else every 30 s.
        **settings: Any `ckpt.*` setting.
    """
    global _enabled
    if _enabled:
        raise UsageError("slurmflash.integrations.megatron.enable has been called already")
    common.check_version("megatron-core", TESTED)
    settings_for(dir, settings)
    try:
        training = importlib.import_module("megatron.training.training")
        checkpointing = importlib.import_module("megatron.training.checkpointing")
    except ModuleNotFoundError as error:
        if error.name != "megatron.training":
            raise
        raise UsageError(
            "enable() is for megatron.training.pretrain, which this Megatron lacks; "
            "in a loop of your own, use MegatronCheckpointer"
        ) from None
    loop = _Loop(training, checkpointing, dir, {"memory_steps": memory_steps, **settings})
    hooks: dict[str, Callable[..., Any]] = {
        "setup_model_and_optimizer": loop.set_up,
        "load_checkpoint": loop.load,
        "checkpoint_and_decide_exit": loop.after_step,
        "save_checkpoint": loop.save,
        "maybe_finalize_async_save": loop.finalize,
    }
    common.require(training, _NAME, *hooks, "save_checkpoint_and_time", "get_run_config")
    common.require(checkpointing, _NAME, *_PATHS, "save_tokenizer_assets", "print_rank_0")
    known = inspect.signature(training.load_checkpoint).parameters
    if missing := [name for name in ("load_dir", "pretrained_checkpoint", *_OF_FIRST_LOAD) if name not in known]:
        raise UsageError(f"slurmflash needs load_checkpoint({missing[0]}=...), which this version of {_NAME} lacks")
    for name, hook in hooks.items():
        setattr(training, name, wraps(stock := getattr(training, name))(partial(hook, stock)))
    _enabled = True


def unsupported(checkpoint: Any, args: Any) -> dict[str, object]:
    """Takes Megatron's CheckpointConfig and its arguments."""
    same = _same(checkpoint.load, checkpoint.save)
    return {
        f"--ckpt-format {checkpoint.ckpt_format} (use torch_dist)": checkpoint.ckpt_format != "torch_dist",
        "--async-save (saves are in the background anyway)": checkpoint.async_save,
        "--non-persistent-ckpt-type (use memory_steps)": checkpoint.non_persistent_ckpt_type,
        "--verify-integrity (use `slurmflash ckpt verify`)": checkpoint.verify_integrity,
        "--ckpt-convert-format": checkpoint.ckpt_convert_format,
        # Each of these would send every restart back to the same place.
        "--override-ckpt-iteration": checkpoint.override_ckpt_iteration is not None,
        "--ckpt-step while --load is --save (use ckpt.resume_from)": same and checkpoint.ckpt_step,
        "--finetune while --load is --save": same and checkpoint.finetune,
        "--dataloader-save in the folder of --save": _same(getattr(args, "dataloader_save", None), checkpoint.save),
        **{
            "--" + name.replace("_", "-"): getattr(args, name, False)
            for name in ("moe_use_upcycling", "freeze_all_layers", "inprocess_restart", "modelopt_enabled")
        },
    }


class _Loop:
    """Each hook takes the function that it wraps, and then that function's arguments."""

    _ckpt: MegatronCheckpointer

    def __init__(self, training: Any, checkpointing: Any, dir: str | os.PathLike[str] | None, options: dict[str, Any]):
        self._training = training
        self._checkpointing = checkpointing
        self._dir = dir
        self._options = options
        self._given_load: str | None = None
        self._wanted: Wanted | None = None  # during a save that Megatron did not ask for
        self._saved: int | None = None
        # The tokenizer and the run's settings are slow to write and do not change, so the first save's stay.
        self._files: dict[str, documents.Document] = {}

    @property
    def _config(self) -> Any:
        return self._training.get_run_config().checkpoint

    def set_up(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = self._config
        if not config.save:
            raise UsageError(f"slurmflash needs --save, without which {_NAME} makes no checkpoints")
        common.refuse(_NAME, unsupported(config, self._training.get_args()))
        folder = common.folder(self._dir, config.save)
        self._ckpt = MegatronCheckpointer(folder, retain_interval=config.save_retain_interval, **self._options)
        self._given_load = config.load
        with replaced(config, load=config.load or config.save):  # or it would not ask for a load
            return stock(*args, **kwargs)

    def load(self, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        config = self._config
        with self._ckpt.newest() as folder:
            if folder:
                elsewhere = self._given_load and not _same(self._given_load, config.save)
                kwargs |= _OF_FIRST_LOAD if elsewhere or config.pretrained_checkpoint else {"finetune": False}
                return stock(*args, **kwargs | {"load_dir": os.path.dirname(folder), "pretrained_checkpoint": None})
        if self._given_load or config.pretrained_checkpoint:
            return stock(*args, **kwargs | {"load_dir": self._given_load})
        return 0, 0

    def after_step(self, stock: Any, /, *args: Any, **kwargs: Any) -> bool:
        if stock(*args, **kwargs):
            return True
        given = inspect.signature(stock).bind(*args, **kwargs).arguments
        if (step := given["iteration"]) != self._saved:
            self._wanted = self._ckpt.due(step)
            if self._wanted:
                self._training.save_checkpoint_and_time(**given | {"callback_manager": None})
                self._wanted = None
        return False

    def save(self, stock: Any, /, iteration: int, *args: Any, on_saved: Any = None, **kwargs: Any) -> None:
        wanted = self._wanted or self._ckpt.due(iteration, persist=True)
        assert wanted
        handed: list[Any] = []

        def take(state: Any, *_: Any, content_metadata: Any = None, **__: Any) -> None:
            handed.extend([state, content_metadata])

        with self._ckpt.scratch() as scratch:
            stand_ins = {name: self._diverted(name, scratch) for name in _PATHS} | {"print_rank_0": _nothing}
            again = self._saved is not None
            with (
                replaced(self._checkpointing, **stand_ins, **{"save_tokenizer_assets": _nothing} if again else {}),
                replaced(type(self._training.get_run_config()), **{"to_yaml": _nothing} if again else {}),
                replaced(dist_checkpointing, save=take),
            ):
                stock(iteration, *args, **kwargs)
            folder = Path(scratch, folder_name(iteration))
            written = (path for path in folder.rglob("*") if path.is_file())
            files = {str(path.relative_to(folder)): documents.raw(path.read_bytes()) for path in written}
            pointers = {path.name: path.read_bytes() for path in Path(scratch).iterdir() if path.is_file()}
        self._files |= files
        self._saved = iteration
        self._ckpt.write(iteration, wanted, handed[0], handed[1], self._files, pointers)
        if on_saved:  # its callbacks expect the folder
            self._ckpt.wait()
            on_saved()

    def finalize(self, stock: Any, /, blocking: bool = False, terminate: bool = False) -> None:
        stock(blocking=blocking, terminate=terminate)
        if terminate:
            self._ckpt.close()

    def _diverted(self, name: str, scratch: str) -> Callable[..., Any]:
        """A function that makes paths, with `scratch` in place of `--save`."""
        stock, save = getattr(self._checkpointing, name), self._config.save
        return lambda folder, *args, **kwargs: stock(scratch if folder == save else folder, *args, **kwargs)


def _same(one: str | None, other: str | None) -> bool:
    return bool(one and other and os.path.realpath(one) == os.path.realpath(other))


def _nothing(*_: Any, **__: Any) -> None:
    pass
