"""Writes the records of a run that never ran, at any size and with times that are known exactly."""

import json
from collections import defaultdict

from slurmflash.rendezvous.records import Cause, Launch, Member, Outcome, Phase, Policy, State, log_key
from slurmflash.store import open_store
from slurmflash.store.records import encode

START = 1_790_000_000.0


class Synthetic:
    """A step takes a second, of which `stall` is its save. `now` moves on with each call."""

    def __init__(self, folder, nodes, spares=0, ranks=1, stall=0.0):
        self.folder, self.ranks, self.stall = folder, ranks, stall
        names = [f"n{number}" for number in range(1, nodes + spares + 1)]
        self.members, self.spares = names[:nodes], names[nodes:]
        self.now, self.step, self.attempt, self.seq, self.launch = START, 0, -1, -1, 0
        self.count = 0
        self._lines = defaultdict(list)

    def emit(self, node, kind, **fields):
        self.count += 1
        event = {"format": 1, "time": self.now, "node": node, "kind": kind, **fields}
        self._lines[f"{node}.{self.launch:08x}"].append(json.dumps(event) + "\n")

    def state(self, phase, outcome=None):
        self.seq += 1
        who = {"launch": f"job-{self.launch}", "members": self.members, "spares": self.spares}
        fields = {"seq": self.seq, "phase": phase, "attempt": self.attempt, "cause": self.cause, "outcome": outcome}
        self.emit(self.members[0], "state", **who, **fields)

    def begin(self, queue=0):
        self.now += queue
        self.launch += 1
        self.cause = {"kind": "launch", "text": "started"}
        for node in self.members + self.spares:
            self.emit(node, "agent", began=self.now)
        self.state("forming")

    def train(self, steps, *, startup=0, resume=None, restore=0, source="memory", every=30):
        self.attempt += 1
        self.state("running")
        ranks = {node: range(at * self.ranks, (at + 1) * self.ranks) for at, node in enumerate(self.members)}
        for node, own in ranks.items():
            self.emit(node, "workers", attempt=self.attempt, pids={rank: 1000 + rank for rank in own})
        self.now += startup + restore
        self.step, self._steps, self._first = resume or 0, 0, self.now + 1
        for node, own in ranks.items() if resume is not None else ():
            for rank in own:
                self.emit(node, "restore", rank=rank, step=resume, source=source, seconds=restore)
        self.go_on(steps, every)

    def go_on(self, steps, every=30):
        for done in range(0, steps, every):
            count = min(every, steps - done)
            self.now, self.step, self._steps = self.now + count, self.step + count, self._steps + count
            self._progress = {"attempt": self.attempt, "steps": self._steps, "saves": self._steps, "rate": 1}
            self._progress |= {"first_step_at": self._first, "step_at": self.now, "saved_at": self.now}
            self._progress |= {"saved": self.step, "stalled": self.stall * self._steps}
            self.emit(self.members[0], "progress", **self._progress)

    def commit(self, seconds):
        self.emit(self.members[0], "commit", step=self.step, path=f"/ckpt/step-{self.step}", seconds=seconds)

    def fail(self, node, after, summary="killed by SIGKILL", details=""):
        rank = self.members.index(node) * self.ranks
        failure = {"generation": 0, "node": node, "rank": rank, "time": self.now + after, "summary": summary}
        text = f"rank {rank} on {node} failed: {summary}"
        self.end(after, {"kind": "failure", "text": text, "failure": failure | {"details": details}})
        self._log(rank)

    def lose(self, node, after):
        place = self.members.index(node)
        self.members = [*self.members[:place], *self.spares[:1], *self.members[place + 1 :]]
        self.spares = self.spares[1:]
        self.end(after, {"kind": "lost", "text": f"lost {node}", "nodes": [node]})
        self._log(place * self.ranks)

    def close(self, after, status=0, text="all workers finished", requeue=False):
        self.outcome = {"status": status, "text": text, "resumable": requeue}
        self.end(0, {"kind": "stop" if status else "finish", "text": text}, "saving", self.outcome)
        self.now += after
        self.state("closed", self.outcome)
        self.emit(self.members[-1], "exit", status=status)
        if requeue:
            self.emit(self.members[0], "requeue", text="job 7 is requeued (1 of 50)")

    def write(self):
        (self.folder / "events").mkdir(parents=True, exist_ok=True)
        for writer, lines in self._lines.items():
            for number, start in enumerate(range(0, len(lines), 400)):
                (self.folder / f"events/{writer}.{number:06}.jsonl").write_text("".join(lines[start : start + 400]))
        state = State(
            seq=self.seq,
            phase=Phase.CLOSED,
            launch=Launch(id=f"job-{self.launch}"),
            policy=Policy(least=1, most=len(self.members)),
            cause=Cause(**self.cause),
            outcome=Outcome(**self.outcome),
            attempt=self.attempt,
            members=tuple(Member(name=name, incarnation="0") for name in self.members),
            last_members=tuple(self.members),
        )
        open_store(str(self.folder)).put(log_key(self.seq), encode(state))
        return self.folder

    def end(self, after, cause, phase="forming", outcome=None):
        self.now += after
        self.cause = cause
        self.state(phase, outcome)
        for node in self.members:
            self.emit(node, "progress", **self._progress, final=True)

    def _log(self, rank):
        (folder := self.folder / f"logs/attempt-{self.attempt}").mkdir(parents=True, exist_ok=True)
        (folder / f"rank-{rank}.log").write_text("".join(f"step {self.step - back} loss 2.1\n" for back in (2, 1, 0)))


def large_run(folder, nodes, events):
    """Eight ranks a node, a fault every six hours and a requeue after each twelve faults, until there are enough."""
    run = Synthetic(folder, nodes, spares=40, ranks=8, stall=0.02)
    run.begin()
    run.train(6 * 3600, startup=90)
    while run.count < events:
        run.commit(40)
        node, turn = run.members[run.attempt * 37 % nodes], run.attempt % 13
        if turn == 12:
            run.close(45, 3, "the time limit is 200 s away", requeue=True)
            run.begin(queue=7200)
        elif turn % 4 == 1 and run.spares:
            run.lose(node, 30)
        else:
            run.fail(node, *((300, "hang: no progress for 300 s") if turn == 7 else (1,)))
        run.train(6 * 3600, startup=20, resume=run.step - 2 * (turn < 12), restore=3)
    run.close(45)
    run.write()
    return run
