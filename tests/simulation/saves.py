"""A quick model of the checkpoint side. `whole_job.py` has the real coordinator behind the same interface.

The job's object has `open(agent)` and `has_saved(state)`. What `open` returns is that agent's checkpoint server.
"""

from collections import Counter

from slurmflash.agent.messages import CheckpointStatus
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.coordinator.tracker import SaveReport, SaveTracker
from slurmflash.snapshot.format.model import About, File, Peer, Seal, SnapshotId


class ModelledSaves:
    def __init__(self, world, enabled):
        self._world, self._enabled = world, enabled
        self._committed = (-1, 0)  # generation and step
        self._sessions = {}
        self._whole = Counter()

    def open(self, agent):
        return ModelledServer(self, agent)

    def has_saved(self, state):
        return self._committed[0] == state.generation

    def save(self, agent, state, serial):
        """Workers may run a few saves ahead of each other, so that memory holds snapshots that are not whole."""
        size, rank, server = len(state.members), state.rank(agent.me), agent.checkpoints
        if state.generation not in self._sessions:
            self._sessions[state.generation] = (self._committed[1], SaveTracker(tuple(range(size))))
        start, tracker = self._sessions[state.generation]
        step = start + serial
        if not self._enabled or serial > self._whole[state.generation] + 3:
            return False
        # The checkpoint folder numbers its own attempts, which only matters if the log has lost its count.
        snapshot = SnapshotId(state.generation if self._world.forgetful else state.attempt, serial, step)
        file = File(name=f"rank-{rank}", size=1, group="ranks", rank=rank, checksum=str(state.generation))
        about = About(world_size=size)
        seal = Seal(history="", id=snapshot, about=about, groups={"ranks": size}, files=(file,), offsets=(0,))
        server.seals = [*server.seals[-3:], seal]
        server.step = max(step, server.step or 0)
        if tracker.record(SaveReport(rank, serial, step), self._world.now):
            self._whole[state.generation] = serial
            self.commit(state)
        return True

    def commit(self, state):
        world = self._world
        holders = [world.agents[member.id] for member in state.members]
        seals = {Peer(name=a.name, address="", port=0): a.checkpoints.seals for a in holders if a.powered}
        for held in plan.gather(seals, ""):
            if held.whole:
                parts = [seal for kept in seals.values() for seal in kept if seal.id == held.id]
                generations = {int(seal.files[0].checksum) for seal in parts}
                world.require(len(generations) == 1, f"a commit mixes generations {sorted(generations)}")
                self._committed = max(self._committed, (generations.pop(), held.id.step))
                world.fired["commit"] += 1


class ModelledServer:
    def __init__(self, saves, agent):
        self.seals, self.step = [], None
        self._saves, self._agent = saves, agent
        self.enter(None)

    def enter(self, state):
        self._state, self._serial = state, 0
        self.parking = self._parked = False

    def start_workers(self):
        pass

    def status(self):
        saved = bool(self._state) and self._saves.has_saved(self._state)
        return CheckpointStatus(
            opened=bool(self.seals), used=True, saved=saved, parked=self._parked, highest_step=self.step
        )

    def train(self, state):
        """One step of the worker. Returns whether it goes on."""
        self._serial += self._saves.save(self._agent, state, self._serial + 1)
        self._parked = self.parking
        if self._agent.world.work_is_done and not self._parked:
            self._agent.finish()
        return not (self._parked or self._agent.world.work_is_done)

    def workers_ended(self, generation):
        pass

    def flush(self, then):
        self._agent.later(0.3, lambda state=self._state: (self._saves.commit(state), then("")))

    def close(self, *, keep_slots):
        pass
