"""Writes what stock `torch.distributed.checkpoint` needs to read a snapshot: its `.metadata`, and its plain values.

`.metadata` is a pickle with an entry for each box of each tensor: millions in a large job. So it is made in steps:

1. Each node turns its own files' tables into a `tensor_part`, and their indexes into a `value_part`.
2. `assemble` joins the tensor parts into a stretch of the pickle. It refers to files by their place in the pickle's
   memo, and so serves every commit of a state with the same structure.
3. `complete` puts one commit's file names before that stretch, and its plain values after it.

Like DCP itself, it shows the lowest rank's copy where several ranks have their own under one key.
"""

import base64
import math
import pickle
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import Struct

from slurmflash.snapshot.format import index, torchfile
from slurmflash.snapshot.format.model import File
from slurmflash.snapshot.format.torchfile import Global, Instance, Pickled, Reduce, opcodes, recall, remember

METADATA = "metadata"
VALUES = "values.distcp"
ReadBytes = Callable[[str, int, int], bytes | None]  # by a file's name, a start and a length
MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, msgspec.DecodeError)  # bad input
_TENSORS = ("tensor", "ndarray")
_MODULE = "torch.distributed.checkpoint.metadata"
_COMMON: tuple[Any, ...] = (  # the first entries of the memo, which each box uses
    Global(_MODULE, "MetadataIndex"),
    Global("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    *("fqn", "offset", "relative_path", "length"),
    *({}, {}),  # these become `state_dict_metadata` and `storage_data`
)
_INDEX, _INFO, _FQN, _OFFSET, _PATH, _LENGTH, _DESCRIBED, _PLACES = map(recall, range(len(_COMMON)))
_NEW = pickle.EMPTY_TUPLE + pickle.NEWOBJ + pickle.EMPTY_DICT + pickle.MARK  # after a class, and before its fields
_BUILT = pickle.SETITEMS + pickle.BUILD
_Leaf = tuple[str, bytes, bytes | None]  # a dotted key, its pickled path and, unless it is a tensor, its value


class _TensorPart(Struct, array_like=True):
    boxes: list[tuple[tuple[int, ...], tuple[int, ...]]]  # offsets and sizes
    tensors: dict[str, msgspec.Raw]  # each a `_Tensor`, decoded only when its turn comes


class _Tensor(Struct, array_like=True):
    dtype: str
    shape: tuple[int, ...]
    # Which file, which box (-1 if it is empty), whether its role is "part", and its pickled place in the file.
    pieces: list[tuple[int, int, bool, bytes]]


def tables_among(files: Iterable[File]) -> list[File]:
    """The files that hold tensors, the lowest rank's first."""
    return sorted((f for f in files if f.name.endswith(".distcp") and not f.path), key=lambda f: f.precedence)


def indexes_among(files: Iterable[File]) -> list[File]:
    return sorted((f for f in files if f.name.endswith(".json") and not f.path), key=lambda f: f.rank)


def tensor_part(files: Iterable[File], read: ReadBytes, where: str) -> bytes:
    tables = (index.table_bytes(partial(read, f.name), f"{where}/{f.name}") for f in tables_among(files))
    return _tensor_part(tuple(tables))


@lru_cache(maxsize=2)
def _tensor_part(tables: tuple[bytes, ...]) -> bytes:
    boxes: dict[tuple[tuple[int, ...], tuple[int, ...]], int] = {}
    tensors: dict[str, _Tensor] = {}
    for number, data in enumerate(tables):
        body = index.body_start(len(data))
        for item in msgspec.json.decode(data, type=index.Table).items:
            tensor = tensors.setdefault(item.key, _Tensor(item.dtype, item.shape, []))
            if (item.role == "part" and item.shape == tensor.shape) or not tensor.pieces:
                counts = item.length or not math.prod(item.shape)
                box = boxes.setdefault((item.offsets, item.sizes), len(boxes)) if counts else -1
                span = _span(body + item.start - item.before, item.before + item.length + item.after)
                tensor.pieces.append((number, box, item.role == "part", span))
    encoded = {key: msgspec.Raw(msgspec.msgpack.encode(tensor)) for key, tensor in tensors.items()}
    return msgspec.msgpack.encode(_TensorPart(list(boxes), encoded))


def value_part(files: Iterable[File], read: ReadBytes, where: str) -> bytes:
    """For each rank, the leaves of its state that no lower rank here has."""
    found: list[list[_Leaf]] = []
    known, previous = set(), None
    for file in indexes_among(files):
        state = index.read_index(read(file.name, 0, file.size), f"{where}/{file.name}")["state"]
        found.append([])
        for path, node in _leaves((), state) if state != previous else ():
            if (key := ".".join(map(str, path))) not in known:
                known.add(key)
                found[-1].append((key, opcodes(path), _saved(node)))
        previous = state
    return msgspec.msgpack.encode(found)


def read_value_part(data: bytes) -> list[list[_Leaf]]:
    return msgspec.msgpack.decode(data, type=list[list[_Leaf]])


def assemble(parts: Sequence[tuple[list[int], bytes]]) -> tuple[bytes, list[str]]:
    """Each part comes with the places of its files among all. Returns the stretch of the pickle, and its keys."""
    out, files = bytearray(), [recall(len(_COMMON) + at) for at in range(sum(len(places) for places, _ in parts))]
    memo: dict[object, bytes] = {}

    def kept(name: object, value: Any) -> bytes:
        if name not in memo:
            memo[name] = recall(number := len(_COMMON) + len(files) + len(memo))
            out.extend(remember(number, value))
        return memo[name]

    def box(offsets: tuple[int, ...], sizes: tuple[int, ...]) -> tuple[bytes, bytes, tuple[int, ...], set[int]]:
        """Also returns the sizes of a row, and the rows at which the box begins and ends."""
        at = kept(offsets, torchfile.size(offsets))
        chunk = _instance("ChunkStorageMetadata", offsets=Pickled(at), sizes=torchfile.size(sizes))
        return at, kept((offsets, sizes), chunk), sizes[1:], {offsets[0], offsets[0] + sizes[0]} if sizes else set()

    by_key = defaultdict(list)
    decoded = [(places, msgspec.msgpack.decode(data, type=_TensorPart)) for places, data in parts]
    for key in (key for _, part in decoded for key in part.tensors):
        kept(key, key)  # in the memo, they follow the files: `complete` counts on that
    for places, part in decoded:
        boxes = [box(*each) for each in part.boxes]
        for key, raw in part.tensors.items():
            by_key[key].append((places, boxes, raw))
    decode = msgspec.msgpack.Decoder(_Tensor).decode
    for key, entries in by_key.items():
        tensors = [(places, boxes, decode(raw)) for places, boxes, raw in entries]
        lead = min(tensors, key=lambda each: each[0][each[2].pieces[0][0]])[2]
        pieces = [
            (places[file], boxes[at] if at >= 0 else None, is_part, span)
            for places, boxes, tensor in tensors
            if tensor.shape == lead.shape
            for file, at, is_part, span in tensor.pieces
        ]
        pieces.sort(key=lambda piece: piece[0])
        name, chunks = kept(key, key), {}
        row, ends, edges = lead.shape[1:], {0, *lead.shape[:1]}, set[int]()
        out += _PLACES + pickle.MARK
        for file, where, _, span in [piece for piece in pieces if piece[2]] if pieces[0][2] else pieces[:1]:
            if where and where[0] not in chunks:
                chunks[where[0]] = where[1]
                out += b"".join(
                    (_INDEX, _NEW, _FQN, name, _OFFSET, where[0], _BUILT, _INFO, _NEW, _PATH, files[file], span)
                )
                if where[2] == row:
                    edges ^= where[3]  # those of adjoining boxes cancel
                    if edges == ends:  # it is whole, and a higher rank's copy may be cut at other rows
                        break
        out += pickle.SETITEMS + pickle.POP
        kind = kept(("class",), Global(_MODULE, "TensorStorageMetadata"))
        described = {
            "properties": Pickled(kept(("dtype", lead.dtype), _properties(lead.dtype))),
            "size": Pickled(kept(lead.shape, torchfile.size(lead.shape))),
            "chunks": [Pickled(b"".join(chunks.values()))],
        }
        out += _set(_DESCRIBED, name, opcodes(Instance(Pickled(kind), described)))
    return bytes(out), list(by_key)


def complete(
    folder: str, tables: Sequence[str], tensors: bytes, keys: Sequence[str], ranks: Iterable[list[_Leaf]]
) -> dict[str, bytes]:
    """The two files that DCP needs. `tensors` and `keys` are from `assemble`, and `ranks` from the value parts."""
    out = [pickle.PROTO + b"\x02"]
    out += [remember(at, value) for at, value in enumerate([*_COMMON, *(f"{folder}/{name}" for name in tables)])]
    out.append(tensors)
    leaves: dict[str, _Leaf] = {}
    for own in ranks:
        for leaf in own:
            leaves.setdefault(leaf[0], leaf)
    values, paths = bytearray(), {key: Pickled(leaves[key][1]) if key in leaves else (key,) for key in keys}
    for key, path, data in leaves.values():
        if data is not None:
            paths[key] = Pickled(path)
            place = _INFO + _NEW + _PATH + opcodes(f"{folder}/{VALUES}") + _span(len(values), len(data))
            out.append(_set(_PLACES, opcodes(_instance("MetadataIndex", fqn=key, index=None)), place))
            out.append(_set(_DESCRIBED, opcodes(key), opcodes(_instance("BytesStorageMetadata"))))
            values += data
    known = {key: Pickled(recall(at)) for at, key in enumerate(keys, len(_COMMON) + len(tables))}
    metadata = _instance(
        "Metadata",
        state_dict_metadata=Pickled(_DESCRIBED),
        planner_data={known.get(key, key): path for key, path in paths.items()},
        storage_data=Pickled(_PLACES),
        storage_meta=None,
        version="1.0.0",
    )
    return {VALUES: bytes(values), METADATA: b"".join([*out, opcodes(metadata), pickle.STOP])}


def _set(mapping: bytes, key: bytes, value: bytes) -> bytes:
    return mapping + key + value + pickle.SETITEM + pickle.POP


def _span(offset: int, length: int) -> bytes:
    """The end of a `_StorageInfo`."""
    return _OFFSET + opcodes(offset) + _LENGTH + opcodes(length) + _BUILT


def _saved(node: Any) -> bytes | None:
    if (tag := index.tag_of(node)) in _TENSORS:
        return None
    value = index.value(node, _stand_in)
    return bytes(value) if tag == "serialized" else torchfile.saved(value)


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
            return Reduce(Global("torch", "device"), (payload,))
        case "size":
            return torchfile.size(tuple(payload))
        case "number":  # of numpy
            return index.value(payload[1])
        case "pickle":
            return Reduce(Global("pickle", "loads"), (base64.b64decode(payload),))
    return payload


def _instance(name: str, /, **state: Any) -> Instance:
    return Instance(Global(_MODULE, name), state)


def _properties(dtype: str) -> Instance:
    strided = Reduce(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Reduce(Global(_MODULE, "_MEM_FORMAT_ENCODING"), (0,))
    state = (Global("torch", dtype), strided, False, contiguous, False)
    return Instance(Global(_MODULE, "TensorProperties"), state)
