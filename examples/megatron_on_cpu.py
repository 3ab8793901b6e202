"""Lets Megatron run where it has no GPU, or no fused optimizer. Importing it is enough; with both, it does nothing.

It serves the examples, the tests and the benchmark. A real job needs none of it.
"""

import collections
import contextlib
import functools
import logging
import sys
import types
import warnings

import torch

warnings.filterwarnings(
    "ignore", message=".*(Apex|Transformer Engine|absl|full scope|not a leaf|deprecat|CUDA_DEVICE_MAX).*"
)

import megatron.core.datasets.utils  # noqa: E402
import megatron.core.optimizer  # noqa: E402
from megatron.core.optimizer import distrib_optimizer  # noqa: E402
from megatron.core.tensor_parallel import random as megatron_random  # noqa: E402


class FusedAdam(torch.optim.Optimizer):
    """AdamW that counts steps in its groups, as Apex's does. Megatron does not resume torch's own exactly."""

    def __init__(self, params, lr, betas, eps, weight_decay, **_):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            step = group["step"] = group.get("step", 0) + 1
            first, second = group["betas"]
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                if not (state := self.state[parameter]):
                    state.update(exp_avg=torch.zeros_like(parameter), exp_avg_sq=torch.zeros_like(parameter))
                mean = state["exp_avg"].lerp_(parameter.grad, 1 - first)
                square = state["exp_avg_sq"].lerp_(parameter.grad.square(), 1 - second)
                scale = (square / (1 - second**step)).sqrt_().add_(group["eps"])
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.addcdiv_(mean, scale, value=-group["lr"] / (1 - first**step))


class _Stream:
    """Also stands for an event."""

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = synchronize = record = wait = __init__


def _nothing(*_, **__):
    return None


def _cpu(value):
    return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value


def _on_cpu(function):
    @functools.wraps(function)
    def call(*arguments, **options):
        if "device" in options:
            options["device"] = _cpu(options["device"])
        options.pop("pin_memory", None)
        return function(*map(_cpu, arguments), **options)

    return call


def _asked_by_pretrain():
    """Its start-up insists on a GPU. torch itself must go on knowing that there is none."""
    return sys._getframe(1).f_globals["__name__"] == "megatron.training.initialize"


def _stand_in_for_cuda():
    torch.compiler.set_stance("force_eager")  # Megatron's fused kernels would take a minute to compile
    for name in ("tensor", "empty", "zeros", "ones", "full", "arange", "rand", "randn", "empty_like", "zeros_like"):
        setattr(torch, name, _on_cpu(getattr(torch, name)))
    kind = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: kind(self, *to) if to else kind(self).replace("torch.", "torch.cuda.")
    torch.Tensor.to = _on_cpu(torch.Tensor.to)
    torch.Tensor.cuda = torch.Tensor.pin_memory = torch.nn.Module.cuda = lambda self, *_, **__: self

    cuda = torch.cuda
    cuda.is_available = cuda.device_count = _asked_by_pretrain
    cuda.memory_stats = lambda *_, **__: collections.defaultdict(int)
    cuda.current_device = lambda: "cpu"
    cuda.is_current_stream_capturing = cuda.set_device = cuda.synchronize = _nothing
    cuda.nvtx.range_push = cuda.nvtx.range_pop = _nothing
    torch.accelerator.empty_host_cache = torch.accelerator.memory.empty_host_cache = _nothing
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = _Stream
    cuda.stream = contextlib.nullcontext
    cuda.get_device_properties = lambda *_: types.SimpleNamespace(major=8, minor=0, name="CPU", total_memory=1 << 40)
    # Dropout draws from the CPU's generator here, so that is the one to seed, fork, save and restore.
    cuda.get_rng_state = cuda.random.get_rng_state = lambda *_, **__: torch.get_rng_state()
    cuda.set_rng_state = megatron_random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    cuda.manual_seed = torch.default_generator.manual_seed
    megatron.core.datasets.utils.compile_helpers = _nothing  # the wheel has them compiled, and no Makefile
    logging.getLogger(megatron_random.__name__).setLevel("ERROR")


if megatron.core.optimizer.USING_PYTORCH_OPTIMIZER:
    megatron.core.optimizer.Adam = distrib_optimizer.Adam = FusedAdam
    megatron.core.optimizer.USING_PYTORCH_OPTIMIZER = False
    distrib_optimizer.HAVE_APEX_OR_TE = distrib_optimizer.USING_APEX_OPTIMIZER = True
if not torch.backends.cuda.is_built() or not torch.cuda.device_count():
    _stand_in_for_cuda()
