"""The saved state as one rank sees it: its own tree where it has one, else what all savers agree on."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from slurmflash.ckpt.load.reader import SourceReader, differs
from slurmflash.ckpt.state.composite import KIND
from slurmflash.snapshot.format import index

_ABSENT: Any = object()


class Saved:
    """One place in the trees. Other ranks' indexes are read only when this rank's own has no answer."""

    def __init__(self, path: str, own: Any, others: Callable[[], list[Any]]) -> None:
        self.path = path
        self._own = own
        self._others = others

    @classmethod
    def root(cls, reader: SourceReader) -> "Saved":
        own = _ABSENT if reader.rank is None else reader.index_of(reader.rank)["state"]
        return cls("", own, lambda: [reader.index_of(rank)["state"] for rank in reader.source.about.ranks])

    @cached_property
    def everyones(self) -> list[Any]:
        return self._others()

    @cached_property
    def _everyones_children(self) -> list[dict[Any, Any]]:
        return [index.children(node) or {} for node in self.everyones]

    @cached_property
    def _own_children(self) -> dict[Any, Any]:
        return {} if self._own is _ABSENT else index.children(self._own) or {}

    @property
    def node(self) -> Any:
        """The encoded form, from any one rank."""
        return self.everyones[0] if self._own is _ABSENT else self._own

    @property
    def tag(self) -> str:
        return index.tag_of(self.node)

    def own(self, key: Any) -> Any:
        """This rank's own encoded child, or None."""
        return self._own_children.get(key)

    def has(self, key: Any, *, anyones: bool = True) -> bool:
        """Without `anyones`, other ranks are not asked if this one has a tree here."""
        if key in self._own_children or not (anyones or self._own is _ABSENT):
            return key in self._own_children
        return any(key in below for below in self._everyones_children)

    @property
    def is_composite(self) -> bool:
        """Whether it is a tensor that was stored as a dict of dense ones."""
        return isinstance(self.node, dict) and KIND in self.node

    def child(self, key: Any) -> "Saved":
        def others() -> list[Any]:
            return [below[key] for below in self._everyones_children if key in below]

        return Saved(self.path_of(key), self._own_children.get(key, _ABSENT), others)

    def find(self, key: str) -> "Saved | None":
        """By a dotted key, whose parts may have dots themselves."""
        saved, rest = self, key
        while rest:
            names = [*saved.names(), rest.partition(".")[0], rest]
            fitting = [name for name in names if f"{rest}.".startswith(f"{name}.") and saved.has(name)]
            if not fitting:
                return None
            name = max(fitting, key=lambda name: len(str(name)))
            saved, rest = saved.child(name), rest[len(str(name)) + 1 :]
        return saved

    def path_of(self, key: Any) -> str:
        return f"{self.path}.{key}" if self.path else str(key)

    def names(self) -> list[Any]:
        """This rank's own, or else those of any rank."""
        if self._own is not _ABSENT:
            return list(self._own_children)
        if self.tag not in index.MAPPINGS and len(set(map(len, self._everyones_children))) > 1:
            raise differs(self.path)
        return list({key: None for below in self._everyones_children for key in below})

    def due_names(self) -> list[Any]:
        """Those that this rank must have: its own, or else the ones that every rank saved."""
        if self._own is not _ABSENT:
            return list(self._own_children)
        first, *rest = self._everyones_children
        return [key for key in first if all(key in below for below in rest)]

    def leaf(self) -> Any:
        if self._own is _ABSENT and len(set(map(json.dumps, self.everyones))) > 1:
            raise differs(self.path)
        return self.node
