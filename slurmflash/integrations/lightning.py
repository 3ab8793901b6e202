"""Lightning: `ModelCheckpoint` saves through memory, and `fit` resumes. See docs/lightning.md."""

import contextlib
import functools
import importlib
import os
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from fsspec import url_to_fs

from slurmflash.ckpt import link
from slurmflash.ckpt.native import NativeCheckpointer
from slurmflash.ckpt.state import documents, generators
from slurmflash.errors import UsageError
from slurmflash.integrations import common
from slurmflash.integrations.capture import Captured, Saves
from slurmflash.integrations.patching import patched
from slurmflash.snapshot.format.model import Publication
from slurmflash.store import is_url

TESTED = ("2.6",)
_OURS = "slurmflash"  # a key of the checkpoints that went through a commit
_SAVING_HOOKS = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end")


def enable(trainer: Any, **settings: Any) -> None:
    """Call it on every rank, before `trainer.fit`. `ModelCheckpoint` gives the folder and the storage interval.

    Args:
        **settings: `memory_steps`, and any `ckpt.*` setting.
    """
    alone = any(kind.__module__.startswith("pytorch_lightning.") for kind in type(trainer).__mro__)
    common.check_version("pytorch-lightning" if alone else "lightning", TESTED)
    lightning = importlib.import_module("pytorch_lightning" if alone else "lightning.pytorch")
    common.require(trainer, "Lightning", "_checkpoint_connector", "_signal_connector")
    common.require(trainer._checkpoint_connector, "Lightning", "_restore_modules_and_callbacks")
    common.require(trainer.fit_loop.epoch_loop, "Lightning", "_should_check_val_fx")
    common.require(lightning.callbacks.ModelCheckpoint, "Lightning", "_link_checkpoint", "_find_last_checkpoints")
    strategy, io = trainer.strategy, type(trainer.strategy.checkpoint_io)
    environments = importlib.import_module(f"{lightning.__name__}.plugins.environments")
    slurm = isinstance(trainer._accelerator_connector.cluster_environment, environments.SLURMEnvironment)
    options = {
        type(strategy).__name__: type(strategy).save_checkpoint is not lightning.strategies.Strategy.save_checkpoint,
        io.__name__: io is not lightning.plugins.io.TorchCheckpointIO,
        "a strategy that spawns or forks": getattr(strategy, "_start_method", "popen") != "popen",
        "SLURMEnvironment (the agent gives the ranks, and requeues)": slurm and link.agent_socket(),
        "a logger's log_model": any(getattr(logger, "_log_model", False) for logger in trainer.loggers),
    }
    common.refuse("Lightning", options)
    stock_fit = trainer.fit

    @functools.wraps(stock_fit)
    def fit(
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: Any = None,
        *args: Any,
        **options: Any,
    ) -> None:
        path = None if ckpt_path == "last" and not trainer.fast_dev_run else ckpt_path
        with contextlib.ExitStack() as stack:
            if not trainer.fast_dev_run:
                _Fit(trainer, lightning, settings, stack)
            stock_fit(model, train_dataloaders, val_dataloaders, datamodule, path, *args, **options)

    trainer.fit = fit


