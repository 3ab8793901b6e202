"""Frameworks have no interface for another storage, so some of their functions are replaced for a while."""

import contextlib
from collections.abc import Iterator
from typing import Any

_UNSET = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = vars(owner).get(name, _UNSET)
    setattr(owner, name, value)
    try:
        yield
    finally:
        delattr(owner, name) if before is _UNSET else setattr(owner, name, before)


@contextlib.contextmanager
def replaced(owner: Any, **stand_ins: Any) -> Iterator[None]:
    """Several at once."""
    with contextlib.ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patched(owner, name, stand_in))
        yield
