"""An accelerator plug-in that is a CPU with the fault which $BAD_HARDWARE/<node> names.

A fault that fires leaves $BAD_HARDWARE/<node>.fired.
"""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

from slurmflash.check.accelerators import Cpu

PLAN = Path(os.environ["BAD_HARDWARE"], os.environ["SLURMFLASH_NODE"])
FIRED = PLAN.with_name(PLAN.name + ".fired")


class Bad(Cpu):
    def __init__(self):
        self.fault = PLAN.read_text() if PLAN.exists() else ""
        self.fired = False
        if self.has("raise"):
            raise RuntimeError("the driver is too old")

    def count(self):
        return int(os.environ.get("BAD_HARDWARE_DEVICES", 1))

    def select(self, index):
        fault, _, device = self.fault.partition("@")
        self.fault = fault if int(device or index) == index else ""
        return super().select(index)

    def has(self, fault):
        if self.fault == fault and not self.fired:
            self.fired = True
            FIRED.touch()
        return self.fault == fault

    def matmul(self, left, right, out):
        began = time.perf_counter()
        torch.mm(left, right, out=out)
        if self.has("slow"):
            end = began + 1.5 * (time.perf_counter() - began)
            while time.perf_counter() < end:
                pass
        if self.has("wrong"):
            out[17, 101] += 1
        if self.has("crash") or (not FIRED.exists() and self.has("crash once")):
            os.kill(os.getpid(), signal.SIGKILL)
        if self.has("hang"):
            signal.pause()

    def synchronize(self):
        if dist.is_initialized() and self.has("crash in a pair"):
            os.kill(os.getpid(), signal.SIGKILL)
        if dist.is_initialized() and self.has("hang in a pair"):
            signal.pause()
