"""Objects that consist of parts: containers, dataclasses, namespaces, configs and random generators.

Each is stored as the dict or sequence of its parts. For all but the built-in containers, the name of its class is
noted too. A `load` puts the parts into the script's own object, and needs the class only where there is none.
"""

import argparse
import dataclasses
import enum
import functools
import os
import random
import sys
import types
from collections import Counter, OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from slurmflash.errors import StateError

BUILT_IN = (dict, OrderedDict, Counter, list, tuple, deque, set, frozenset)
_FACTORIES = {kind.__name__: kind for kind in (*BUILT_IN, int, float, str, bool)}  # of a defaultdict


class Container(NamedTuple):
    """How to treat one family of classes."""

    parts: Callable[[Any], Any]
    fill: Callable[[Any, Any], Any] | None  # gives an object its parts; None if it is immutable
    make: Callable[[Any, Any], Any]  # a new object, from the class and the parts
    opaque: bool = False  # its parts are plain values, and copies


def _same(node: Any) -> Any:
    return node


def _fill_mapping(node: Any, parts: Any) -> None:
    if list(node) != list(parts):
        for key in list(node):
            del node[key]
    for key, value in parts.items():
        if key not in node or node[key] is not value:
            node[key] = value


def _make_mapping(cls: Any, parts: Any) -> Any:
    try:
        node = cls() if issubclass(cls, dict | UserDict) else {}
    except TypeError:  # it takes arguments
        node = {}
    _fill_mapping(node, parts)
    return node


def _fill_collection(node: Any, parts: Any) -> None:
    node.clear()
    (node.update if isinstance(node, set) else node.extend)(parts)


def _declared(node: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(node)] if dataclasses.is_dataclass(node) else []


def _attributes(node: Any) -> dict[str, Any]:
    found = {name: getattr(node, name) for name in _declared(node) if hasattr(node, name)}
    return found | {name: value for name, value in getattr(node, "__dict__", {}).items() if name != "__orig_class__"}


def _fill_attributes(node: Any, parts: Any) -> Any:
    """A field that the class has gained since the save keeps its value."""
    for name in _attributes(node).keys() - parts.keys() - set(_declared(node)):
        del vars(node)[name]
    setter = types.SimpleNamespace.__setattr__ if isinstance(node, types.SimpleNamespace) else object.__setattr__
    for name, value in parts.items():
        setter(node, name, value)
    return node


def _config_parts(node: Any) -> Any:
    import omegaconf

    return omegaconf.OmegaConf.to_container(node, resolve=False)


def _fill_config(node: Any, parts: Any) -> None:
    """Nested configs keep their identity too."""
    import omegaconf

    own = _config_parts(node)
    with omegaconf.flag_override(node, ["readonly", "struct"], False):
        if isinstance(own, list):
            own, parts = dict(enumerate(own)), dict(enumerate(parts))
        for key in reversed([key for key in own if key not in parts]):
            del node[key]
        for key, value in parts.items():
            if key not in own and omegaconf.OmegaConf.is_list(node):
                node.append(value)
            elif isinstance(value, dict | list) and type(own.get(key)) is type(value):
                _fill_config(node[key], value)
            elif key not in own or repr(own[key]) != repr(value):
                with omegaconf.read_write(node._get_node(key) if key in own else node):
                    node[key] = value


def _construct(cls: Any, parts: Any) -> Any:
    return cls(parts)


