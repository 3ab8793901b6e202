import contextlib
import functools
import heapq
import itertools
import random
from collections import Counter
from unittest import mock

from simulation.agent import Agent, Process
from simulation.saves import ModelledSaves
from simulation.store import SimulatedStore
from slurmflash.errors import SlurmflashError
from slurmflash.rendezvous import log, marks
from slurmflash.rendezvous.records import Launch, Member, Phase, State, Update
from slurmflash.store.records import decode

LAUNCH = Launch(id="7.0", owner="job 7", series="7")
shared_decode = functools.lru_cache(256)(decode)


class Violation(AssertionError):
    pass


@contextlib.contextmanager
def sharing_records():
    """Real agents each decode a record on their own CPU. Here one CPU would do it for all."""
    with mock.patch.object(log, "decode", shared_decode), mock.patch.object(marks, "decode", shared_decode):
        yield


class World:
    def __init__(self, policy, seed=0, *, saves=True):
        self.policy = policy
        self.random = random.Random(seed)
        self.now = 0.0
        self.store = SimulatedStore(lambda: self.now, self._created)
        self.agents = {}  # all lives, by id
        self.head = None  # the newest record
        self.story = []
        self.warnings = set()
        self.fired = Counter()

        self.odds = {}  # of the faults in schedules.NOISE
        self.slowest = 0.02  # of the store's usual answers
        self.away_until = 0.0
        self.hangs = False
        self.work_is_done = False
        self.failures = 0  # of workers, with a cause of their own
        self.forgetful = False  # a record was damaged after it was written, so its news may be lost

        self.signals_job = False
        self.park_timeout = 300

        self.checkpoints = ModelledSaves(self, saves)
        self._events = []
        self._order = itertools.count()
        self._memberships = {}
        self._echoed = set()

    # Time, the network and chance

    def at(self, when, action, *arguments):
        heapq.heappush(self._events, (when, next(self._order), action, arguments))

    def run(self, seconds):
        end, events = self.now + seconds, self._events
        while events and events[0][0] <= end:
            self.now, _, action, arguments = heapq.heappop(events)
            action(*arguments)
        self.now = end

    def until(self, condition, what, timeout, step=1.0):
        deadline = self.now + timeout
        while not condition():
            self.require(self.now < deadline, f"no progress: waited {timeout:g} s for {what}")
            self.run(step)

    def happens(self, what):
        if what in self.odds and self.random.random() < self.odds[what]:
            self.fired[what] += 1
            return True
        return False

    def latency(self):
        return self.slowest * (0.1 + 0.9 * self.random.random())

    def lag(self):
        return self.random.random() if self.happens("stale read") else 0.0

    def ping(self, sender, member):
        agent = self.agents[member.id]
        if self.happens("lost ping") or (not agent.powered and agent.me.host != sender.me.host):
            return None
        if agent.me.host != sender.me.host and self.now < max(sender.cut_until, agent.cut_until):
            return None
        return None if agent.alive and self.now < agent.frozen_until else agent.alive

    def ring(self, sender, members):
        for agent in sorted((self.agents[member.id] for member in members), key=lambda agent: agent.me.port):
            if self.now >= max(sender.cut_until, agent.cut_until) and not self.happens("lost ring"):
                agent.later(0.001, agent.wake)

    def echo(self, state):
        """A worker has ended, and its peers may fail for that reason alone."""
        if "echo" in self.odds and state.generation not in self._echoed:
            self._echoed.add(state.generation)
            for agent in (self.agents[member.id] for member in state.members):
                if self.happens("echo"):
                    fail = functools.partial(
                        agent.fail, "connection reset", secondary=True, generation=state.generation
                    )
                    agent.later(self.random.random() * 0.1, fail)

    # What people and machines do

    def start(self, name, *, launch=LAUNCH, policy=None, host=None, skew=0.0):
        number = len(self.agents)
        incarnation = f"{int((self.now + skew + 10**4) * 1000):09}{number:04}"
        me = Member(name=name, incarnation=incarnation, host=host or name, address=host or name, port=number)
        agent = self.agents[me.id] = Agent(self, me, launch, policy or self.policy, skew)
        agent.later(0, agent.wake)
        return agent

    def living(self):
        return [agent for agent in self.agents.values() if agent.alive]

    def ask(self, change):
        """As `slurmflash scale`, `restart` and `stop` do."""

        def steps():
            records = log.StateLog()
            with contextlib.suppress(SlurmflashError):
                while (state := (yield from records.look())) and not state.outcome:
                    here = {member.name for member in (*state.members, *state.spares)}
                    if (yield from records.append(change(state, here), None)):
                        self.fired["request granted"] += 1
                        return

        Process(self).run(steps())

    # What is seen, and the rules that it must obey

    def tell(self, text):
        self.story.append((self.now, text))

    def require(self, condition, text):
        if not condition:
            story = "\n".join(f"{when:7.2f}  {line}" for when, line in self.story[-60:])
            raise Violation(f"{text}\n{story}\n{self.now:7.2f}  now")

    def warn(self, process, text):
        if text not in self.warnings:
            self.warnings.add(text)
            self.tell(f"warning: {text}")

    def exited(self, agent):
        if not (agent.state and agent.outcome is agent.state.outcome):
            self.tell(f"{agent.name} exits with {agent.outcome.status}: {agent.outcome.text}")

    def adopted(self, agent, state):
        self.require(state.launch.id == agent.launch.id, f"{agent.name} obeys another launch")
        if state.training or state.phase is Phase.SAVING:
            members = self._memberships.setdefault(state.generation, state.members)
            self.require(
                members is state.members or members == state.members,
                f"two memberships in generation {state.generation}",
            )

    def _created(self, key, data):
        state, before = shared_decode(State, data, key), self.head
        if before and state.seq <= before.seq:
            self.fired["pruned number used again"] += 1
            return
        self.head = state
        self.tell(describe(state))
        if state.phase is Phase.RUNNING:
            size, names = len(state.members), {member.name for member in state.members}
            fits = state.policy.least <= size <= state.target and size % state.policy.unit == 0
            self.require(fits and len(names) == size and not names & state.barred.keys(), "a wrong membership")
        if before is None or self.forgetful:
            return
        self.require(state.failures <= self.failures, "a restart was used up with no failure of a worker")
        if state.update and state.launch.id == before.launch.id:
            self.require(state.failures <= before.failures, "an update used up a restart")
        self.require(not (state.training and before.update is Update.FAILED), "code that had failed ran again unasked")
        condemned = set(state.gone)
        if state.launch.id != before.launch.id and before.phase is not Phase.CLOSED:
            condemned |= {member.id for member in before.members}
        elif before.phase is Phase.FORMING and state.phase in (Phase.RUNNING, Phase.SAVING):
            names = {member.name for member in (*state.members, *state.spares)}
            condemned |= {member.id for member in before.members if member.name not in names}
        for agent in condemned:
            self.require(self.agents[agent].troubled, f"{agent} was condemned, though nothing had happened to it")


def describe(state):
    text = f"{state.seq} {state.phase}"
    if state.phase in (Phase.RUNNING, Phase.SAVING):
        text += f" [{' '.join(member.name for member in state.members[:16])}]"
        text += f" spares [{' '.join(member.name for member in state.spares[:16])}]" if state.spares else ""
        text += f" failures={state.failures}" if state.failures else ""
    return f"{text}: {state.outcome.text if state.phase is Phase.CLOSED else state.cause.text}"
