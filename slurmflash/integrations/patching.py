"""Megatron has no interface for another storage, so some of its functions are replaced for the length of a call."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replaced(module: Any, **stand_ins: Any) -> Iterator[None]:
    originals = {name: getattr(module, name) for name in stand_ins}
    try:
        for name, stand_in in stand_ins.items():
            setattr(module, name, stand_in)
        yield
    finally:
        for name, original in originals.items():
            setattr(module, name, original)
