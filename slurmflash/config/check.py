"""The `check.*` settings."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class Check:
    """Node checks."""
