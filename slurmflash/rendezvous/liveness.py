"""How long each watched agent has been silent, on the observer's own clock."""

from collections.abc import Mapping, Sequence

from slurmflash.rendezvous.records import Member

_LIVE_NEIGHBOURS = 3
_MOST_NEIGHBOURS = 32


class Silence:
    def __init__(self, dead_after: float) -> None:
        self._dead_after = dead_after
        self._last: dict[str, tuple[bytes | None, float]] = {}  # the counter, and since when
        self._observed = 0.0
        self.dead: set[str] = set()
        self.heard: set[str] = set()  # seen to count up twice: once may be a dead agent's last beat, come late
        self._risen: set[str] = set()

    def observe(self, beats: Mapping[str, bytes | None], began: float, ended: float) -> None:
        """Takes counters that were read between two times, after a beat of our own."""
        if ended - self._observed > self._dead_after / 2:
            self.forget()  # we or the store stalled, and the others may have stalled too
        self._observed = ended
        last, self._last = self._last, {}
        for agent, beat in beats.items():
            if agent in last and beat in (None, last[agent][0]):
                self._last[agent] = last[agent]
            else:
                self._last[agent] = (beat, ended)
                if agent in last and (before := last[agent][0]) and beat and beat > before:
                    (self.heard if agent in self._risen else self._risen).add(agent)
        self.heard.intersection_update(beats)
        self._risen.intersection_update(beats)
        self.dead = {agent for agent, (_, since) in self._last.items() if began - since >= self._dead_after}

    def forget(self) -> None:
        self._last.clear()
        self.dead.clear()

    def excuse(self, agent: str) -> None:
        self._last.pop(agent, None)
        self.dead.discard(agent)

    def neighbours(self, ring: Sequence[Member], after: int) -> list[Member]:
        """Whom the agent at a position watches: its successors, up to the third that lives."""
        watched, living = [], 0
        for offset in range(1, min(len(ring), _MOST_NEIGHBOURS) + 1):
            watched.append(member := ring[(after + offset) % len(ring)])
            living += member.id not in self.dead
            if living == _LIVE_NEIGHBOURS:
                break
        return watched
