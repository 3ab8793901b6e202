"""Tracks which rank of a node copies which file of a replicated group. Pure.

A group's name holds the fingerprint of its bytes, so only ranks that have the same bytes share a group. Each claims
its own share. Files that nobody has claimed go to the first rank that needs them: their rank has other bytes, has
left the group out of its state, or is late.
"""

from collections.abc import Collection, Mapping

Shares = dict[str, tuple[int, list[int]]]  # for each group, its number of files, and those that a rank copies


class Sharing:
    def __init__(self, savers: Collection[int]) -> None:
        self._finished = dict.fromkeys(savers, 0)  # the last serial for which each rank will claim no more
        self._sealed = dict.fromkeys(savers, 0)
        self._claims: dict[int, dict[str, dict[int, list[int]]]] = {}  # by serial, group and rank

    def claim(self, rank: int, serial: int, shares: Shares, *, last: bool) -> None:
        """It replaces what the rank has claimed in an earlier try at that save."""
        for group, (_, files) in shares.items():
            self._claims.setdefault(serial, {}).setdefault(group, {})[rank] = [*files]
        if last:
            self._finished[rank] = serial

    def sealed(self, rank: int, serial: int) -> None:
        self._finished[rank] = self._sealed[rank] = serial
        if self._claims:
            slowest = min(self._sealed.values())
            self._claims = {later: claims for later, claims in self._claims.items() if later > slowest}

    def informed(self, serial: int, shares: Shares) -> bool:
        """Whether there is nothing to gain by waiting for the other ranks."""
        return min(self._finished.values()) >= serial or not any(self._missing(serial, shares).values())

    def claim_rest(self, rank: int, serial: int, shares: Shares) -> dict[str, list[int]]:
        missing = dict(self._missing(serial, shares))
        for group, files in missing.items():
            self._claims[serial][group][rank] += files
        return missing

    def _missing(self, serial: int, shares: Shares) -> Mapping[str, list[int]]:
        claims = self._claims[serial]
        return {g: sorted(set(range(count)).difference(*claims[g].values())) for g, (count, _) in shares.items()}
