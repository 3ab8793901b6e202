"""Follows slurmflash/agent/agent.py and rendezvous/driver.py, with events in place of threads and processes."""

import dataclasses
import math

from slurmflash.errors import Status, StoreError
from slurmflash.rendezvous.core import Local, Participant
from slurmflash.rendezvous.records import Failure, Outcome, Phase
from slurmflash.rendezvous.requests import Call, Clock, Ping, Ring, Try

SAVE_S, PING_S, LINGER_S = 2.0, 0.5, 5.0
NO_REPLY = StoreError("no reply")


class Process:
    """Carries out the requests of one generator at a time. Any other event may come between two of them."""

    name = "command"

    def __init__(self, world, skew=0.0):
        self.world = world
        self.skew = skew
        self.alive = True
        self.frozen_until = self.cut_until = self.storeless_until = self.proposes_at = 0.0
        self.requests = 0
        self.steps = None

    def run(self, steps):
        self.steps = steps
        self._advance(None)

    def done(self):
        pass

    def later(self, delay, action, *arguments):
        self.world.at(self.world.now + delay, self._if_running, action, arguments)

    def _if_running(self, action, arguments):
        if self.alive and self.world.now < self.frozen_until:
            self.world.at(self.frozen_until, self._if_running, action, arguments)
        elif self.alive:
            action(*arguments)

    def _advance(self, answer):
        world = self.world
        try:
            request = self.steps.throw(answer) if isinstance(answer, StoreError) else self.steps.send(answer)
            while True:
                kind, answer = type(request), None
                if kind is Clock:
                    answer = world.now + self.skew
                elif kind is Try:
                    return self._send(request.calls, request.patience, self._advance)
                elif kind is Call:
                    return self._send([request], None, lambda results: self._advance(*results))
                elif kind is Ping:
                    answer = world.ping(self, request.member)
                    return self.later(PING_S if answer is None else 0.001, self._advance, answer)
                elif kind is Ring:
                    world.ring(self, request.members)
                else:
                    world.warn(self, request.text)
                request = self.steps.send(answer)
        except StopIteration:
            self.steps = None
            self.done()

    def _send(self, calls, patience, reply):
        """`reply` gets the results once: when they come, or when the patience is used up."""
        world, replied = self.world, []
        deadline = world.now + (patience or math.inf)

        def reply_once(results):
            if not replied:
                replied.append(True)
                reply(results)

        def wait(delay, known, action, *arguments):
            if world.now <= deadline < world.now + delay:
                world.fired["request given up"] += 1
                self.later(deadline - world.now, reply_once, known)
            self.later(delay, action, *arguments)

        def arrive():
            if world.now < (until := max(world.away_until, self.cut_until, self.storeless_until)):
                world.fired["request in an outage"] += 1
                if world.hangs:  # as on NFS, each client comes back in its own time, and its request then takes effect
                    return wait(until - world.now + world.random.random() * 2, unanswered, arrive)
                return reply_once([StoreError("the store is away")] * len(calls))
            if world.now < self.proposes_at and calls[0].method == "create":
                return wait(self.proposes_at - world.now + 1e-6, unanswered, arrive)
            self.requests += len(calls)
            results = [self._serve(call) for call in calls]
            if world.happens("lost reply"):
                return wait(1, unanswered, reply_once, unanswered)
            if world.happens("late reply"):
                return wait(world.random.random(), unanswered, reply_once, results)
            if NO_REPLY in results:
                return wait(max(world.policy.dead_after / 4, 2), results, reply_once, results)
            return reply_once(results)

        unanswered = [NO_REPLY] * len(calls)
        wait(world.latency(), unanswered, arrive)

    def _serve(self, call):
        world = self.world
        if world.happens("refused request"):
            return StoreError("internal error")
        if world.happens("request that times out"):
            if world.random.random() < 0.5:  # it takes effect all the same, at any time until then
                world.at(world.now + world.random.random() * world.policy.dead_after / 4, world.store.call, call)
            return NO_REPLY
        return world.store.call(call, world.lag())


