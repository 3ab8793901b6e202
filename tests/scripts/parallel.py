"""Saves and resumes several parallelisms in turn: parallel.py NOTES HIDDEN TASK...

A task is KIND=FOLDER. With nothing saved there it trains, saves step 2, and notes the state then and two steps
later. Else it resumes and must arrive at the same. After any first training rank 0 dies, to have a restart.
KIND<SAVED=FOLDER loads what another kind or size saved, and compares the whole tensors.
"""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from models import Training

from slurmflash import Checkpointer

notes, hidden = Path(sys.argv[1]), int(sys.argv[2])
dist.init_process_group("gloo")
rank = dist.get_rank()


def resume(kind, folder):
    training = Training(kind, seed=100 * notes.exists(), hidden=hidden)
    note = notes / f"{kind}-{folder.startswith('s3')}-{rank}"
    with Checkpointer(folder) as ckpt:
        if ckpt.load(training.state) is None:
            training.step(), training.step()
            ckpt.save(2, training.state, persist=True)
            torch.save(training.full(), notes.parent / f"full-{kind}-{rank}.pt")
        training.step(), training.step()
    if not ckpt.resumed:
        return note, training.digest()
    assert training.digest() == note.read_text(), f"{kind} from {folder} went another way"
    print(f"{kind} resumed exactly from {ckpt.resumed.source} for {'S3' if folder.startswith('s3') else 'a folder'}")
    return None


def reshard(kind, saved, folder):
    training = Training(kind, seed=99, tied="pp" not in saved, hidden=hidden)
    expected = {}
    for file in notes.parent.glob(f"full-{saved}-*.pt"):
        expected |= torch.load(file)
    skip = ["data", "scaler", *(["model.fp8"] if "ddp" in kind + saved else [])]
    with Checkpointer(folder) as ckpt:
        assert ckpt.load(training.state, skip=skip) == 2
    found = {name: tensor for name, tensor in training.full().items() if f"model.{name}" not in skip}
    torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=0, check_stride=False)
    dist.all_gather_object(names := [None] * dist.get_world_size(), list(found))
    assert {"fp8"}.union(*names) == {"fp8", *expected}, f"{kind} lacks some of {saved}"
    assert training.optim.param_groups[1]["lr"] == 0.01 * 0.9 * 0.9
    training.step()
    print(f"{kind} loaded {saved} from {ckpt.resumed.source}")


tasks = [(*kinds.split("<"), folder) for kinds, _, folder in (task.partition("=") for task in sys.argv[3:])]
if trained := list(filter(None, [resume(*task) for task in tasks if len(task) == 2])):
    notes.mkdir(exist_ok=True)
    for note, digest in trained:
        note.write_text(digest)
    dist.barrier()
    if rank == 0:
        os.kill(os.getpid(), signal.SIGKILL)
dist.barrier()
for task in tasks:
    if len(task) == 3:
        reshard(*task)
        dist.barrier()
