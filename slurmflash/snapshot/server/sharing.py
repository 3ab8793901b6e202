"""Decides which ranks of a node share the copying of replicated state. Pure.

That DDP replicates a model does not prove that every rank passes it to `save`. So the sharers of a group
are the ranks that passed it in their latest call, fixed for each serial by the first rank that asks.
"""

from collections.abc import Collection

Sharers = dict[str, tuple[int, ...]]  # for each group of replicated tensors, the ranks that copy a part of it
_REMEMBERED = 64


class Sharing:
    def __init__(self, savers: Collection[int]) -> None:
        self._savers = savers
        self._latest: dict[int, tuple[int, Collection[str]]] = {}
        self._fixed: dict[int, Sharers] = {}
        self._known: set[str] = set()
        self.broken: set[int] = set()  # serials at which a rank dropped a group that others left to it

    def arrive(self, rank: int, serial: int, groups: Collection[str]) -> None:
        self._latest[rank] = (serial, groups)
        for group, sharers in self._fixed.get(serial, {}).items():
            if rank in sharers and group not in groups:
                self.broken.add(serial)

    def informed(self, serial: int, groups: Collection[str]) -> bool:
        """Whether there is nothing to gain by waiting for the other ranks."""
        arrived = all(self._latest.get(rank, (0, ()))[0] >= serial for rank in self._savers)
        return arrived or self._known.issuperset(groups)

    def sharers(self, rank: int, serial: int, groups: Collection[str]) -> Sharers:
        """A rank that is not among them has come late, and others have done its part."""
        fixed = self._fixed.setdefault(serial, {})
        for group in groups:
            if group not in fixed:
                # A rank that is further on has made this save without counting on us.
                able = [r for r, (latest, held) in self._latest.items() if latest <= serial and group in held]
                fixed[group] = tuple(sorted({rank, *able}))
        self._known.update(groups)
        slowest = min(self._latest.get(saver, (0, ()))[0] for saver in self._savers)
        for old in [old for old in self._fixed if old < slowest] if len(self._fixed) > _REMEMBERED else []:
            del self._fixed[old]
        return {group: fixed[group] for group in groups}