class Agent(Process):
    def __init__(self, world, me, launch, policy, skew):
        super().__init__(world, skew)
        self.me, self.name, self.launch = me, me.name, launch
        self.participant = Participant(me, launch, policy)
        self.local = Local()
        self.state = self.outcome = None
        self.crew = None  # the state in which the workers were started
        self.powered = True
        self.troubled = False  # it has given others a reason to take it for dead
        self.slow_to_end = 0.0
        self.seals = []
        self._started = self._readying = -1
        self._serial = self._alarm = 0
        self._woken = False

    def wake(self, alarm=None):
        if alarm not in (None, self._alarm):
            return
        self._woken = self.steps is not None
        if not self._woken:
            self.run(self.participant.round(self.local))

    def done(self):
        self._alarm += 1
        self._step()
        delay = 0 if self._woken else max(0, self.participant.wake_at - self.skew - self.world.now)
        self.later(delay + 1e-6, self.wake, self._alarm)

    def note(self, **facts):
        if any(getattr(self.local, name) != value for name, value in facts.items()):
            self.local = dataclasses.replace(self.local, **facts)
            self.later(0, self.wake)

    def fail(self, summary, *, secondary=False, generation=None):
        crew, local = self.crew, self.local
        if not crew or local.failure or local.finished == crew.generation or generation not in (None, crew.generation):
            return False
        when, rank = self.world.now + self.skew, crew.rank(self.me)
        self.note(
            failure=Failure(
                generation=crew.generation, node=self.name, rank=rank, time=when, summary=summary, secondary=secondary
            )
        )
        self.world.echo(crew)
        return True

    def leave(self):
        self.troubled = True
        self.note(leaving=True)
        self.later(LINGER_S, self._linger)

    def exit(self, outcome=None):
        self.alive, self.outcome, self.troubled = False, outcome, True
        if self.crew and self.powered:
            self.world.echo(self.crew)
        self.crew = None
        if outcome:
            self.world.exited(self)

    def _linger(self):
        if self.crew or (self.state and (self.state.phase is Phase.SAVING or self.state.outcome)):
            self.later(LINGER_S, self._linger)
        else:
            self.exit(Outcome(status=Status.STOPPED, text="leaves"))

    def _step(self):
        participant = self.participant
        if participant.verdict:
            return self.exit(participant.verdict)
        if (state := participant.state) and state is not self.state:
            self._adopt(state)
        if state and state.training and participant.all_finished == state.generation:
            self.note(accepted=state.generation)
        return None

    def _adopt(self, state):
        previous, self.state = self.state, state
        self.world.adopted(self, state)
        if state.phase is Phase.CLOSED:
            return self.exit(state.outcome)
        if state.phase is Phase.FORMING:
            return self.later(0.05 + self.slow_to_end if self.crew else 0, self._get_ready, state)
        if self.crew and self.crew.generation != state.generation:
            self._dismiss()
        rank = state.rank(self.me)
        if state.phase is Phase.SAVING:
            if rank == 0 and (previous is None or previous.generation != state.generation):
                self.later(0.3, self._flush, state)
        elif rank is not None and self._started != state.generation and not self.local.leaving:
            self._started, self.crew, self._serial = state.generation, state, 0
            self.note(failure=None)
            self.later(SAVE_S, self._save, state)
        elif state.phase is Phase.PAUSING and self.local.finished == state.generation:
            self.note(parked=state.generation)
        return None

    def _get_ready(self, state):
        if state is self.state:
            self._dismiss()
            self.note(ready=state.seq, master_port=1, checkpoints=bool(self.seals))

    def _dismiss(self):
        crew, self.crew = self.crew, None
        if crew:
            self.world.echo(crew)

    def _flush(self, state):
        self.world.commit(state)
        self.note(saved=state.generation)

    def _save(self, crew):
        """Workers may run a few saves ahead of each other, so that memory holds snapshots that are not whole."""
        if self.crew is not crew or self.local.failure:
            return
        self._serial += self.world.save(self, crew, self._serial + 1)
        if self.state.phase is Phase.PAUSING:
            self.note(parked=crew.generation)
        elif self.world.work_is_done:
            self.note(finished=crew.generation)
        else:
            self.later(SAVE_S, self._save, crew)
