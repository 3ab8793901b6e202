"""How a setting is declared: its default, its meaning and the rules for its value."""

from dataclasses import field
from typing import Any


def setting(default: Any, doc: str, **rules: Any) -> Any:
    """A field of the schema.

    Rules: `duration=True` admits 90s, 10m and 2h; `least`, `above` and `choices` bound the value;
    `local=True` makes it a whole path on this machine.
    """
    metadata = {"doc": doc, **rules}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


def duration(default: float, doc: str) -> Any:
    return setting(float(default), doc, duration=True, above=0)
