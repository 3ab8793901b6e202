"""A stand-in for torchtitan's checkpoint manager. docs/torchtitan.md is the manual.

torchtitan looks for `step-N/.metadata`, which every commit has. What is not a full checkpoint of this run is left to
its own manager: initial weights, seed checkpoints, and the export of the model at the last step.
"""

import dataclasses
import logging
import sys
from typing import Any

import torch.distributed as dist
from torch.distributed.checkpoint._storage_utils import _storage_setup
from torchtitan.components import checkpointer as titan
from torchtitan.config import derive, override

from slurmflash.ckpt.checkpointer import Resumed
from slurmflash.ckpt.native import NativeCheckpointer
from slurmflash.ckpt.save.writer import Wanted
from slurmflash.config.values import location
from slurmflash.integrations import common
from slurmflash.snapshot.storage import publishing
from slurmflash.store import Store, is_url, open_store

_NAME = "torchtitan"
_HOOKS = ("_save", "_should_save", "_save_last_step", "_flattened_model_states_sd", "_states_to_load", "_close")
_ALL = 1 << 30  # commits to keep
_log = logging.getLogger(__name__)
Stock: Any = titan.CheckpointManager


class CheckpointManager(Stock):  # type: ignore[misc]
    """Takes the place of torchtitan's own, whose `interval` becomes the storage interval."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(Stock.Config):  # type: ignore[misc]
        memory_steps: int | None = None
        """Saves to memory at the multiples of this step. Default: by `ckpt.every`, or else every 30 s."""

        settings: dict[str, Any] = dataclasses.field(default_factory=dict)
        """Any `ckpt.*` settings."""

    _flash: NativeCheckpointer | None = None  # None with `load_only`

    def __init__(self, config: Config, **parts: Any) -> None:
        common.check_version(_NAME, ("0.4",))
        common.require(Stock, _NAME, *_HOOKS)
        super().__init__(derive(config, Stock.Config, async_mode="disabled", keep_latest_k=0), **parts)
        self.folder: str = common.folder(None, self.folder)
        self._saved = False
        if config.load_only:
            return
        remote = is_url(self.folder)
        common.refuse(_NAME, {"last_save_in_hf while checkpoints go to a URL": config.last_save_in_hf and remote})
        self._foreign = _foreign(open_store(location("checkpointer.folder", self.folder)))
        # Unlike `load_step`, `resume_from` acts once, so a restart does not go back again.
        going_back = config.load_step if config.load_step >= 0 and config.load_step not in self._foreign else None
        settings = {"keep": config.keep_latest_k or _ALL, "resume_from": going_back, **config.settings}
        self._flash = NativeCheckpointer(
            self.folder, memory_steps=config.memory_steps, rng=True, allow_pickle=True, **settings
        )

    @property
    def resumed(self) -> Resumed | None:
        return self._flash.resumed if self._flash else None

    def load(self, step: int = -1) -> bool:
        if not (flash := self._flash):
            return bool(super().load(step))
        whole = [number for number, finished in self._foreign.items() if finished]
        theirs = step if step in self._foreign else max(whole, default=None) if step < 0 else None
        if theirs is not None:
            ours = flash.newest_step()
            if ours is None or (step < 0 and theirs > ours and self._resumable(theirs)):
                self._warn_of_later(theirs)
                return bool(super().load(theirs))
        states = self._states_to_load(model_only=False)
        if (done := flash.load(flat := self._flattened_model_states_sd(states), strict=False)) is not None:
            states[titan.MODEL].load_state_dict(flat)
        self._warn_of_later(done or 0)
        return done is not None or bool(super().load(step))

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if not (flash := self._flash):
            return False
        if last_step and (self.last_save_model_only or curr_step == 0):
            flash.wait()
            self._save_last_step(curr_step)
            return True
        persist = self._should_save(curr_step, last_step)
        # The first step always saves, to show now what cannot be saved.
        if not (wanted := flash.due(curr_step, persist=persist) or (None if self._saved else Wanted())):
            return False
        if persist and self._is_purge_exempt(curr_step):
            wanted = dataclasses.replace(wanted, pin=f"exempt-{curr_step}")
        flash.write(curr_step, wanted, state=self._flattened_model_states_sd())
        self._saved = True
        return True

    def wait(self) -> None:
        """Returns once every persist asked for has ended. Raises if the last one was not committed."""
        if self._flash:
            self._flash.wait()

    def _maybe_wait_for_staging(self) -> None:
        if self._flash:
            self._flash.wait_for_copy()

    def _close(self) -> None:
        if self._flash:  # torchtitan also calls this while it handles an exception
            self._flash.__exit__(*sys.exc_info())

    def __del__(self) -> None:
        """The stock one closes, which here would wait for the other ranks."""

    def _resumable(self, step: int) -> bool:
        """An export of the model is not."""
        reader: Any = _storage_setup(None, self._create_checkpoint_id(step), reader=True)
        return any(key.startswith(f"{titan.OPTIMIZER}.") for key in reader.read_metadata().state_dict_metadata)

    def _warn_of_later(self, step: int) -> None:
        if (later := [number for number in self._foreign if number > step]) and dist.get_rank() == 0:
            _log.warning(
                "slurmflash does not overwrite %s, which torchtitan wrote; move it away, or that step is not committed",
                self._create_checkpoint_id(min(later)),
            )


@override(target=Stock.Config, exact=True, description="Flash checkpoints by slurmflash")  # type: ignore[untyped-decorator]
def flash(config: Any, *, memory_steps: int | None = None, **settings: Any) -> Any:
    """For `--override slurmflash.integrations.torchtitan.flash`."""
    return derive(config, CheckpointManager.Config, memory_steps=memory_steps, settings=settings)


def _foreign(store: Store) -> dict[int, bool]:
    """The steps that torchtitan's own manager has written, and whether it finished each."""
    listed = {step: store.list(name) for name, step in publishing.numbered(store, "step-").items()}
    return {step: ".metadata" in names for step, names in listed.items() if any(n.endswith(".distcp") for n in names)}
