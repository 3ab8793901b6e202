"""Runs the user's script in a drill: `-m slurmflash.drill.worker PLAN script|module TARGET [ARGS ...]`.

It sends every Checkpointer to the scratch folder, and acts as a save begins. So a fault comes at the same step
however fast the script runs, and can strike only this process or its own agent.
"""

import dataclasses
import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Mapping
from typing import Any

import msgspec

from slurmflash import progress
from slurmflash.ckpt.checkpointer import Checkpointer
from slurmflash.ckpt.save.writer import Wanted
from slurmflash.ckpt.settings import inherited
from slurmflash.drill.plan import FAULTS, NOTES, DrillPlan, Fault, WorkerNote
from slurmflash.net.client import short_path
from slurmflash.proc.runner import run_as_main
from slurmflash.snapshot.memory.home import digest
from slurmflash.store import open_store
from slurmflash.store.records import encode

_HOLD_S = 600
_CREDENTIALS = struct.Struct("3i")
_EVERY_SAVE_AND_NOWHERE_ELSE: dict[str, Any] = {"every": 0, "persist_every": 0, "archive": "", "resume_from": ""}


def install(plan: DrillPlan) -> None:
    store, rank = open_store(os.environ["SLURMFLASH_RUN_DIR"]), int(os.environ["RANK"])
    attempt, node = int(os.environ["SLURMFLASH_ATTEMPT"]), os.environ["SLURMFLASH_NODE"]
    real_init, real_save = Checkpointer.__init__, Checkpointer._save
    saves: list[str] = []  # the folder of each

    def init(self: Checkpointer, dir: Any = None, **options: Any) -> None:
        scratch = inherited().dir + ("" if dir is None else f"/{digest(os.fspath(dir).replace(store.root, ''))}")
        real_init(self, scratch, **options | _EVERY_SAVE_AND_NOWHERE_ELSE)

    def save(self: Checkpointer, step: int, state: Mapping[Any, Any], wanted: Wanted) -> None:
        def note(what: Any, name: str) -> bool:
            record = WorkerNote(
                what=what, step=step, rank=rank, attempt=attempt, time=time.time(), node=node, folder=self.dir
            )
            if self.resumed:
                record = msgspec.structs.replace(record, resumed=self.resumed.step, source=self.resumed.source)
            return store.create(f"{NOTES}/{what}-{name}", encode(record))

        if saves and saves[0] != self.dir:  # only the first Checkpointer that saves is followed
            return real_save(self, step, state, wanted)
        saves.append(self.dir)
        note("save", f"{attempt}-{step}-{rank}")
        marks, here = (plan.steps, step) if plan.steps else (plan.numbers, len(saves))
        if here not in marks:
            return real_save(self, step, state, wanted)
        place = marks.index(here)
        if rank == plan.victim and place < len(FAULTS):
            self.wait()  # for the mark before, which will be compared
            if note("strike", str(place)):
                _strike(FAULTS[place])
        real_save(self, step, state, dataclasses.replace(wanted, persist=True, pin=f"drill-{place}"))
        if here == marks[-1]:
            self.wait()
            note("end", str(rank))
            with progress.phase("drill"):
                time.sleep(_HOLD_S)  # until the drill ends the job
            sys.exit(f"the drill did not end this job in {_HOLD_S} s")

    Checkpointer.__init__, Checkpointer._save = init, save  # type: ignore[method-assign]


def _strike(fault: Fault) -> None:
    if fault != "agent":
        os.kill(os.getpid(), signal.SIGKILL if fault == "worker" else signal.SIGSTOP)
        return
    with socket.socket(socket.AF_UNIX) as link, short_path(os.environ["SLURMFLASH_SOCKET"]) as path:
        link.connect(path)
        pid, _, _ = _CREDENTIALS.unpack(link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size))
    if pid <= 1:  # 0 would mean our whole process group
        sys.exit("the drill cannot see this worker's agent")
    os.kill(pid, signal.SIGKILL)
    time.sleep(_HOLD_S)  # workers die with their agent


def main() -> None:
    plan, kind, target, *args = sys.argv[1:]
    install(msgspec.json.decode(plan, type=DrillPlan))
    del sys.path[0]  # the working folder, which `-m` has added for us
    run_as_main(kind, target, args)


if __name__ == "__main__":
    main()
