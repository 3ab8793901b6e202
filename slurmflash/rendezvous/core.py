"""One agent's part in the rendezvous: observations and a time go in, requests come out.

Rules of this module:

- It touches no file, socket, thread or clock, so that tests/simulation can run it unchanged.
- A round may be cut short at any `yield`. So it notes that something was written only afterwards, and
  writing it twice does no harm.
- It obeys the newest record of the log, whoever wrote it, and never its own proposal.
- At rest it makes the same few requests per tick, however many nodes there are. Only the agents whose
  turn has come list the marks.
"""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from slurmflash.errors import DamagedError, NewerFormatError, Status, StoreError
from slurmflash.rendezvous import rules
from slurmflash.rendezvous.liveness import Silence
from slurmflash.rendezvous.log import Log, sweep
from slurmflash.rendezvous.records import (
    BEATS,
    MARKS,
    Cause,
    Failure,
    Join,
    Launch,
    Mark,
    Member,
    Outcome,
    Phase,
    Policy,
    State,
    mark_key,
)
from slurmflash.rendezvous.requests import Call, Clock, Each, Ping, Ring, Steps
from slurmflash.store.records import decode, encode

_LISTING_S_PER_NAME = 0.0005  # spaces out the listings of a large job
_JOINS_PER_ROUND = 512


@dataclass(frozen=True, kw_only=True)
class Wish:
    """A node's reason to end a generation. With `now` and an `outcome`, it holds in any generation and phase."""

    generation: int
    cause: Cause  # of kind "failure", with a `Failure`, it uses up a restart
    now: bool = False  # else at the next save
    outcome: Outcome | None = None  # ends the launch too
    barred: Mapping[str, str] = field(default_factory=dict)  # names not to train on again, and why


@dataclass(frozen=True)
class Local:
    """What the agent knows of its own node. Each number names the state that a fact is about."""

    ready: int = -1  # in this forming state, no worker is left
    master_port: int = 0
    failure: Failure | None = None
    step: int | None = None
    checkpoints: bool = False
    finished: int = -1
    accepted: int = -1  # all workers of the job have finished, and that is the end of its work
    parked: int = -1  # in this generation, the workers may be ended
    saved: int = -1  # in this generation, memory has been persisted...
    save_error: str = ""  # ...or not
    wish: Wish | None = None
    leaving: bool = False  # go on without this node


@dataclass
class _Notes:
    """What this agent has done and seen in the current state."""

    seq: int = -1
    since: float = 0.0
    written: dict[str, Join | None] = field(default_factory=dict)
    joins: dict[str, Join] = field(default_factory=dict)
    last_join: float = 0.0
    waiting: list[str] | None = None
    turn: int | None = None
    next_listing: float = 0.0


