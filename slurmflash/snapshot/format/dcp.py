"""Derives what stock `torch.distributed.checkpoint` needs from a persist's tables and indexes.

Like DCP itself, it shows the lowest rank's copy where several ranks have their own under one key.
"""

import base64
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from slurmflash.snapshot.format import index, torchfile
from slurmflash.snapshot.format.model import File
from slurmflash.snapshot.format.torchfile import Call, Global, Instance
from slurmflash.store import Store

T = TypeVar("T")
METADATA = "metadata"
VALUES = "values.distcp"
_TENSORS = ("tensor", "ndarray")


def read_each(read: Callable[[str], T], keys: Iterable[str]) -> dict[str, T]:
    keys = list(keys)
    with ThreadPoolExecutor(8) as threads:
        return dict(zip(keys, threads.map(read, keys), strict=True))


def derive(store: Store, folder: str, files: Sequence[File]) -> dict[str, bytes]:
    def read(name: str) -> Any:
        key = f"{folder}/{name}"
        if name.endswith(".json"):
            return index.read_index(store.get(key), store.url(key))
        return index.read_table(functools.partial(store.get, key), store.url(key))

    contents = read_each(read, [file.name for file in sorted(files, key=lambda file: file.rank)])
    inner = folder.partition("/")[2]
    described: dict[str, Instance] = {}
    paths: dict[str, tuple[Any, ...]] = {}
    places: dict[Instance, Instance] = {}
    values = bytearray()

    for name in [name for name in contents if name.endswith(".json")]:
        for path, node in _leaves((), contents[name]["state"]):
            if (key := ".".join(map(str, path))) not in paths:
                paths[key] = path
                if index.tag_of(node) not in _TENSORS:
                    value = index.value(node, _stand_in)
                    data = value if index.tag_of(node) == "serialized" else torchfile.saved(value)
                    described[key] = _instance("BytesStorageMetadata")
                    places[_instance("MetadataIndex", fqn=key, index=None)] = _place(
                        inner, VALUES, len(values), len(data)
                    )
                    values += data

    first: dict[str, index.Item] = {}
    taken = set()
    for name in [name for name in contents if name.endswith(".distcp")]:
        table, body = contents[name]
        for item in table.items:
            if item.key not in described:
                first[item.key], described[item.key] = item, _tensor(item)
            lead = first.get(item.key)
            fits = lead is not None and (item is lead or item.role == lead.role == "part")
            if fits and (item.length or not math.prod(item.shape)) and (item.key, item.offsets) not in taken:
                taken.add((item.key, item.offsets))
                offsets, chunks = torchfile.size(item.offsets), described[item.key].state["chunks"]
                at = _instance("MetadataIndex", fqn=item.key, offset=offsets, index=len(chunks))
                places[at] = _place(
                    inner, name, body + item.start - item.before, item.before + item.length + item.after
                )
                chunks.append(_instance("ChunkStorageMetadata", offsets=offsets, sizes=torchfile.size(item.sizes)))

    metadata = _instance(
        "Metadata",
        state_dict_metadata=described,
        planner_data={key: paths.get(key, (key,)) for key in described},
        storage_data=places,
        storage_meta=None,
        version="1.0.0",
    )
    return {VALUES: bytes(values), METADATA: torchfile.dumps(metadata)}


def _leaves(path: tuple[Any, ...], node: Any) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Flattens as DCP does: it enters every mapping, but a list only for the mappings or tensors in it."""
    tag = index.tag_of(node)
    if tag in index.MAPPINGS or _holds(node, _TENSORS) or (tag == "list" and _lists_mappings(node)):
        for key, child in (index.children(node) or {}).items():
            yield from _leaves((*path, str(key) if tag in index.MAPPINGS else key), child)
        if tag not in _TENSORS:
            return
    yield path, node


def _holds(node: Any, tags: tuple[str, ...]) -> bool:
    return any(index.tag_of(child) in tags or _holds(child, tags) for child in (index.children(node) or {}).values())


def _lists_mappings(node: list[Any]) -> bool:
    return any(index.tag_of(c) in index.MAPPINGS or (isinstance(c, list) and _lists_mappings(c)) for c in node)


def _stand_in(tag: str, payload: Any) -> Any:
    match tag:
        case "dtype":
            return Global("torch", payload)
        case "device":
            return Call(Global("torch", "device"), (payload,))
        case "size":
            return torchfile.size(tuple(payload))
        case "number":  # of numpy
            return index.value(payload[1])
        case "pickle":
            return Call(Global("pickle", "loads"), (base64.b64decode(payload),))
    return payload


def _instance(name: str, /, **state: Any) -> Instance:
    return Instance(Global("torch.distributed.checkpoint.metadata", name), state)


def _tensor(item: index.Item) -> Instance:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    state = (Global("torch", item.dtype), strided, False, contiguous, False)
    properties = Instance(Global("torch.distributed.checkpoint.metadata", "TensorProperties"), state)
    return _instance("TensorStorageMetadata", properties=properties, size=torchfile.size(item.shape), chunks=[])


def _place(folder: str, name: str, offset: int, length: int) -> Instance:
    state = {"relative_path": f"{folder}/{name}", "offset": offset, "length": length}
    return Instance(Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"), state)
