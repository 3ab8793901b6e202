"""Opens the checkpoints of other tools: plain DCP, safetensors and `torch.save`. None of their code is run."""

import contextlib
import enum
import io
import json
import os
import pickle
import re
import tempfile
import zipfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from slurmflash.ckpt.convert.outside import Lazy, map_leaves, open_commit
from slurmflash.ckpt.state.shards import Box
from slurmflash.config.values import location
from slurmflash.errors import CheckpointError, DamagedError
from slurmflash.snapshot.storage import catalog, leases
from slurmflash.store import FOLDER, Store, is_url, open_store

_CHUNK = 64 << 20
_UNREADABLE = (pickle.UnpicklingError, RuntimeError, EOFError, ValueError, LookupError, TypeError, AttributeError)
_IN_METADATA = {
    "torch": r"Size|[a-z]+\d*(_\w+)?",  # sizes and dtypes; `find_class` makes sure
    "torch.serialization": "_get_layout",
    "torch.distributed.checkpoint.metadata": r"[A-Z]\w+|_MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo",
    "pathlib": r"(Pure)?(Posix)?Path",
    "pathlib._local": r"(Pure)?(Posix)?Path",
}


@contextlib.contextmanager
def opened(path: str, retry_for: float, allow_pickle: bool) -> Iterator[dict[Any, Any]]:
    """Tells the format by what is there. A checkpoint folder stands for its newest commit."""
    url = location("init_from", path)
    parent, _, name = url.rpartition("/")
    with contextlib.ExitStack() as stack:
        store = open_store(url, retry_for=retry_for)
        names = {} if os.path.isfile(url) else store.list()
        steps = None
        if (step := re.fullmatch(r"step-(\d+)", name)) and any(entry.startswith("commit-") for entry in names):
            store, steps = open_store(parent, retry_for=retry_for), [int(step[1])]
        tensor_files = sorted(entry for entry in names if entry.endswith(".safetensors") and names[entry] != FOLDER)
        state: Any
        if names and (commits := catalog.scan(store, steps).commits):
            stack.enter_context(leases.reading(store, commits[-1].step))
            state = open_commit(store, catalog.read_commit(store, commits[-1]), allow_pickle)
        elif ".metadata" in names:
            state = _dcp(store, allow_pickle)
        elif tensor_files:
            state = _safetensors([_local(store, entry, stack) for entry in _listed(store, names) or tensor_files])
        elif names:
            raise CheckpointError(f"init_from: {url} holds no commit, no DCP checkpoint and no safetensors file")
        else:
            file = _local(open_store(parent, retry_for=retry_for), name, stack)
            state = _safetensors([file]) if name.endswith(".safetensors") else _torch_file(file, url, allow_pickle)
        yield state


def _local(store: Store, name: str, stack: contextlib.ExitStack) -> str:
    """The path of a file, or of a passing copy of an object."""
    if not store.get(name, 0, 1):
        raise CheckpointError(f"init_from: {store.url(name)} is missing or empty")
    if not is_url(store.root):
        return store.url(name)
    copy = stack.enter_context(tempfile.NamedTemporaryFile(suffix=f"-{name}"))  # noqa: SIM115
    while data := store.get(name, copy.tell(), _CHUNK):
        copy.write(data)
    copy.flush()
    return copy.name


def _inside(store: Store, name: Any) -> str:
    if not isinstance(name, str) or name.startswith("/") or ".." in name.split("/"):
        raise DamagedError(f"the checkpoint in {store.root} points outside its folder, to {name!r}")
    return name


def _listed(store: Store, names: dict[str, int]) -> list[str]:
    """The files that Hugging Face's index names, as a folder may hold the weights in a second form too."""
    if (name := "model.safetensors.index.json") not in names:
        return []
    try:
        return sorted({_inside(store, file) for file in json.loads(store.get(name) or b"")["weight_map"].values()})
    except _UNREADABLE as error:
        raise DamagedError(f"{store.url(name)} is damaged ({error!r})") from None