class Participant:
    def __init__(self, me: Member, launch: Launch, policy: Policy) -> None:
        self.me = me
        self.state: State | None = None  # the newest of our launch, once we are admitted
        self.verdict: Outcome | None = None  # set if we cannot take part
        self.away: tuple[float, str] | None = None  # since when the store fails, and how
        self.all_finished = -1  # a generation whose workers have all exited with 0
        self.wake_at = 0.0
        self._launch = launch
        self._policy = policy
        self._log = Log()
        self._silence = Silence(policy.dead_after)
        self._notes = _Notes()
        self._beats = 0
        self._next_beat = float("-inf")
        self._rivals: list[Member] = []
        self._refuted: set[str] = set()
        self._pruned = -1
        self._litter: list[Call] = []

    def round(self, local: Local) -> Steps[None]:
        """Run it at `wake_at`, when `local` changes, and when another agent rings."""
        now = yield Clock()
        try:
            yield from self._round(local, now)
        except StoreError as error:
            self._silence.forget()
            self.away = (self.away[0] if self.away else now, str(error))
            self._next_beat = self.wake_at = now + self._policy.tick
        except NewerFormatError as error:
            self.verdict = Outcome(status=Status.USAGE, text=str(error))
        else:
            self.away = None

    def _round(self, local: Local, now: float) -> Steps[None]:
        ticked = now >= self._next_beat
        if ticked:
            yield from self._beat(now)
        self.wake_at = self._next_beat
        newest = yield from self._log.look()
        proposal = yield from self._admit(newest)
        if proposal is None and self.state and self.state == newest and not self.verdict:
            if self._notes.seq != self.state.seq:
                self._notes = _Notes(seq=self.state.seq, since=now, last_join=now)
                ticked = False
            proposal = yield from self._decide(self.state, local, now)
            if ticked and proposal is None:
                yield from self._prune(self.state)
        if proposal:
            yield from self._log.append(proposal, self.me)
            if self._log.newest != newest:
                self.wake_at = now

    def _beat(self, now: float) -> Steps[None]:
        self._beats += 1
        self._next_beat = now + self._policy.tick
        yield Call("stamp", f"{BEATS}/{self.me.id}", b"%020d\n" % self._beats)
        watched = [member.id for member in self._watched() if member != self.me]
        began = yield Clock()
        beats = yield Each([Call("get", f"{BEATS}/{agent}") for agent in watched])
        self._silence.observe(dict(zip(watched, beats, strict=True)), began, (yield Clock()))

    def _watched(self) -> list[Member]:
        if self.state is None:
            return self._rivals
        ring = self.state.members
        place = ring.index(self.me) if self.me in ring else zlib.crc32(self.me.id.encode())
        return self._silence.neighbours(ring, place)

    def _admit(self, newest: State | None) -> Steps[State | None]:
        """Adopts the newest state if it is our launch's and we may take part. Else it may propose one."""
        ours = newest is not None and newest.launch.id == self._launch.id
        if newest and self.state:
            twins = {m.id for m in newest.members if m.name == self.me.name and m != self.me}
            if not ours:
                self._refuse(Status.FAILED, f"{newest.launch.owner} has taken over this run")
                return None
            # Another agent has our name and a seat: as at the start, we stay only if it is dead.
            self.state = newest if twins <= self._refuted else None
            if self.state:
                return None
        if newest is None or (newest.phase is Phase.CLOSED and (not ours or self._launch.reusable)):
            return rules.begin(newest, self._launch, self._policy)
        if newest.launch.series == self._launch.series and newest.launch.turn < self._launch.turn:
            return rules.begin(newest, self._launch, self._policy)

        known = {*newest.members, *newest.spares, *filter(None, [newest.by])} - {self.me}
        others = sorted(known, key=lambda member: member.id)
        for member in others:  # only our own host's word that a port is closed can be trusted
            if member.host == self.me.host and member.id not in self._refuted:
                if (yield Ping(member)) is False:
                    self._refuted.add(member.id)
        alive = [member for member in others if member.id not in self._refuted]
        self._rivals = [m for m in alive if not ours or (m.name == self.me.name and newest.phase != Phase.CLOSED)]
        if heard := next((m for m in self._rivals if m.id in self._silence.heard), None):
            owner = f"run.dir is in use by {newest.launch.owner}, whose agent on {heard.name} is alive"
            self._refuse(Status.USAGE, _name_taken(heard) if ours else f"{owner}; stop it, or use another")
        elif any(member.id not in self._silence.dead for member in self._rivals):
            text = f"run.dir was left open by {newest.launch.owner}; listening for its heartbeats"
            yield from self._log.notice(f"{text} for {self._policy.dead_after:g} s (rdzv.dead_after)")
        elif not ours or (self._launch.reusable and others and not alive and newest.by != self.me):
            return rules.begin(newest, self._launch, self._policy)
        else:
            self._refuted.update(member.id for member in self._rivals)
            self.state = newest
        return None

    def _refuse(self, status: Status, text: str) -> None:
        self.verdict = Outcome(status=status, text=text)

    def _decide(self, state: State, local: Local, now: float) -> Steps[State | None]:
        if state.phase is Phase.CLOSED:
            return None
        if local.wish and (proposal := _grant(state, local.wish)):
            return proposal
        if state.phase is Phase.FORMING:
            return (yield from self._form(state, local, now))
        if dead := (yield from self._dead(state)):
            names = tuple(member.name for member in dead)
            cause = Cause(kind="lost", text=f"lost {', '.join(names)}", nodes=names)
            return rules.regroup(state, cause, gone=[member.id for member in dead])
        if state.phase is Phase.SAVING:
            return rules.after_saving(state, local.save_error) if local.saved == state.generation else None
        if self.me in state.members:
            return (yield from self._train(state, local, now))
        return (yield from self._stand_by(state, local, now))

    def _dead(self, state: State) -> Steps[list[Member]]:
        dead = [member for member in state.members if member.name == self.me.name and member != self.me]
        silent = [member for member in state.members if member.id in self._silence.dead]
        for member in silent:
            # One that answers has only lost the store. It keeps training, and so do we.
            if not dead and (yield Ping(member)):
                self._silence.excuse(member.id)
            elif member not in dead:
                dead.append(member)
        return dead

    def _train(self, state: State, local: Local, now: float) -> Steps[State | None]:
        if local.leaving:
            return rules.regroup(state, self._leave())
        if (failure := local.failure) and failure.generation == state.generation:
            return rules.regroup(state, Cause(kind="failure", text=str(failure), failure=failure))
        if state.phase is Phase.PAUSING and local.parked == state.generation:
            return rules.regroup(state, state.cause)
        if local.finished == state.generation:
            if local.accepted == state.generation:
                return rules.finish(state)
            yield from self._mark(state, state.generation, self.me.id, Mark.DONE)
            marks = yield from self._list_in_turn(state, state.generation, now)
            if marks and all(member.id in marks[Mark.DONE] for member in state.members):
                self.all_finished = state.generation
        return None

    def _stand_by(self, state: State, local: Local, now: float) -> Steps[State | None]:
        if local.leaving or self.me.name in state.barred:
            return None
        yield from self._mark(state, state.generation, self.me.id, Mark.WAITING)
        size = len(state.members)
        if state.phase is not Phase.RUNNING or size >= state.target:
            return None
        if marks := (yield from self._list_in_turn(state, state.generation, now)):
            names = sorted({agent.rpartition("@")[0] for agent in marks[Mark.WAITING]} - {*state.seats})
            if rules.size_for(state, size + len(names)) > size:
                return rules.pause(state, Cause(kind="resize", text=f"{', '.join(names)} arrived"))
        return None

    def _form(self, state: State, local: Local, now: float) -> Steps[State | None]:
        if local.ready != state.seq:
            return None
        notes = self._notes
        joined = notes.written.get(mark_key(state.seq, self.me.id, Mark.JOIN))
        if joined and local.leaving and not joined.leaving:  # a join is read once, so start over
            return rules.regroup(state, state.cause)
        join = Join(
            member=self.me,
            master_port=local.master_port,
            failure=local.failure,
            step=local.step,
            checkpoints=local.checkpoints,
            leaving=local.leaving,
        )
        yield from self._mark(state, state.seq, self.me.id, Mark.JOIN, join)
        for agent in sorted(self._silence.dead - {*state.gone}):
            yield from self._mark(state, state.seq, agent, Mark.GONE)
        if (marks := (yield from self._list_in_turn(state, state.seq, now))) is None:
            return None

        unread = sorted(marks[Mark.JOIN] - notes.joins.keys())
        keys = [key for agent in unread if not self._log.passes_over(key := mark_key(state.seq, agent, Mark.JOIN))]
        for key, data in zip(keys, (yield Each([Call("get", key) for key in keys[:_JOINS_PER_ROUND]]))):  # noqa: B905
            try:
                join = decode(Join, data, key)
                notes.joins[join.member.id], notes.last_join = join, now
            except DamagedError as error:
                if data is not None:
                    yield from self._log.pass_over(key, str(error))
                    return rules.regroup(state, state.cause)  # everyone joins again, in a clean folder
        if len(keys) > _JOINS_PER_ROUND:
            notes.next_listing = self.wake_at = now
            return None
        if notes.waiting is None:
            earlier = (yield from self._marks(state.generation)) if state.seats else {Mark.WAITING: set()}
            notes.waiting = sorted(earlier[Mark.WAITING])
        roll = rules.Roll(notes.joins, marks[Mark.GONE], notes.waiting, now - notes.since, now - notes.last_join)
        return rules.conclude(state, roll)

    def _leave(self) -> Cause:
        return Cause(kind="resize", text=f"{self.me.name} was told to stop", nodes=(self.me.name,))

    def _mark(self, state: State, seq: int, agent: str, mark: Mark, join: Join | None = None) -> Steps[None]:
        key = mark_key(seq, agent, mark)
        if key not in self._notes.written:
            yield Call("put", key, encode(join)) if join else Call("stamp", key, b"\n")
            self._notes.written[key] = join
            if mark is not Mark.WAITING:
                yield Ring([member for member in self._proposers(state)[:1] if member != self.me])

    def _proposers(self, state: State) -> list[Member]:
        absent = {*state.gone, *self._silence.dead}
        known = state.members or tuple(filter(None, [state.by]))
        return [member for member in known if member.id not in absent]

    def _list_in_turn(self, state: State, seq: int, now: float) -> Steps[dict[Mark, set[str]] | None]:
        """The marks, if our turn has come. Each agent's comes one tick after that of the one before it."""
        notes = self._notes
        if notes.turn is None or self._silence.dead:
            names = [member.name for member in self._proposers(state)]
            if state.training and self.me not in state.members:
                names = [member.name for member in state.spares]
            elif not state.members:
                names += state.policy.expected
            # Agents that nobody knows of yet cannot be ordered, and share the next few turns.
            unknown = min(len(names), 3) + zlib.crc32(self.me.name.encode()) % (1 + state.target // 16)
            notes.turn = names.index(self.me.name) if self.me.name in names else unknown
        due = max(notes.since + notes.turn * self._policy.tick, notes.next_listing)
        if now < due:
            self.wake_at = min(self.wake_at, due)
            return None
        marks = yield from self._marks(seq)
        notes.next_listing = now + _LISTING_S_PER_NAME * sum(map(len, marks.values()))
        return marks

    def _marks(self, seq: int) -> Steps[dict[Mark, set[str]]]:
        marks: dict[Mark, set[str]] = {mark: set() for mark in Mark}
        for name in (yield Call("list", f"{MARKS}/{seq}")):
            agent, _, mark = name.rpartition(".")
            if "@" in agent and mark in marks:
                marks[Mark(mark)].add(agent)
            else:
                key = f"{MARKS}/{seq}/{name}"
                yield from self._log.pass_over(key, f"{key} is not a slurmflash record")
        return marks

    def _prune(self, state: State) -> Steps[None]:
        if state.training and state.members[0] == self.me:
            if self._pruned != state.generation:
                self._litter = yield from self._log.litter(state)
                self._pruned = state.generation
            if self._litter:
                yield from sweep(self._litter)


def _grant(state: State, wish: Wish) -> State | None:
    """None if the wish is out of date, or has been met."""
    barred = state.barred | dict(wish.barred)
    current = state.training and wish.generation == state.generation
    ends = wish.outcome is not None and state.outcome is None
    if wish.now and (current or ends or (wish.outcome and state.training)):
        return replace(rules.regroup(state, wish.cause, outcome=wish.outcome), barred=barred)
    if current and not state.outcome and (state.phase is Phase.RUNNING or ends or barred != state.barred):
        return rules.pause(state, wish.cause, outcome=wish.outcome, barred=barred)
    return None


def _name_taken(twin: Member) -> str:
    return f"an agent named {twin.name} is already in this run, on {twin.host} ({twin.address}); set agent.name"
