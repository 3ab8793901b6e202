"""Durations as users write them."""

import re

_UNITS = {"": 1, "ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds(text: str) -> float:
    """Of 90, 90s, 10m or 2h. Raises ValueError."""
    if not (match := re.fullmatch(r"(.*?)\s*(ms|s|m|h|d|)", text)):
        raise ValueError(text)
    return float(match[1]) * _UNITS[match[2]]
