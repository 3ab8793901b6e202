"""Which of some like devices are slow. Pure.

A device is cleared by any one round in which it comes within the square root of the ratio of the others, so a
passing disturbance condemns nobody. One that is never cleared is judged by the mean of all rounds, which has
less noise than any of them.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

K = TypeVar("K", bound=Hashable)
MEASUREMENTS = 3


def lags(speeds: Mapping[K, float]) -> dict[K, float]:
    """For each, how many times as fast the median of the others is. Of two medians, the faster counts."""
    if len(speeds) < 2:
        return dict.fromkeys(speeds, 1.0)
    ordered, middle = sorted(speeds.values()), (len(speeds) - 1) // 2
    low, high = ordered[middle], ordered[middle + 1]
    return {key: (high if speed <= low else low) / speed for key, speed in speeds.items()}


def suspects(rounds: Sequence[Mapping[K, float]], ratio: float) -> set[K]:
    near = math.sqrt(ratio)
    cleared = {key for speeds in rounds for key, lag in lags(speeds).items() if lag <= near}
    return {key for speeds in rounds for key in speeds} - cleared


def slow(rounds: Sequence[Mapping[K, float]], ratio: float) -> dict[K, float]:
    """The slow devices, and by what factor. Only those that were measured in all of enough rounds count."""
    if len(rounds) < MEASUREMENTS or not (doubted := suspects(rounds, ratio)):
        return {}
    always = set(rounds[0]).intersection(*rounds[1:])
    means = {key: math.prod(speeds[key] for speeds in rounds) ** (1 / len(rounds)) for key in always}
    return {key: lag for key, lag in lags(means).items() if key in doubted and lag > ratio}


def best(rounds: Sequence[Mapping[K, float]]) -> dict[K, float]:
    found: dict[K, float] = {}
    for speeds in rounds:
        for key, speed in speeds.items():
            found[key] = max(speed, found.get(key, 0))
    return found
