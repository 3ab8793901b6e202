"""Finds out which tensors differ where replicas have saved different bytes, and has those stored per rank.

A snapshot is right without this: ranks that differ in one tensor each store the whole group that it is in.
This spares later saves the rest of the group, and tells the user.
"""

from collections import defaultdict
from collections.abc import Mapping

from slurmflash.config.ckpt import Ckpt
from slurmflash.snapshot.coordinator.messages import DigestGroups, StorePerRank
from slurmflash.snapshot.coordinator.readers import Readers
from slurmflash.snapshot.coordinator.tasks import Scheduler, Task
from slurmflash.snapshot.format.model import Peer, SessionKey, SnapshotId, entry_of, family_of, name_ranks

_NAMED = 3
_LISTED = 200
Savers = Mapping[str, list[int]]  # for each group, the ranks that saved it


class ReplicaComparison:
    def __init__(self, tasks: Scheduler, settings: Ckpt, key: SessionKey, readers: Readers) -> None:
        self.busy = False
        self._tasks = tasks
        self._settings = settings
        self._key = key
        self._readers = readers
        self._compared: set[frozenset[str]] = set()  # the families of an entry
        self._per_rank: set[str] = set()  # the keys that all nodes have been told of

    def begin(self, history: str, snapshot: SnapshotId, savers: Savers, owner: object) -> None:
        """For a snapshot that all nodes still hold."""
        entries = defaultdict(list)
        for group in savers:
            entries[entry_of(group)].append(group)
        split = {frozenset(map(family_of, groups)): groups for groups in entries.values() if groups[1:]}
        split = {families: groups for families, groups in split.items() if families not in self._compared}
        if split and not self.busy:
            self.busy = True
            self._readers.held.append(snapshot)
            self._tasks.spawn(self._compare(history, snapshot, split, savers), owner)

    def _compare(
        self, history: str, snapshot: SnapshotId, split: dict[frozenset[str], list[str]], savers: Savers
    ) -> Task[None]:
        tasks, url = self._tasks, self._settings.dir
        node_of = {rank: node for node in tasks.world.nodes for rank in node.ranks}
        asked: dict[Peer, list[str]] = defaultdict(list)
        for group in (group for groups in split.values() for group in groups):
            asked[node_of[min(savers[group])]].append(group)
        requests = {node: DigestGroups(url, history, snapshot, groups) for node, groups in asked.items()}
        answers, errors = yield from tasks.call(requests, self._settings.timeout)
        self._readers.release(snapshot)
        if not errors:  # else the next save is compared
            digests = {group: keys for answer in answers.values() for group, keys in answer.items()}
            found: dict[str, set[int]] = defaultdict(set)
            alone = set()  # keys that only one replica has, as in a hand-written ZeRO-1
            for groups in split.values():
                versions = defaultdict(list)
                for group in groups:
                    for key in digests[group].keys() - self._per_rank:
                        versions[key].append((digests[group][key], savers[group]))
                for key, each in versions.items():
                    if ranks := _minority(each):
                        found[key].update(ranks)
                    elif sum(len(ranks) for _, ranks in each) == 1:
                        alone.add(key)
            self._report(snapshot.step, found)
            keys = sorted(alone.union(found))
            _, errors = yield from tasks.ask(dict.fromkeys(node_of.values()), StorePerRank(url, self._key, keys))
            if not errors:
                self._compared.update(split)
                self._per_rank.update(keys)
        self.busy = False

    def _report(self, step: int, found: dict[str, set[int]]) -> None:
        keys, ranks = sorted(found), sorted(set[int]().union(*found.values()))
        named = ", ".join(keys[:_NAMED]) + (f" and {len(keys) - _NAMED} more" if keys[_NAMED:] else "")
        text = (
            f"replicas differ at step {step}: on {name_ranks(ranks)}, {named}. That is saved per rank, and loads at "
            "another size only from a step at which the ranks agree"
        )
        if keys:
            self._tasks.emit("replicas_differ", text, step=step, ranks=ranks, tensors=keys[:_LISTED], count=len(keys))


def _minority(versions: list[tuple[str, list[int]]]) -> list[int]:
    """The ranks that do not have the most common digest. In a tie, the lowest rank's counts as that."""
    by_digest: dict[str, list[int]] = defaultdict(list)
    for digest, ranks in versions:
        by_digest[digest] += ranks
    _, *others = sorted(by_digest.values(), key=lambda ranks: (-len(ranks), min(ranks)))
    return [rank for ranks in others for rank in ranks]
