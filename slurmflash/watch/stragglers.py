"""A node's part in straggler votes. Ten times a window, it reads at most four records and writes one.

Each node counts the votes against itself, and asks for its own swap.
"""

import contextlib
import time

from slurmflash.config.watch import Straggler
from slurmflash.errors import DamagedError, NewerFormatError, StoreError
from slurmflash.rendezvous.core import Wish
from slurmflash.rendezvous.driver import standing_by
from slurmflash.rendezvous.records import BEATS, Cause, Phase
from slurmflash.rendezvous.rules import size_for
from slurmflash.store.records import decode, encode
from slurmflash.watch import votes
from slurmflash.watch.post import Post
from slurmflash.watch.records import PACE, SWAPS, Pace, Swap, Timing, Vote

_ROUNDS_PER_WINDOW = 10
_SPARE_TICKS = 3  # in which a live spare's heartbeat changes


class StragglerWatcher:
    def __init__(self, post: Post, settings: Straggler) -> None:
        self.wish: Wish | None = None
        self.resumable = False  # the script can stop at a save, and go on from there
        self._post = post
        self._settings = settings
        self._jury = votes.jury([member.name for member in post.state.members], post.me.name)
        self._windows = [votes.Window(probe.rank, settings) for probe in post.probes]
        self._timed = [0] * len(post.probes)
        self._published: Pace | None = None
        self._said: set[str] = set()

    def run(self) -> None:
        while not self._post.ended.wait(self._settings.window / _ROUNDS_PER_WINDOW) and not self.wish:
            if timings := self._timings():
                with contextlib.suppress(StoreError, DamagedError, NewerFormatError):  # no votes, no verdict
                    self._round(timings)

    def _timings(self) -> tuple[Timing, ...]:
        now, timings = time.monotonic(), []
        for place, (probe, window) in enumerate(zip(self._post.probes, self._windows, strict=True)):
            reading = probe.read(self._timed[place])
            self._timed[place] = reading.timed
            window.add(now, reading.times)
            timings.append(window.timing(now, reading.timed, reading.replicas))
        return tuple(filter(None, timings))

    def _round(self, timings: tuple[Timing, ...]) -> None:
        post, me = self._post, self._post.me.name
        paces = {name: pace for name in self._jury if (pace := self._pace_of(name))}
        cast = {name: votes.vote(timings, pace.timings, self._settings.ratio) for name, pace in paces.items()}
        mine = Pace(generation=post.state.generation, timings=timings, votes={n: v for n, v in cast.items() if v})
        if mine != self._published:
            post.store.put(f"{PACE}/{me}", encode(mine))
            self._published = mine
        # A vote stands only while this node's own figures bear it out, however old the juror's record is.
        current = {name: p for name, p in paces.items() if votes.vote(p.timings, timings, self._settings.ratio)}
        if (found := votes.verdict(me, self._jury, current)) and post.state.phase is Phase.RUNNING:
            self._act(*found, steps=timings[0].steps)

    def _pace_of(self, name: str) -> Pace | None:
        if (data := self._post.store.get(key := f"{PACE}/{name}")) is None:
            return None
        pace = decode(Pace, data, key)
        return pace if pace.generation == self._post.state.generation else None

    def _act(self, vote: Vote, count: int, steps: int) -> None:
        post, me = self._post, self._post.me.name
        if not self._said:
            self._said.add("")
            text = f"{me} is a straggler, by {count} of {len(self._jury)} votes: {vote.reason}"
            advice = "; straggler.action=swap would replace it" if self._settings.action == "warn" else ""
            post.emit("straggler", text + advice, rank=vote.rank, ratio=vote.ratio, steps=steps)
        if self._settings.action != "swap":
            return
        if obstacle := self._claim_swap(vote):
            if obstacle not in self._said:
                self._said.add(obstacle)
                post.emit("warning", f"the straggler {me} stays: {obstacle}")
            return
        cause = Cause(kind="resize", text=f"{me} is a straggler", nodes=(me,))
        self.wish = Wish(
            generation=post.state.generation, cause=cause, barred={me: f"straggler: {vote.reason}"}, slow=(me,)
        )
        post.wake()

    def _claim_swap(self, vote: Vote) -> str:
        """Why this node cannot go, or else nothing."""
        post, state, store = self._post, self._post.state, self._post.store
        if not self.resumable:
            return "the script uses neither a Checkpointer nor should_stop, so a swap would lose its work"
        for key in (f"{SWAPS}/{name}" for name in store.list(SWAPS)):
            swap = decode(Swap, store.get(key), key)
            if (swap.launch, swap.rank) == (state.launch.id, vote.rank) and swap.node != post.me.name:
                return f"rank {vote.rank} was slow on {swap.node} too, so the cause is probably its work"
        others = len(state.members) - 1
        if size_for(state, others) < state.policy.least:
            if size_for(state, others + self._live_spares()) < state.policy.least:
                return f"there is no spare, and the job needs {state.policy.least} nodes (nodes.min)"
        swap = Swap(launch=state.launch.id, node=post.me.name, rank=vote.rank)
        if post.state is not state or not store.create(f"{SWAPS}/{state.generation}.json", encode(swap)):
            return "another change of the job comes first"
        return ""

    def _live_spares(self) -> int:
        """Nobody watches a spare while it stands by, so its mark may have outlived it."""
        state, store = self._post.state, self._post.store
        ids = [agent for agent, name in standing_by(store, state).items() if name not in state.barred]
        before = {agent: store.get(f"{BEATS}/{agent}") for agent in ids}
        if before:
            self._post.ended.wait(_SPARE_TICKS * state.policy.tick)
        return sum(store.get(f"{BEATS}/{agent}") != beat for agent, beat in before.items())
