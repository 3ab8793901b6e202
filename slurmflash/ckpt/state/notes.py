"""What a rank's index says about its state, beside the tree. Checkpoints from before these notes have none."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Literal, TypedDict

import torch
import xxhash
from torch import nn

from slurmflash.ckpt.state import containers
from slurmflash.ckpt.state.objects import find, name_in, stateful


class Notes(TypedDict, total=False):
    """The keys of the dicts are dotted paths."""

    objects: dict[str, Literal["module", "optimizer", "own"]]  # "own": stored as its `state_dict` gave it
    classes: dict[str, str]  # of containers that are not built in
    same: dict[str, str]  # for a container that stands in several places, the first of those
    views: dict[str, list[Any]]  # for a tensor that shares memory: the first that has it; its bytes, offset, strides
    converted: dict[str, list[str]]  # the fields that an optimizer's `state_dict` gives in another dtype than it has
    start: list[str]  # see `Start`
    options: str  # see `Start`
    rebuilt: bool  # the dict that was saved is not the one that was loaded


def merged(ranks: Iterable[Notes]) -> Notes:
    """The lowest rank's have precedence."""
    notes: Any = {}
    for own in ranks:
        for key, value in own.items():
            notes[key] = value | notes.get(key, {}) if isinstance(value, dict) else notes.get(key, value)
    return notes  # type: ignore[no-any-return]


class Start:
    """Fingerprints of the keys, shapes and dtypes that a state had when it was first given to `load`.

    They tell a state that has changed while it trained from a script that has been changed. If the script starts as
    the one that saved did, every difference from the checkpoint arose in training, and is loaded. Else it is an error.

    The names in namespaces and configs have a fingerprint of their own, `options`, as a new flag is no error.
    """

    def __init__(self, state: Mapping[Any, Any], skip: Collection[str]) -> None:
        self.state = state
        objects = dict(find(state, (torch.Tensor, nn.Module, torch.optim.Optimizer)))
        names = _parameter_names(objects)
        found = [(str(key), "") for key in state] + [(path, _outline(node, names)) for path, node in objects.items()]
        below = tuple(f"{key}." for key in skip)
        kept = [entry for entry in found if not f"{entry[0]}.".startswith(below)] if skip else found
        self.fingerprints = [_fingerprint(found), _fingerprint(kept)]
        self.options = _fingerprint(_option_paths(state, "", containers.Visits()))


def _fingerprint(entries: Iterable[Any]) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(sorted(entries)).encode())


def _option_paths(node: Any, path: str, visits: containers.Visits) -> Iterator[str]:
    pending = [(path, containers.options(node))]
    for above, names in pending:
        pending += [(f"{above}.{name}", nested) for name, nested in names.items()]
    yield from (found for found, _ in pending[1:])
    for key, child in visits.enter(node, containers.children(node)):
        if containers.container_of(child.__class__) and not stateful(child):
            yield from _option_paths(child, f"{path}.{key}", visits)


def _parameter_names(objects: Mapping[str, Any]) -> dict[int, str]:
    """By `id`, and without a call of `state_dict`, which would run the script's hooks."""
    names: dict[int, str] = {}
    for path, node in sorted(objects.items()):
        if isinstance(node, nn.Module):
            names |= {id(parameter): f"{path}.{name_in(node, key)}" for key, parameter in node.named_parameters()}
        else:
            names.setdefault(id(node), path)
    return names


def _outline(node: Any, names: Mapping[int, str]) -> str:
    if isinstance(node, nn.Module):
        return str([_outline(buffer, names) for buffer in [*node.parameters(), *node.buffers()]])
    if isinstance(node, torch.Tensor):
        return "lazy" if nn.parameter.is_lazy(node) or node.is_nested else f"{node.dtype} {node.shape}"
    groups = getattr(node, "param_groups", ())
    return str(sorted(sorted(names.get(id(parameter), "") for parameter in group["params"]) for group in groups))
