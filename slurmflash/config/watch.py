"""The `hang.*` and `straggler.*` settings."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Hang:
    """Hang detection."""


@dataclass(kw_only=True)
class Straggler:
    """Straggler votes."""
