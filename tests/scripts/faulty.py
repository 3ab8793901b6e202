"""Runs a script, and SIGKILLs chosen ranks from outside slurmflash: faulty.py JOURNAL PLAN SCRIPT [ARGS...]

PLAN is a JSON list with one {"rank", "step", "when"} for each attempt. `when` is "copy" (half-way through
that step's copy into the slot), or a number of seconds after that step's `save` begins.
Every rank notes in JOURNAL what it loads and saves.
"""

import json
import os
import runpy
import signal
import sys
import threading

import torch

from slurmflash import Checkpointer

journal, plan, *sys.argv = sys.argv[1:]
rank = int(os.environ["RANK"])
attempt = int(os.environ.get("SLURMFLASH_ATTEMPT") or os.environ["TORCHELASTIC_RESTART_COUNT"])
fault = next(iter(json.loads(plan)[attempt:]), {})
notes = os.open(f"{journal}/{attempt}-{rank}.txt", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
real_load, real_save, real_copy = Checkpointer.load, Checkpointer.save, torch._foreach_copy_


def note(*words):
    os.write(notes, f"{' '.join(map(str, words))}\n".encode())


def die(*words):
    note("killed", *words)
    os.kill(os.getpid(), signal.SIGKILL)


def copy_half(targets, sources, **options):
    real_copy(targets[: len(targets) // 2], sources[: len(targets) // 2])
    die("copy")


def load(self, state, **options):
    step = real_load(self, state, **options)
    note("loaded", step or 0, self.resumed.source if self.resumed else "nowhere")
    return step


def save(self, step, state, **options):
    note("saving", step)
    if (fault.get("rank"), fault.get("step")) == (rank, step):
        if fault["when"] == "copy":
            torch._foreach_copy_ = copy_half
        else:
            threading.Timer(fault["when"], die, ["timer"]).start()
    real_save(self, step, state, **options)
    note("saved", step)


Checkpointer.load, Checkpointer.save = load, save
runpy.run_path(sys.argv[0], run_name="__main__")