def _listed(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _listed(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _bits_parts(bits: Any) -> dict[str, Any]:
    """The seed sequence decides what `spawn` gives."""
    seeds = getattr(bits, "seed_seq", None)
    return {**_listed(bits.state), "seeds": _listed(seeds.state) if type(seeds) is np.random.SeedSequence else None}


def _fill_bits(bits: Any, parts: Any) -> Any:
    bits.state = state = {key: value for key, value in parts.items() if key != "seeds"}
    if parts["seeds"] and isinstance(bits.__getstate__(), tuple):  # since numpy 2
        bits.__setstate__((state, np.random.SeedSequence(**parts["seeds"])))
    return bits


def _new_bits(parts: Any) -> Any:
    return class_named(f"numpy.random:{parts['bit_generator']}", np.random.BitGenerator)()


def _generator(parts: Callable[[Any], Any], fill: Callable[[Any, Any], Any], blank: Callable[..., Any]) -> Container:
    def make(cls: Any, state: Any) -> Any:
        fill(node := blank(cls, state), state)
        return node

    return Container(parts, fill, make, opaque=True)


_MAPPING = Container(_same, _fill_mapping, _make_mapping)
_COLLECTION = Container(_same, _fill_collection, _construct)
_IMMUTABLE = Container(_same, None, lambda cls, parts: cls(parts) if cls is frozenset else parts)
_ATTRIBUTES = Container(_attributes, _fill_attributes, lambda cls, parts: _fill_attributes(cls.__new__(cls), parts))
_CONFIG = Container(_config_parts, _fill_config, _construct, opaque=True)
_NAMED_TUPLE = Container(tuple, None, tuple.__new__)
_BY_BASE: dict[type, Container] = {
    enum.Enum: Container(lambda node: node.value, None, _construct, opaque=True),
    MutableMapping: _MAPPING,
    Mapping: _IMMUTABLE,
    types.SimpleNamespace: _ATTRIBUTES,
    argparse.Namespace: _ATTRIBUTES,
    torch.Generator: _generator(
        lambda node: {"device": node.device.type, "state": node.get_state().numpy().tobytes()},
        lambda node, parts: node.set_state(torch.frombuffer(bytearray(parts["state"]), dtype=torch.uint8)),
        lambda cls, parts: torch.Generator(parts["device"]),
    ),
    random.Random: _generator(
        lambda node: node.getstate(), lambda node, parts: node.setstate(parts), lambda cls, parts: cls.__new__(cls)
    ),
    np.random.Generator: _generator(
        lambda node: _bits_parts(node.bit_generator),
        lambda node, parts: _fill_bits(node.bit_generator, parts),
        lambda cls, parts: np.random.Generator(_new_bits(parts)),
    ),
    np.random.BitGenerator: _generator(_bits_parts, _fill_bits, lambda cls, parts: _new_bits(parts)),
    np.random.RandomState: _generator(
        lambda node: _listed(node.get_state(legacy=False)),
        lambda node, parts: node.set_state(parts),
        lambda cls, parts: np.random.RandomState(_new_bits(parts)),
    ),
}


@functools.lru_cache(256)
def container_of(cls: type) -> Container | None:
    if cls in (list, deque, set):
        return _COLLECTION
    if cls in (tuple, frozenset, type(os.environ)):  # a load must not bring back an earlier process's variables
        return _IMMUTABLE
    if issubclass(cls, random.SystemRandom):
        return None
    if cls.__module__.startswith("omegaconf.") and cls.__name__ in ("DictConfig", "ListConfig"):
        return _CONFIG
    if found := next((found for base, found in _BY_BASE.items() if issubclass(cls, base)), None):
        return found
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _NAMED_TUPLE
    return _ATTRIBUTES if dataclasses.is_dataclass(cls) else None


def children(node: Any) -> Mapping[Any, Any]:
    """The parts that may be or hold objects, by key or position."""
    if (container := container_of(node.__class__)) is None or container.opaque or isinstance(node, set | frozenset):
        return {}
    parts = container.parts(node)
    return parts if isinstance(parts, Mapping) else dict(enumerate(parts))


class Visits:
    """Ends a search through containers that refer back to each other. Any other is entered wherever it stands."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}
        self._cycles = 0

    def enter(self, node: Any, below: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
        """The items of `below`, which are the node's children."""
        if id(node) in self._seen:
            self._cycles += 1
            return
        self._seen[id(node)], cycles = node, self._cycles
        yield from below.items()
        if cycles == self._cycles:
            del self._seen[id(node)]


def options(node: Any) -> dict[Any, Any]:
    """The attributes of a namespace or a dataclass, or the keys of a config, each with those nested in it."""

    def keys(parts: Any) -> dict[Any, Any]:
        return {key: keys(value) for key, value in parts.items()} if isinstance(parts, dict) else {}

    if (container := container_of(node.__class__)) is _ATTRIBUTES:
        return {name: {} for name in _attributes(node)}
    return keys(_config_parts(node)) if container is _CONFIG else {}


def with_own_options(node: Any, parts: Any) -> Any:
    """The parts, and those of the node's `options` that they lack."""

    def merged(own: Any, new: Any) -> Any:
        if not (isinstance(own, dict) and isinstance(new, dict)):
            return new
        return own | {key: merged(own.get(key), value) for key, value in new.items()}

    if (container := container_of(node.__class__)) is _ATTRIBUTES:
        return _attributes(node) | parts
    return merged(_config_parts(node), parts) if container is _CONFIG else parts


def class_name(node: Any) -> str:
    """For a defaultdict, that of its factory follows."""
    factory = getattr(node.default_factory, "__name__", "") if isinstance(node, defaultdict) else ""
    return f"{type(node).__module__}:{type(node).__qualname__} {factory}".rstrip()


def class_named(name: str, base: type = object) -> Any:
    """Among the classes that the script has defined or imported. A checkpoint cannot have a module imported."""
    module, _, qualname = name.partition(" ")[0].partition(":")
    found = getattr(sys.modules.get(module), "__dict__", {}).get(qualname)
    if isinstance(found, type) and issubclass(found, base):
        return found
    found, seen, pending = None, {id(base)}, [base]  # it may have been defined in a function or a class
    for cls in pending:
        if cls.__qualname__ == qualname and cls.__module__ == module:
            found = cls
        subclasses: list[type] = type.__subclasses__(cls)
        pending += (new := [below for below in subclasses if id(below) not in seen])
        seen.update(map(id, new))
    if found is None:
        raise StateError(f"the class {qualname} of {module} is needed; import or define it before the load")
    return found


def make(cls: type, name: str, parts: Any) -> Any:
    if (container := container_of(cls)) is None:
        raise StateError(f"the class {name} is no longer a dataclass or a container")
    node = container.make(cls, parts)
    if isinstance(node, defaultdict):
        node.default_factory = node.default_factory or _FACTORIES.get(name.partition(" ")[2])
    return node
