"""The real `AgentCore` and `Participant`, with drivers that have events in place of threads and processes."""

import math

from slurmflash.agent import messages
from slurmflash.agent.core import AgentCore
from slurmflash.errors import StoreError
from slurmflash.rendezvous.core import Participant, StopRequest
from slurmflash.rendezvous.records import Cause, Failure, Phase
from slurmflash.rendezvous.requests import Call, Clock, Notify, Ping, Try

SAVE_S, PING_S = 2.0, 0.5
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
                elif kind is Notify:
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


class Workers:
    """A node's one worker in one generation."""

    def __init__(self, state):
        self.state, self.generation = state, state.generation
        self.forked, self.running, self.stopping, self.finished = True, True, False, False
        self.failure = None

    def status(self):
        return messages.WorkerStatus(
            generation=self.generation,
            attempt=self.state.attempt,
            rank=0,
            pids={"0": 1} if self.forked else {},
            running=[1] if self.running else [],
            failure=self.failure,
            finished=self.finished,
        )


class Agent(Process):
    def __init__(self, world, me, launch, policy, skew):
        super().__init__(world, skew)
        self.me, self.name, self.launch = me, me.name, launch
        self.participant = Participant(me, launch, policy)
        settings = messages.AgentSettings(
            policy=policy,
            run_dir="run.dir",
            signals_job=world.signals_job,
            park_timeout=world.park_timeout,
            stop_grace=10,
            flush_timeout=40,
        )
        self.core = AgentCore(me, settings)
        self.checkpoints = world.checkpoints.open(self)
        self.state = self.outcome = self.workers = None
        self.local = self.core.local  # as the rendezvous was last told
        self.powered = True
        self.troubled = False  # it has given others a reason to take it for dead
        self.slow_to_end = 0.0
        self.forks = self.may_start = self.may_finish = True
        self.request = None  # of a plugin
        self.warnings = []
        self._signal, self._port, self._flushed = "", 0, (-1, "")
        self._last_round, self._news = world.now + skew, None
        self._alarm, self._step_at, self._woken = 0, math.inf, False

    # What happens to it

    def fail(self, summary, *, secondary=False, generation=None):
        workers = self.workers
        if not (workers and workers.running and generation in (None, workers.generation)):
            return False
        when, rank = self.world.now + self.skew, workers.state.rank(self.me)
        workers.failure = Failure(
            generation=workers.generation, node=self.name, rank=rank, time=when, summary=summary, secondary=secondary
        )
        self._end(workers)
        return True

    def finish(self):
        self.workers.running, self.workers.finished = False, not self.workers.stopping
        self.later(0, self.step)

    def ask(self, request):
        self.request = request
        self.later(0, self.step)

    def notice_edit(self):
        cause = Cause(kind="resize", update=True, text="train.py was edited")
        self.ask(StopRequest(generation=self.state.generation, cause=cause, now=True))

    def leave(self):
        self.troubled, self._signal = True, "SIGTERM"
        self.later(0, self.step)

    def exit(self, outcome=None, *, keep_slots=True):
        self.alive, self.outcome, self.troubled = False, outcome, True
        if self.workers and self.powered:
            self.world.echo(self.workers.state)
        self.workers = None
        self.checkpoints.close(keep_slots=keep_slots)
        if outcome:
            self.world.exited(self)

    # The rendezvous's driver

    def wake(self, alarm=None):
        if alarm not in (None, self._alarm):
            return
        self._woken = self.steps is not None
        if not self._woken:
            self.run(self.participant.round(self.local))

    def done(self):
        participant = self.participant
        self._alarm += 1
        if not participant.away:
            self._last_round = self.world.now + self.skew
        news = participant.state, participant.verdict, participant.away, participant.all_finished
        if news != self._news:
            self._news = news
            self.step()
        if not participant.verdict and not (participant.state and participant.state.phase is Phase.CLOSED):
            delay = 0 if self._woken else max(0, participant.wake_at - self.skew - self.world.now)
            self.later(delay + 1e-6, self.wake, self._alarm)

    # The agent's driver

    def step(self):
        core, now = self.core, self.world.now + self.skew
        for _ in range(10):
            for action in core.step(self._observe(now), now):
                self._carry_out(action)
            if core.wake_at > now or not self.alive:
                break
        else:
            self.world.require(False, f"{self.name} spins")
        if core.local is not self.local:
            self.local = core.local
            self.later(0, self.wake)
        if (when := core.wake_at - self.skew + 1e-6) < self._step_at:
            self._step_at = when
            self.later(when - self.world.now, self._step_on_time, when)

    def _step_on_time(self, when):
        if when == self._step_at:
            self._step_at = math.inf
            self.step()

    def _observe(self, now):
        participant = self.participant
        return messages.Observation(
            state=participant.state,
            verdict=participant.verdict,
            all_finished=participant.all_finished,
            last_round=self._last_round,
            store_error=participant.away[1] if participant.away else "",
            wall_time=now,
            signal=self._signal,
            master_port=self._port,
            workers=self.workers and self.workers.status(),
            checkpoints=self.checkpoints.status(),
            flushed=self._flushed,
            may_start=self.may_start,
            may_finish=self.may_finish,
            requests=(self.request,),
        )

    def _carry_out(self, action):
        world, workers = self.world, self.workers
        match action:
            case messages.AnnounceState(state):
                self.state = state
                world.adopted(self, state)
            case messages.EnterGeneration(state):
                world.require(not workers or workers.generation == state.generation, "old workers run on")
                self.checkpoints.enter(state)
            case messages.ReservePort():
                self._port = 1
            case messages.StartWorkers(state):
                world.require(not workers, "old workers run on")
                self.workers, self._port = Workers(state), 0
                self.workers.forked = self.forks
                self.checkpoints.start_workers()
                self.later(SAVE_S, self._train, self.workers)
            case messages.PauseWorkers():
                self.checkpoints.parking = True
            case messages.StopWorkers() if workers.running and not workers.stopping:
                workers.stopping = True
                self.later(0.05 + self.slow_to_end, self._end, workers)
            case messages.ReleaseWorkers():
                self.workers = None
            case messages.Flush(generation, recorded):
                self.checkpoints.flush(lambda failure: recorded and self._note_flush(generation, failure))
            case messages.EmitEvent("warning", text):
                self.warnings.append(text)
            case messages.Exit(outcome, keep_slots):
                world.require(not workers, "an agent exits while its workers run")
                self.exit(outcome, keep_slots=keep_slots)

    def _note_flush(self, generation, failure):
        self._flushed = max(self._flushed, (generation, failure))
        self.later(0, self.step)

    def _train(self, workers):
        if workers is self.workers and workers.running and workers.forked:
            if self.checkpoints.train(workers.state):
                self.later(SAVE_S, self._train, workers)
            else:
                self.later(0, self.step)

    def _end(self, workers):
        if workers.running:
            workers.running = False
            self.checkpoints.workers_ended(workers.generation)
            self.world.echo(workers.state)
            self.later(0, self.step)
