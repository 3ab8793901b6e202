"""Runs a framework's own saving and loading code against memory, so that the layout is its own by construction.

The framework is given a scratch folder. For as long as it runs, the calls that write or read tensors in that
folder are diverted to slots. Whatever else it writes there, such as JSON, is picked up afterwards.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from msgspec.structs import replace

from slurmflash import progress
from slurmflash.ckpt.load.files import Files
from slurmflash.ckpt.native import Found, NativeCheckpointer
from slurmflash.ckpt.state import documents
from slurmflash.ckpt.state.documents import Document
from slurmflash.errors import StateError
from slurmflash.integrations.patching import patched
from slurmflash.snapshot.format.model import Publication, aligned

_DCP = "torch.distributed.checkpoint"
_HAVE_SAFE_SAVE = ("transformers.modeling_utils", "accelerate.utils.other", "peft.peft_model")


@dataclass
class Captured:
    files: dict[str, Document] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # what was given to torch.distributed.checkpoint...
    dcp: list[str] = field(default_factory=list)  # ...for these folders


class Saves:
    """The first call that is passed over rehearses a save: it readies slots, and fails now if a save would later."""

    def __init__(self, ckpt: NativeCheckpointer) -> None:
        self._ckpt = ckpt
        self._rehearsed = False

    def save(self, step: int, persist: bool, make: Callable[[], tuple[Captured, Publication]]) -> bool:
        wanted = self._ckpt.due(step, persist=persist)
        if wanted or not self._rehearsed:
            self._rehearsed = True
            with progress.board().resting():
                captured, shown = make()
            if wanted:
                shown = replace(shown, dcp=tuple(captured.dcp))
                self._ckpt.write(step, wanted, state=captured.state, files=captured.files, shown=shown)
            else:
                self._ckpt.expect(captured.state, sum(aligned(file.size) for file in captured.files.values()))
        return wanted is not None


def capture(ckpt: NativeCheckpointer, write: Callable[[str], object], below: str = "") -> Captured:
    """What `write` puts in the folder that it is given, or in its subfolder `below`. Tensors are not copied yet."""
    captured, diverted = Captured(), dict[str, Document]()
    torch_save, safe_save, dcp = torch.save, safetensors.torch.save_file, sys.modules.get(_DCP)
    dcp_save: Any = dcp and dcp.save

    def divert(path: Any, document: Document) -> None:
        Path(path).touch()  # the framework may look for it, or delete it again
        diverted[os.path.normpath(path)] = document

    def save_torch(obj: Any, f: Any, *args: Any, **options: Any) -> None:
        if _within(root, f) is None or args or "pickle_module" in options:
            return torch_save(obj, f, *args, **options)
        divert(f, documents.torch_file(obj, options.get("pickle_protocol", 2)))

    def save_safe(tensors: Any, filename: Any, metadata: Any = None) -> Any:
        if _within(root, filename) is None:
            return safe_save(tensors, filename, metadata)
        divert(filename, documents.safetensors_file(tensors, metadata))

    def save_dcp(state_dict: Mapping[str, Any], **options: Any) -> Any:
        if (folder := _dcp_folder(root, options, "storage_writer", "FileSystemWriter")) is None:
            return dcp_save(state_dict, **options)
        if twice := captured.state.keys() & state_dict.keys():
            raise StateError(f"two sharded checkpoints of one save have the key {min(twice)}")
        captured.state |= state_dict
        captured.dcp.append(folder)

    with ckpt.scratch() as scratch, contextlib.ExitStack() as patches:
        root = os.path.normpath(os.path.join(scratch, below))
        patches.enter_context(patched(torch, "save", save_torch))
        patches.enter_context(patched(safetensors.torch, "save_file", save_safe))
        for module in map(sys.modules.get, _HAVE_SAFE_SAVE):
            if getattr(module, "safe_save_file", None) is safe_save:
                patches.enter_context(patched(module, "safe_save_file", save_safe))
        if dcp:
            patches.enter_context(patched(dcp, "save", save_dcp))
        write(scratch)
        for folder, _, names in os.walk(root):
            for path in sorted(os.path.join(folder, name) for name in names):
                untouched = path in diverted and not os.path.getsize(path)
                document = diverted[path] if untouched else documents.raw(Path(path).read_bytes())
                captured.files[path[len(root) + 1 :]] = document
    return captured


@contextlib.contextmanager
def loading(files: Files, wanted: Callable[[str], bool] = lambda path: True, below: str = "") -> Iterator[str]:
    """A folder with these files in it, or in its subfolder `below`.

    Files of `torch.save` are empty there. They are read when `torch.load` asks, so each rank fetches only its own.
    """
    sharded = files.shown.dcp if isinstance(files, Found) else ()
    dcp: Any = sharded and importlib.import_module(_DCP)
    torch_load, dcp_load = torch.load, dcp and dcp.load

    def load_torch(f: Any, *args: Any, **options: Any) -> Any:
        if (path := _within(root, f)) is not None and path in files.pickles:
            f, options = files.open(path), options | {"mmap": False}
        return torch_load(f, *args, **options)

    def load_dcp(state_dict: Any, **options: Any) -> None:
        if isinstance(files, Found) and _dcp_folder(root, options, "storage_reader", "FileSystemReader") in sharded:
            files.fill(state_dict)
        else:
            dcp_load(state_dict, **options)

    with contextlib.ExitStack() as stack:
        top = stack.enter_context(files.mounted(lambda path: path not in files.pickles and wanted(path), below))
        root = os.path.normpath(os.path.join(top, below))
        for folder in sharded:
            os.makedirs(os.path.join(root, folder), exist_ok=True)
        stack.enter_context(patched(torch, "load", load_torch))
        if sharded:
            stack.enter_context(patched(dcp, "load", load_dcp))
        yield top


def _within(root: str, path: Any) -> str | None:
    whole = os.path.normpath(path) if isinstance(path, str | os.PathLike) else ""
    return whole[len(root) + 1 :] if f"{whole}/".startswith(f"{root}/") else None


def _dcp_folder(root: str, options: Mapping[str, Any], argument: str, kind: str) -> str | None:
    if (storage := options.get(argument)) is None:
        return _within(root, options.get("checkpoint_id"))
    return _within(root, storage.path) if type(storage).__name__ == kind else None