class _Fit:
    """One call of `fit`. All that it patches is put back when `stack` closes."""

    _ckpt: NativeCheckpointer
    _saves: Saves
    _root: str  # the folder as Lightning knows it; a drill sends the checkpoints elsewhere

    def __init__(self, trainer: Any, lightning: Any, settings: dict[str, Any], stack: contextlib.ExitStack) -> None:
        self._trainer = trainer
        self._lightning = lightning
        self._settings = settings
        self._stack = stack
        self._callbacks: list[Any] = []
        self._generators: dict[str, Any] | None = None
        self._saved = 0  # the last step that was offered
        self._wrap(trainer._checkpoint_connector, "_restore_modules_and_callbacks", self._start)
        if link.agent_socket():
            # On SIGTERM Lightning would broadcast from within the handler, and then exit with 0 as if finished.
            self._wrap(trainer._signal_connector, "register_signal_handlers", lambda _: None)

    def _wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._stack.enter_context(patched(owner, name, functools.partial(wrapper, getattr(owner, name))))

    def _start(self, restore: Callable[..., None], path: Any = None, weights_only: bool | None = None) -> None:
        """By now there is a process group, and each ModelCheckpoint knows its folder."""
        whole = [
            callback
            for callback in self._trainer.checkpoint_callbacks
            if isinstance(callback, self._lightning.callbacks.ModelCheckpoint) and not callback.save_weights_only
        ]
        if not whole:
            raise UsageError("slurmflash needs a ModelCheckpoint without save_weights_only, for its dirpath")
        folder, loggers = os.fspath(whole[0].dirpath), self._trainer.loggers
        if loggers and isinstance(version := loggers[0].version, int) and f"/version_{version}/" in folder:
            raise UsageError(
                f"a restart would not find {folder}, as the logger counts up: set ModelCheckpoint(dirpath=)"
            )
        self._ckpt = self._stack.enter_context(NativeCheckpointer(folder, rng=True, **self._settings))
        self._saves, self._root = Saves(self._ckpt), common.root(folder)
        self._callbacks = [callback for callback in whole if common.inside(self._root, callback.dirpath) is not None]
        self._wrap(self._callbacks[-1], "on_train_start", self._on_train_start)
        for callback in self._callbacks:
            for hook in _SAVING_HOOKS:
                self._wrap(callback, hook, functools.partial(self._hook, callback, hook))

        step, theirs = self._ckpt.newest_step(), self._lightnings_last()
        if step is None or (theirs and _step_unless_ours(theirs, weights_only) > step):
            restore((step is None and path) or theirs, weights_only)
            return
        with self._ckpt.reading() as found:
            assert found
            file = found.open(next(iter(found.sizes)))
            load = functools.partial(torch.load, file, "cpu", weights_only=weights_only)
            with patched(self._trainer.strategy, "load_checkpoint", lambda *_, **__: load()):
                restore(self._last_path(), weights_only)
        self._generators = generators.capture()

    def _lightnings_last(self) -> str | None:
        if self._ckpt.dir != self._root:
            return None
        if not any(callback._find_last_checkpoints(self._trainer) for callback in self._callbacks):
            return None
        connector = self._trainer._checkpoint_connector
        path = str(connector._parse_ckpt_path(self._trainer.state.fn, "last", True, True))
        if is_url(self._root) and not is_url(path):  # Lightning has listed it, which drops the scheme and any host
            return self._root + path.removeprefix(url_to_fs(self._root)[1])
        return path

    def _last_path(self) -> str:
        callback = next((callback for callback in self._callbacks if callback.save_last), self._callbacks[0])
        if not callback.last_model_path or common.inside(self._root, callback.last_model_path) is None:
            # Else it would take a last.ckpt of ours for a stranger's, and go on with last-v1.ckpt.
            callback.last_model_path = callback.format_checkpoint_name({}, callback.CHECKPOINT_NAME_LAST)
        return str(callback.last_model_path)

    def _on_train_start(self, stock: Callable[..., None], *args: Any) -> None:
        stock(*args)
        self._saved = self._trainer.global_step
        if self._generators:  # again, as starting the data loaders has drawn from them
            generators.restore(self._generators)

    def _hook(self, callback: Any, hook: str, stock: Callable[..., None], *args: Any, **options: Any) -> None:
        """All that one hook saves is one snapshot, under several names."""
        trainer = self._trainer
        with self._collecting(callback) as saved:
            stock(*args, **options)
        if saved.names:
            self._saves.save(trainer.global_step, True, saved.snapshot)
            self._saved = trainer.global_step
        elif callback is self._callbacks[-1] and trainer.global_step != self._saved and self._can_resume_at(hook):
            self._saves.save(trainer.global_step, False, functools.partial(self._to_memory, callback))
            self._saved = trainer.global_step
        if hook == "on_train_end":
            self._ckpt.flush()

    def _can_resume_at(self, hook: str) -> bool:
        """A resume skips the rest of its step, so the save waits for the validation and the end of the epoch."""
        loop = self._trainer.fit_loop
        if hook == "on_train_epoch_end":
            return True
        if self._trainer.sanity_checking or loop.epoch_loop.batch_progress.is_last_batch or hook == "on_train_end":
            return False
        return hook == "on_validation_end" or not loop.epoch_loop._should_check_val_fx(loop._data_fetcher)

    def _to_memory(self, callback: Any) -> tuple[Captured, Publication]:
        with self._collecting(callback) as saved:
            self._trainer.save_checkpoint(self._last_path(), False)
        return saved.snapshot()

    @contextlib.contextmanager
    def _collecting(self, callback: Any) -> Iterator["_Saved"]:
        strategy, saved = self._trainer.strategy, _Saved(self._root, self._trainer.is_global_zero)
        with (
            patched(strategy, "save_checkpoint", saved.save),
            patched(strategy, "remove_checkpoint", saved.remove),
            patched(callback, "_link_checkpoint", saved.link),
        ):
            yield saved


class _Saved:
    """What a hook has asked for. Its `last.ckpt` differs from the file before only in naming itself, so is both."""

    def __init__(self, root: str, writes: bool) -> None:
        self.names: list[str] = []
        self._root = root
        self._writes = writes
        self._removed: list[str] = []
        self._checkpoint: dict[str, Any] = {}

    def save(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not (name := common.inside(self._root, filepath)):
            raise UsageError(f"ModelCheckpoint saves to {filepath}, which is not in its dirpath {self._root}")
        self.names.append(name)
        self._checkpoint = checkpoint

    def link(self, trainer: Any, filepath: str, linkpath: str) -> None:
        if self.names:  # else it is a name of the last file already
            self.save(self._checkpoint, linkpath)

    def remove(self, filepath: Any) -> None:
        self._removed += filter(None, [common.inside(self._root, filepath)])

    def snapshot(self) -> tuple[Captured, Publication]:
        name, *others = self.names
        files = {name: documents.torch_file(self._checkpoint | {_OURS: True})} if self._writes else {}
        return Captured(files), Publication(aliases=dict.fromkeys(others, name), remove=tuple(self._removed))


def _step_unless_ours(path: str, weights_only: bool | None) -> int:
    """For a run that went on without slurmflash. Only a local file can be asked without reading all of it."""
    if os.path.isfile(path):
        with contextlib.suppress(OSError, RuntimeError, pickle.UnpicklingError):
            checkpoint = torch.load(path, "cpu", weights_only=weights_only, mmap=True)
            return -1 if _OURS in checkpoint else int(checkpoint.get("global_step", -1))
    return -1
