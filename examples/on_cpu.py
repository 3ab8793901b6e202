"""What the frameworks' examples need in order to run without a GPU. On a machine with one, it does nothing."""

import importlib
import os

import torch

ON_CPU = not torch.accelerator.is_available()


def deepspeed() -> None:
    """Call it before DeepSpeed is imported."""
    if ON_CPU:
        os.environ["DS_ACCELERATOR"] = "cpu"
        # This operator would be compiled first, and takes all ranks to be on one host.
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def accelerate(sharded: bool) -> None:
    """Accelerate offers FSDP and DeepSpeed to several ranks only on accelerators, but both work over gloo."""
    if ON_CPU and sharded:
        from accelerate import DistributedType, PartialState

        os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
        PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    elif ON_CPU:
        os.environ["ACCELERATE_USE_CPU"] = "true"
