"""Names each group of replicated or frozen tensors by its bytes, and sees to it that this node has all its files.

Ranks whose tensors are equal come to the same name, and so share the files. A rank whose tensors differ comes to
another, finds the files that it left to its neighbours missing, and copies those too. Nothing is ever taken on trust.
"""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import xxhash

from slurmflash.ckpt import memory
from slurmflash.ckpt.memory import Mappings
from slurmflash.ckpt.save.fingerprints import fingerprints
from slurmflash.ckpt.save.layout import Arrangement, Group
from slurmflash.net.client import Client
from slurmflash.snapshot.coordinator.messages import QUICK_S
from slurmflash.snapshot.server import messages

_SLOW_COPY = 0.5e9  # bytes per second, into a new slot
_CHANGES = 2  # after which a tensor that looks frozen is laid out like any other, as for a moving average


class Changes:
    """Finds the tensors that look frozen, but are not."""

    def __init__(self) -> None:
        self.changing: frozenset[str] = frozenset()
        self._counts: Counter[str] = Counter()
        self._last: dict[str, list[bytes]] = {}

    def note(self, group: Group, found: list[bytes]) -> None:
        before, self._last[group.family] = self._last.get(group.family, found), found
        if before != found:
            self._counts.update({key for key, old, new in zip(group.keys, before, found, strict=True) if old != new})
            self.changing = frozenset(key for key, count in self._counts.items() if count >= _CHANGES)


@dataclass
class GroupCopier:
    """For one save."""

    client: Client
    mappings: Mappings
    changes: Changes
    serial: int
    timeout: float
    names: dict[str, str] = field(default_factory=dict)  # of the groups, by their family
    filled: list[messages.Filled] = field(default_factory=list)

    def complete(
        self,
        groups: Sequence[Group],
        tensors: list[torch.Tensor],
        waiting: contextlib.AbstractContextManager[None],
        *,
        last: bool,
    ) -> None:
        """Call it once this rank's share of the groups is copied. Unless `last`, a further call follows."""
        names, call = self.names, self.client.call
        for group in groups:
            found = fingerprints([tensors[leaf] for leaf in group.leaves])
            names[group.family] = f"{group.family}_{xxhash.xxh3_128_hexdigest(b''.join(found))}"
            if group.frozen:
                self.changes.note(group, found)
        frozen = [part.name(names) for group in groups if group.frozen for part in group.parts]
        here = set(call(messages.KeepFiles(frozen), QUICK_S) if frozen else ())
        groups = [g for g in groups if (g.frozen or g.divided) and not all(p.name(names) in here for p in g.parts)]
        if not groups:
            return
        with waiting:
            missing = {}
            if divided := [group for group in groups if group.divided]:
                # A short wait for a neighbour is cheaper than copying its share.
                patience = min(max(0.1, sum(group.length for group in divided) / _SLOW_COPY), 10)
                shares = {names[group.family]: (len(group.parts), group.share) for group in divided}
                missing = call(messages.ShareGroups(self.serial, shares, patience, last), QUICK_S)
                # If the bytes are still the same, an earlier save has put them in an extra slot, which is still held.
                if lacking := [g.parts[n].name(names) for g in divided for n in missing[names[g.family]]]:
                    here.update(call(messages.KeepFiles(lacking), QUICK_S))
            for group in groups:
                due = [*missing.get(names[group.family], ()), *(group.share if group.frozen else ())]
                if parts := [group.parts[n] for n in due if group.parts[n].name(names) not in here]:
                    self._copy(Arrangement(parts), tensors)

    def _copy(self, arranged: Arrangement, tensors: list[torch.Tensor]) -> None:
        path = self.client.call(messages.LeaseExtraSlot(arranged.size), self.timeout)
        slot, sources = self.mappings[path], arranged.sources(tensors)
        devices = memory.accelerators(sources)
        slot.warm(devices[0] if devices else None)
        arranged.frame(slot)
        memory.copy(arranged.targets(slot), sources, devices)
        self.filled.append(messages.Filled(path, arranged.files(self.names), arranged.offsets))
