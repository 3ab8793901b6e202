"""The kinds of device that a check can measure. A plug-in is a subclass of `Accelerator`."""

import contextlib
import importlib
import os
import platform
import re
from pathlib import Path
from typing import Any

import torch

from slurmflash.check import nvml


class Accelerator:
    """A device that torch has a module for, such as `torch.cuda`. Each is measured in a process of its own."""

    device_type: str
    backend: str  # of torch.distributed
    dtype = torch.float16  # it must hold whole numbers up to 2048 exactly
    matrix_size = 8192
    memory_bytes = 1 << 30
    message_bytes = 128 << 20
    seconds = 1.0  # that the matrix multiply is kept up

    @property
    def module(self) -> Any:
        return getattr(torch, self.device_type)

    def count(self) -> int:
        return int(self.module.device_count())

    def select(self, index: int) -> torch.device:
        self.module.set_device(index)
        return torch.device(self.device_type, index)

    def model(self, index: int) -> str:
        """Only devices of one model are compared."""
        return str(self.module.get_device_name(index))

    def synchronize(self) -> None:
        self.module.synchronize()

    def matmul(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> None:
        torch.mm(left, right, out=out)

    def health(self, index: int) -> tuple[list[str], list[str]]:
        """Faults and mere notes, from the device's own counters. It is asked right after the load."""
        return [], []


class Cpu(Accelerator):
    """One core stands for the node."""

    device_type = "cpu"
    backend = "gloo"
    dtype = torch.float32
    matrix_size = 384
    memory_bytes = 32 << 20
    message_bytes = 2 << 20
    seconds = 0.15

    def count(self) -> int:
        return 1

    def select(self, index: int) -> torch.device:
        return torch.device("cpu")

    def model(self, index: int) -> str:
        with contextlib.suppress(OSError):
            if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
                return found[1].strip()
        return platform.machine()

    def synchronize(self) -> None:
        pass


class Cuda(Accelerator):
    device_type = "cuda"
    backend = "nccl"

    def health(self, index: int) -> tuple[list[str], list[str]]:
        # By UUID, as NVML numbers the devices without regard to CUDA_VISIBLE_DEVICES.
        return nvml.health(f"GPU-{self.module.get_device_properties(index).uuid}")


class Rocm(Accelerator):
    device_type = "cuda"
    backend = "nccl"


class Xpu(Accelerator):
    device_type = "xpu"
    backend = "xccl"


class Npu(Accelerator):
    device_type = "npu"
    backend = "hccl"

    def __init__(self) -> None:
        importlib.import_module("torch_npu")


def detect() -> Accelerator:
    # A node that was given GPUs and has lost them must fail as a GPU node, not pass as a CPU node.
    given = os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1", "NoDevFiles")
    if torch.cuda.is_available() or (given and torch.version.cuda and os.path.exists("/dev/nvidiactl")):
        return Rocm() if torch.version.hip else Cuda()
    if torch.xpu.is_available():
        return Xpu()
    if hasattr(torch, "npu") and torch.npu.is_available():
        return Npu()
    return Cpu()
