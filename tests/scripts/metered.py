"""Trains as a watched worker would, and prints its board: metered.py fsdp|"fsdp on a device"|compiled"""

import gc
import io
import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from slurmflash import progress
from slurmflash.watch import worker

worker.attach()
assert "torch" not in sys.modules

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402


class Stream(torch.cpu.Stream):
    """Its device stands still for a second whenever the training stream waits for an event, and for nothing else."""

    now = 0.0

    def wait_event(self, event):
        Stream.now += self is training

    def record_event(self):
        return Event()


class Event(torch.Event):
    def __new__(cls, **_):
        return super().__new__(cls, "cpu")

    def record(self, stream=None):
        self.at = Stream.now

    def query(self):
        return True

    def elapsed_time(self, later):
        return 1000 * (later.at - self.at)


def on_a_device():
    from slurmflash.watch.meter import Meter

    torch.cpu.Stream, torch.cpu.current_stream = Stream, lambda *_: training
    torch.cuda.Event, torch.cuda.is_current_stream_capturing = Event, bool
    (meter,) = [one for one in gc.get_objects() if type(one) is Meter]
    meter.time_on(training)


def in_subclasses():
    """Their calls must reach torch's own methods, which complain that there is nothing behind them."""

    class Group(dist.ProcessGroup):
        def allreduce(self, *arguments):
            return super().allreduce(*arguments)

    class Work(dist.Work):
        def wait(self, timeout):
            return dist.Work.wait(self, timeout)

    group, tensors, briefly = Group(0, 1), [torch.ones(1)], timedelta(milliseconds=1)
    for call, argument in ((group.allreduce, tensors), (group.broadcast, tensors), (Work().wait, briefly)):
        with pytest.raises(RuntimeError, match=r"No backend type|timed out"):
            call(argument)


training = Stream()
if sys.argv[1] == "fsdp on a device":
    on_a_device()
    in_subclasses()
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
if sys.argv[1].startswith("fsdp"):
    forward, step = fully_shard(model), torch.optim.AdamW(model.parameters()).step
else:
    model.register_buffer("statistics", torch.zeros(4))
    forward = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="eager")
    step = torch.compile(torch.optim.AdamW(model.parameters()).step, backend="eager")
for _ in range(5):
    forward(torch.ones(4)).sum().backward()
    step()
    Stream.now += 0.25  # its own work
if sys.argv[1] == "compiled":
    torch.save(model, io.BytesIO())  # with our hooks on its parameters
print(json.dumps(vars(progress.read(Path(os.environ[progress.VARIABLE]).read_bytes(), 0))))
