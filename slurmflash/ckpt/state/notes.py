"""What a rank's index says about its state, beside the tree. Checkpoints from before these notes have none."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, TypedDict

import torch
import xxhash
from torch import nn

from slurmflash.ckpt.state.objects import find


class Notes(TypedDict, total=False):
    """The keys of the dicts are dotted paths."""

    objects: dict[str, Literal["module", "optimizer", "own"]]  # "own": stored as its `state_dict` gave it
    classes: dict[str, str]  # of containers that are not built in
    same: dict[str, str]  # for a container that stands in several places, the first of those
    views: dict[str, list[Any]]  # for a tensor that shares memory: the first that has it; its bytes, offset, strides
    converted: dict[str, list[str]]  # the fields that an optimizer's `state_dict` gives in another dtype than it has
    start: list[str]  # see `Start`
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
    """

    def __init__(self, state: Mapping[Any, Any], skip: Collection[str]) -> None:
        self.state = state
        found = [(str(key), "") for key in state]
        found += [
            (path, _outline(node)) for path, node in find(state, (torch.Tensor, nn.Module, torch.optim.Optimizer))
        ]
        below = tuple(f"{key}." for key in skip)
        kept = [entry for entry in found if not f"{entry[0]}.".startswith(below)] if skip else found
        self.fingerprints = [xxhash.xxh3_64_hexdigest(ascii(sorted(each)).encode()) for each in (found, kept)]


def _outline(node: Any) -> str:
    if isinstance(node, nn.Module):
        return str([_outline(buffer) for buffer in [*node.parameters(), *node.buffers()]])
    if isinstance(node, torch.Tensor):
        return "lazy" if nn.parameter.is_lazy(node) or node.is_nested else f"{node.dtype} {node.shape}"
    return str([len(group["params"]) for group in getattr(node, "param_groups", ())])
