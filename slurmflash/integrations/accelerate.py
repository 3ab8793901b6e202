"""Accelerate: `save_state` and `load_state` go through memory. See docs/accelerate.md."""

import os
from typing import Any

from slurmflash.ckpt.load.files import Files
from slurmflash.ckpt.native import NativeCheckpointer
from slurmflash.errors import UsageError
from slurmflash.integrations import common, deepspeed
from slurmflash.integrations.capture import Captured, Saves, capture, loading
from slurmflash.integrations.patching import patched
from slurmflash.snapshot.format.model import Publication
from slurmflash.snapshot.storage.publishing import STAMP
from slurmflash.store import FOLDER, is_url

TESTED = ("1.16",)
_AUTOMATIC = "checkpoints/checkpoint_"
_LAST = "random_states_0.pkl"


def enable(
    accelerator: Any,
    save_dir: str | os.PathLike[str] | None = None,
    *,
    dir: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> NativeCheckpointer:
    """Call it on every rank, after `prepare`. Then `save_state` also takes `persist=False`, and `load_state()` resumes.

    Args:
        save_dir: The folder below which the script saves. Default: `project_dir`. Other paths stay Accelerate's own.
        dir: Where those checkpoints really go, such as `s3://...`.
        **settings: `memory_steps`, and any `ckpt.*` setting.
    """
    check(accelerator)
    if save_dir is None and (save_dir := accelerator.project_dir) is None:
        raise UsageError("slurmflash needs the folder of the checkpoints: enable(accelerator, FOLDER), or project_dir")
    ckpt = NativeCheckpointer(common.folder(dir, save_dir), **settings)
    adapter = _Adapter(accelerator, common.root(save_dir), ckpt)
    accelerator.save_state, accelerator.load_state = adapter.save_state, adapter.load_state
    return ckpt


def check(accelerator: Any) -> None:
    common.check_version("accelerate", TESTED)
    common.require(accelerator, "Accelerate", "save_state", "load_state", "project_configuration", "_models")
    kind, fsdp = accelerator.distributed_type.value, getattr(accelerator.state, "fsdp_plugin", None)
    split = kind == "FSDP" and fsdp is not None and "FULL" not in str(fsdp.state_dict_type)
    options = {
        kind: kind in ("XLA", "MEGATRON_LM"),
        "save_on_each_node": accelerator.project_configuration.save_on_each_node,
        "a sharded state dict of FSDP 1": split and fsdp and fsdp.fsdp_version == 1,
        "sharded state dicts of several models": split and len(accelerator._models) > 1,
    }
    common.refuse("Accelerate", options)
    for engine in accelerator._models if kind == "DEEPSPEED" else ():
        deepspeed.check(engine)


class _Adapter:
    def __init__(self, accelerator: Any, own: str, ckpt: NativeCheckpointer) -> None:
        self._project = accelerator.project_configuration
        self._save, self._load = accelerator.save_state, accelerator.load_state
        self._own = own
        self._ckpt = ckpt
        self._saves = Saves(ckpt)
        self._step = 0  # Accelerate counts none

    def save_state(self, output_dir: Any = None, *args: Any, persist: bool = True, **options: Any) -> Any:
        project, automatic = self._project, self._project.automatic_checkpoint_naming
        name = f"{_AUTOMATIC}{project.iteration}" if automatic else common.inside(self._own, output_dir)
        if name == "":
            raise UsageError(f"each checkpoint needs a folder of its own, such as {self._own}/step_100")
        if name is None:
            return self._save(output_dir, *args, **options) if persist else None
        self._step = max(self._step + 1, 0 if automatic else common.last_number(name))

        def make() -> tuple[Captured, Publication]:
            with patched(project, "automatic_checkpoint_naming", False), patched(project, "iteration", 0):
                captured = capture(self._ckpt, lambda scratch: self._save(scratch, *args, **options))
            limit = (automatic and project.total_limit) or 0
            return captured, Publication(folder=name, last=_LAST, series=_AUTOMATIC, keep=limit)

        saved = self._saves.save(self._step, persist, make)
        project.iteration += persist
        return self._ckpt.store.url(name) if saved else None

    def load_state(self, input_dir: Any = None, *args: Any, **options: Any) -> str | None:
        """Returns the checkpoint's folder, which may be only in memory yet; None if there is no checkpoint."""
        ckpt, automatic = self._ckpt, self._project.automatic_checkpoint_naming
        if not (name := "" if input_dir is None else common.inside(self._own, input_dir)) and input_dir is not None:
            self._load(input_dir, *args, **options)
            return str(input_dir)

        def load(files: Files) -> None:
            with loading(files) as folder:
                self._load(folder, *args, **options)

        ours = ckpt.newest()  # it also waits for the commits
        self._step = max(self._step, ours[0] if ours else 0)
        if not name:
            theirs = self._newest_of_accelerate("checkpoints/" if automatic else "")
            reached = ours and (common.last_number(ours[1].folder) if automatic else ours[0])
            name = ours[1].folder if ours and common.last_number(theirs) <= (reached or 0) else theirs
        if not name:
            return None
        if ours and name == ours[1].folder:
            with ckpt.reading() as found:
                assert found
                load(found)
        elif is_url(ckpt.dir):
            load(ckpt.stored(name))
        else:
            self._load(ckpt.store.url(name), *args, **options)
        if automatic:
            self._project.iteration = max(self._project.iteration, common.last_number(name) + 1)
        return ckpt.store.url(name)

    def _newest_of_accelerate(self, parent: str) -> str:
        store = self._ckpt.store
        names = [parent + name for name, size in store.list(parent.rstrip("/")).items() if size == FOLDER]
        for name in sorted(names, key=common.last_number, reverse=True):
            if _LAST in (present := store.list(name)):
                return "" if STAMP in present else name
        return ""