def _safetensors(paths: list[str]) -> dict[str, Lazy]:
    state: dict[str, Lazy] = {}
    for path in paths:
        try:
            file = safe_open(path, "pt")
            state |= {key: Lazy.of(key, file.get_tensor(key)) for key in file.keys()}  # type: ignore[no-untyped-call]  # noqa: SIM118
        except SafetensorError as error:
            raise DamagedError(f"{path} is not a whole safetensors file: {error}") from None
    return state


def _load(source: Any, where: str, allow_pickle: bool, *, mmap: bool = False) -> Any:
    try:
        return torch.load(source, "cpu", weights_only=not allow_pickle, mmap=mmap)
    except (*_UNREADABLE, OSError) as error:
        if found := re.search(r"Unsupported global: GLOBAL (\S+)", str(error)):
            raise CheckpointError(
                f"{where} holds a pickled {found[1]}, and loading it runs code from the file; if you trust that, "
                "pass Checkpointer(allow_pickle=True)"
            ) from None
        why = f"{type(error).__name__}: {str(error).partition('.')[0]}"
        raise DamagedError(f"{where} is not a whole file of torch.save ({why})") from None


def _torch_file(path: str, where: str, allow_pickle: bool) -> Any:
    state = _load(path, where, allow_pickle, mmap=zipfile.is_zipfile(path))
    if not isinstance(state, dict):
        raise CheckpointError(f"{where} holds a {type(state).__name__}, not a state dict")
    return map_leaves(state, lambda leaf: Lazy.of(where, leaf) if isinstance(leaf, torch.Tensor) else leaf)


def _member(kind: Any, name: str) -> Any:
    if not isinstance(kind, enum.EnumType):
        raise pickle.UnpicklingError("it refers to builtins.getattr")
    return kind[name]


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("builtins", "getattr"):  # how some versions of Python 3.11 pickle an enum's member
            return _member
        if module in _IN_METADATA and re.fullmatch(_IN_METADATA[module], name):
            found = super().find_class(module, name)
            own = found is torch.Size or isinstance(found, torch.dtype)
            if own or (module != "torch" and found.__module__.startswith(module)):
                return found
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _dcp(store: Store, allow_pickle: bool) -> dict[Any, Any]:
    def item(place: Any) -> Any:
        name = _inside(store, place.relative_path)
        data = store.get(name, place.offset, place.length)
        return _load(io.BytesIO(data or b""), store.url(name), allow_pickle)

    def fetch(place: Any, piece: Box, part: Box) -> torch.Tensor:
        tensor = item(place)
        if not isinstance(tensor, torch.Tensor) or tuple(tensor.shape) != piece.sizes:
            raise DamagedError(f"{store.url(place.relative_path)} does not match its .metadata")
        return piece.cut(tensor, part)

    state: dict[Any, Any] = {}
    try:
        metadata = _MetadataUnpickler(io.BytesIO(store.get(".metadata") or b"")).load()
        places = {
            (at.fqn, None if at.offset is None else tuple(at.offset)): p for at, p in metadata.storage_data.items()
        }
        sizes = store.list(sizes=True)
        for place in places.values():
            name = _inside(store, place.relative_path)
            if "/" not in name and sizes.get(name, 0) < place.offset + place.length:
                raise DamagedError(f"{store.url(name)} is missing or cut short")
        for key, described in metadata.state_dict_metadata.items():
            if hasattr(described, "chunks"):
                boxes = [Box(tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in described.chunks]
                pieces = [(b, partial(fetch, places[key, b.offsets], b)) for b in boxes if 0 not in b.sizes]
                leaf = Lazy(key, described.properties.dtype, tuple(described.size), pieces)
            else:
                leaf = item(places[key, None])
            *above, last = (metadata.planner_data or {}).get(key, (key,))
            node = state
            for part in above:
                node = node.setdefault(part, {})
            node[last] = leaf
    except _UNREADABLE as error:
        raise DamagedError(f"{store.url('.metadata')} is not that of a DCP checkpoint: {error}") from None
    return dict(_with_lists(state))


def _with_lists(node: Any) -> Any:
    """In DCP's paths, a number is a position in a list."""
    if type(node) is not dict:
        return node
    below = {key: _with_lists(child) for key, child in node.items()}
    return [below[at] for at in range(len(below))] if below and below.keys() == set(range(len(below))) else below
