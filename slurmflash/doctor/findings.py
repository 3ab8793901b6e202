"""What the doctor finds, and how the nodes' findings become one list. Pure."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from slurmflash.store.records import Record

Level = Literal["ok", "note", "warning", "problem"]


class Diagnosis(Struct, frozen=True):
    level: Level
    topic: str
    text: str
    remedy: str = ""
    nodes: tuple[str, ...] = ()


class Result(Record, frozen=True, kw_only=True):
    """One node's part."""

    findings: tuple[Diagnosis, ...]
    won: tuple[int, ...] = ()  # rounds of the race to create, once for each of its threads that won
    unreached: dict[str, str] = {}  # noqa: RUF012 (msgspec copies it). Peers, and the error
    tried: tuple[str, ...] = ()
    write_rate: float = 0  # to ckpt.dir, in bytes a second


def merged(results: dict[str, Result]) -> list[Diagnosis]:
    """Nodes with the same verdict and remedy share a line, which has the first one's figures."""
    groups: dict[tuple[str, str, str], list[tuple[str, Diagnosis]]] = defaultdict(list)
    for name, result in results.items():
        for finding in result.findings:
            groups[finding.topic, finding.level, finding.remedy].append((name, finding))
    return [replace(group[0][1], nodes=tuple(name for name, _ in group)) for group in groups.values()]


def race(results: Iterable[Result], rounds: int) -> Diagnosis:
    won = [number for result in results for number in result.won]
    if bad := sum(won.count(number) != 1 for number in range(rounds)):
        text = f"{bad} of {rounds} races to create a record in run.dir did not have exactly one winner"
        return Diagnosis(
            "problem", "create-once", text, "put run.dir on another file system or server; ckpt.dir may stay"
        )
    return Diagnosis("ok", "create-once", f"each of {rounds} races in run.dir had one winner")


def network(results: dict[str, Result]) -> list[Diagnosis]:
    """A node that nobody reaches is named once, and not all those who tried."""
    callers, failed = defaultdict(list), defaultdict(list)
    for name, result in results.items():
        for peer in result.tried:
            callers[peer].append(name)
        for peer in result.unreached:
            failed[peer].append(name)
    remedy = "open TCP between the nodes, pick another network with agent.interface, or exclude the node"
    isolated = [peer for peer in failed if failed[peer] == callers[peer]]
    found = []
    for peer, names in failed.items():
        if names := names if peer in isolated else [name for name in names if name not in isolated]:
            text = f"{peer} is unreachable from {', '.join(names)}: {results[names[0]].unreached[peer]}"
            found.append(Diagnosis("problem", "network", text, remedy, (peer,)))
    calls = sum(map(len, callers.values()))
    return found or [Diagnosis("ok", "network", f"all {calls} connections among {len(results)} nodes worked")]
