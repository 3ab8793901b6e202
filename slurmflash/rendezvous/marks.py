"""What one agent writes and reads among the marks of one state.

Listing the marks costs a name per node, so agents take turns: usually the first has decided before the
second begins.
"""

import zlib
from collections.abc import Collection

from slurmflash.errors import DamagedError
from slurmflash.rendezvous.log import StateLog
from slurmflash.rendezvous.records import MARKS, Join, Mark, Member, Phase, State, mark_key
from slurmflash.rendezvous.requests import Call, Each, Notify, Steps
from slurmflash.store.base import FOLDER
from slurmflash.store.records import decode, encode

_LISTING_S_PER_NAME = 0.0005  # spaces out the listings of a large job
_JOINS_PER_ROUND = 512  # so that heartbeats are not held up
_PROMPT_TURNS = 3


class Marks:
    def __init__(self, state: State, me: Member, log: StateLog, now: float) -> None:
        self.state = state
        self.since = now
        self.last_join = now
        self.joined: Join | None = None  # our own
        self.joins: dict[str, Join] = {}
        self.unread: list[str] = []  # agents whose joins were listed
        self.found: dict[Mark, set[str]] = {}  # by the last listing
        self.gone: set[str] = set()
        self._me = me
        self._log = log
        self._number = state.seq if state.phase is Phase.FORMING else state.generation
        self._written: set[tuple[str, Mark]] = set()
        self._queued: float | None = None
        self._next_listing = float("-inf")
        self._waiting: list[str] | None = None

    def discount(self, seconds: float) -> None:
        """Time without a store is no time in which others could have answered."""
        self.since += seconds
        self.last_join += seconds
        if self._queued is not None:
            self._queued += seconds

    def write(self, agent: str, mark: Mark, dead: Collection[str], join: Join | None = None) -> Steps[None]:
        if (agent, mark) in self._written:
            return
        key = mark_key(self._number, agent, mark)
        yield Call("put", key, encode(join)) if join else Call("stamp", key, b"\n")
        self._written.add((agent, mark))
        self.joined = join or self.joined
        if mark is not Mark.WAITING:
            yield Notify([member for member in self._first(dead)[:1] if member != self._me])

    def due(self, dead: Collection[str], now: float) -> float:
        """When this agent may next list the marks."""
        if self._queued is None:
            self._queued = now
        return max(self._queued + self._delay(dead), self._next_listing)

    def refresh(self, now: float) -> Steps[None]:
        self.found = yield from self._list(self._number)
        self.unread = sorted(self.found[Mark.JOIN] - self.joins.keys())
        self._next_listing = now + _LISTING_S_PER_NAME * sum(map(len, self.found.values()))

    def read_joins(self, now: float) -> Steps[bool]:
        """Reads some of the unread. False if one is damaged."""
        agents = self.unread[:_JOINS_PER_ROUND]
        keys = [mark_key(self._number, agent, Mark.JOIN) for agent in agents]
        for agent, key, data in zip(agents, keys, (yield Each([Call("get", key) for key in keys])), strict=True):
            if data is None:
                continue
            try:
                join = decode(Join, data, key)
                if join.member.id != agent:
                    raise DamagedError(f"{key} is a copy of the join of {join.member.id}")
            except DamagedError as error:
                yield from self._log.pass_over(key, str(error))
                return False
            self.joins[agent], self.last_join = join, now
        del self.unread[:_JOINS_PER_ROUND]
        return True

    def stood_by(self) -> Steps[list[str]]:
        """The agents that waited to become members during the last generation."""
        if self._waiting is None:
            state = self.state
            self._waiting = (
                sorted((yield from self._list(state.generation))[Mark.WAITING]) if state.last_members else []
            )
        return self._waiting

    def _first(self, dead: Collection[str]) -> list[Member]:
        """Who has the first turns. The record's author is among them, as it outlived whatever it reported."""
        state, first = self.state, []
        for member in state.remaining:
            if member.id not in dead:
                first.append(member)
                if len(first) == _PROMPT_TURNS:
                    break
        if state.phase is Phase.FORMING and state.by and state.by not in first[:1]:
            first.insert(1, state.by)
        return first

    def _delay(self, dead: Collection[str]) -> float:
        state, me, tick = self.state, self._me, self.state.policy.tick
        lot = zlib.crc32(me.name.encode())  # agents that nobody knows of yet cannot be ordered
        rank = state.rank(me)
        if state.training and rank is None:
            if me in state.spares:
                return state.spares.index(me) * tick
            return (min(len(state.spares), _PROMPT_TURNS) + lot % (1 + state.target // 16)) * tick
        if me in (first := self._first(dead)):
            return first.index(me) * tick
        if any(agent not in state.gone for agent in dead):  # those before us may all have died with it
            return _PROMPT_TURNS * tick
        # Ever further apart, so that few are listing even after a long wait.
        turn = max(len(first), 1) + lot % state.target if rank is None else rank + 1
        return min(max(turn, turn**2 / _PROMPT_TURNS) * tick, state.policy.timeout + turn * tick / 16)

    def _list(self, number: int) -> Steps[dict[Mark, set[str]]]:
        marks: dict[Mark, set[str]] = {mark: set() for mark in Mark}
        for name, size in (yield Call("list", f"{MARKS}/{number}")).items():
            agent, _, mark = name.rpartition(".")
            if "@" in agent and mark in marks and size != FOLDER:
                marks[mark].add(agent)
            else:
                yield from self._log.foreign(f"{MARKS}/{number}/{name}")
        return marks
