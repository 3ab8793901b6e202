"""What each node did, and when. Nodes with the same history share a row, so a thousand stay readable. Pure."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

from slurmflash.rendezvous.rules import natural
from slurmflash.report.history import LaunchHistory
from slurmflash.report.incidents import Incident

_LARGE = 8


@dataclass
class Row:
    nodes: list[str]
    roles: list[tuple[str, float, float]]  # member or spare, from and to
    incidents: list[int]  # their places in the report's list


def rows(launches: list[LaunchHistory], incidents: list[Incident]) -> list[Row]:
    """Large groups come first, and then the nodes with the most incidents."""
    roles: dict[str, list[tuple[str, float, float]]] = defaultdict(list)
    for launch in launches:
        starts = [launch.began, *(attempt.began for attempt in launch.attempts[1:]), launch.ended]
        for attempt, (start, end) in zip(launch.attempts, pairwise(starts), strict=False):
            spares = state.spares if (state := attempt.start) else ()
            for role, names in (("member", attempt.members), ("spare", spares)):
                for name in names:
                    own = roles[name]
                    goes_on = own and own[-1][0] == role and own[-1][2] == start
                    own.append((role, own.pop()[1] if goes_on else start, end))
    blamed = defaultdict(list)
    for place, incident in enumerate(incidents):
        for name in incident.nodes:
            blamed[name].append(place)
    alike = defaultdict(list)
    for name in sorted({*roles, *blamed}, key=natural):
        alike[tuple(roles[name]), tuple(blamed[name])].append(name)
    found = [Row(names, [*history], [*places]) for (history, places), names in alike.items()]
    return sorted(found, key=lambda row: (len(row.nodes) < _LARGE, -len(row.incidents), -len(row.nodes)))
