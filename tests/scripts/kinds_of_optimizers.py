"""More of kinds.py: optimizers, and FSDP1."""

import importlib
from pathlib import Path

import torch
import torch.distributed as dist
from kinds import kind, network, steady_ddp, training
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy


@kind("Parameter groups that grew")
def unfreezing():
    model = network().requires_grad_(False)
    optim = torch.optim.Adam([model[3].weight.requires_grad_()], 0.1)
    state, train = training(model, optim)

    def step(number):
        if number == 2:
            optim.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.01})
        if number == 3:
            optim.param_groups[0]["params"].append(model[3].bias.requires_grad_())
        return train(number)

    return state, step


@kind("Parameter groups in another order")
def group_order():
    model, restarted = network(), any(Path("checkpoints/group_order").glob("step-*"))
    groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[3].parameters(), "weight_decay": 0.5}]
    optim = torch.optim.AdamW(groups[::-1] if restarted else groups)
    return training(model, optim, schedule=torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optim, 5))


def optimizer_kind(title, name, make, *, wrap=steady_ddp, width=5, dtype=torch.float32):
    def build():
        model = wrap(network(width).to(dtype))
        optim = make(list(model.parameters()))
        getattr(optim, "train", bool)()
        return training(model, optim)

    build.__name__ = name
    kind(title)(build)


def alone(model):
    return model


class Counting(torch.optim.SGD):
    """As MADGRAD."""

    def __init__(self, parameters, key="k"):
        super().__init__(parameters)
        self.key = key

    def step(self, closure):
        self.state[self.key] = count = self.state.get(self.key, torch.zeros(1)) + 1
        self.param_groups[0]["lr"] = 0.1 / count.item()
        return super().step(closure)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters, 0.1)
        self.param_groups, self.slow = self.inner.param_groups, []

    @torch.no_grad()
    def step(self, closure):
        loss, fast = self.inner.step(closure), self.param_groups[0]["params"]
        self.slow = [p.lerp_(slow, 0.5).clone() for p, slow in zip(fast, self.slow or fast, strict=True)]
        return loss

    def zero_grad(self):
        self.inner.zero_grad()

    def state_dict(self):
        return {"fast": self.inner.state_dict(), "slow": self.slow, "param_groups": len(self.param_groups)}

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved["fast"])
        self.param_groups, self.slow = self.inner.param_groups, saved["slow"]


class Moments(torch.optim.Optimizer):
    """Keeps its moments in a dtype of its own."""

    def __init__(self, parameters, dtype):
        super().__init__(parameters, {})
        self.dtype = dtype

    def step(self, closure):
        loss = closure()
        for p in [p for p in self.param_groups[0]["params"] if p.grad is not None]:
            state = self.state[p] = self.state[p] or {"mean": torch.zeros_like(p, dtype=self.dtype), "mode": "plain"}
            p.data -= (0.1 if state["mode"] == "plain" else 1) * state["mean"].mul_(0.9).add_(p.grad / 3)
        return loss


class ConvertedMoments(Moments):
    """As Transformer Engine's FusedAdam, whose state dict has them in fp32."""

    def state_dict(self):
        saved = super().state_dict()
        return saved | {"state": {n: entry | {"mean": entry["mean"].float()} for n, entry in saved["state"].items()}}

    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        for number, entry in saved["state"].items():
            self.state[self.param_groups[0]["params"][number]]["mean"] = entry["mean"].to(self.dtype)


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def flat(**options):
    policy, device = ModuleWrapPolicy([nn.Linear]), torch.device("cpu")
    return lambda model: FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=device, **options)


def library(module, name, **options):
    return lambda parameters: getattr(importlib.import_module(module), name)(parameters, **options)


def schedule_free(parameters):
    return library("schedulefree", "ScheduleFreeWrapper")(torch.optim.SGD(parameters, 0.1, 0.9))


title = "Optimizer state that belongs to no parameter"
optimizer_kind(title, "global_state", Counting)
optimizer_kind(title, "global_state_named_as_a_parameter", lambda parameters: Counting(parameters, "0.bias"))
optimizer_kind(title, "lbfgs", lambda parameters: torch.optim.LBFGS(parameters, 0.1, max_iter=2), wrap=alone)
optimizer_kind(title, "prodigy", library("prodigyopt", "Prodigy"))
title = "Optimizer wrappers"
optimizer_kind(title, "lookahead", Lookahead)
optimizer_kind(title, "lookahead_sharded", Lookahead, wrap=sharded)
optimizer_kind(title, "schedule_free_wrapper", schedule_free)
optimizer_kind(title, "schedule_free", library("schedulefree", "AdamWScheduleFree"))
title = "Moments in another dtype"
optimizer_kind(title, "wide_moments", lambda parameters: Moments(parameters, torch.float32), dtype=torch.bfloat16)
optimizer_kind(title, "narrow_moments", lambda parameters: ConvertedMoments(parameters, torch.bfloat16))
title = "Tensor subclasses"
for bits in ("8bit", "4bit", "Fp8"):  # it quantizes tensors from 4096 elements on
    optimizer_kind(title, f"torchao_{bits}", library("torchao.optim", f"AdamW{bits}"), width=1024)
optimizer_kind(title, "torchao_sharded", library("torchao.optim", "AdamW8bit"), wrap=sharded, width=3072)


@kind("FSDP1")
def fsdp1(**options):
    """It also writes what FSDP1 itself gathers at the step that is resumed."""
    model = flat(**options)(network().append(nn.LayerNorm(4)))
    state, train = training(model, optim := torch.optim.AdamW(model.parameters()))
    with torch.no_grad():
        model(torch.ones(1, 4))  # which leaves weights gathered

    def step(number):
        seen = train(number)
        if number == 4 and not options:  # with use_orig_params, torch gathers the moments wrongly on a CPU
            whole = {"model": model.state_dict(), "optim": FullyShardedDataParallel.optim_state_dict(model, optim)}
            torch.save(whole, f"gathered-{dist.get_rank()}.pt")
        return seen

    return state, step


@kind("FSDP1")
def fsdp1_original_parameters():
    return fsdp1(use_orig_params=True)


@kind("Sparse tensors")
def sparse():
    tables = nn.ModuleList(nn.Embedding(9, 2, sparse=True) for _ in range(2))
    tables.register_buffer("graph", torch.rand(9, 9).round().to_sparse())
    optims = [torch.optim.SGD(tables[0].parameters(), 0.1, 0.9), torch.optim.SparseAdam(tables[1].parameters())]

    def step(number):
        sum(table(torch.randint(9, (3,))).square().sum() for table in tables).backward()
        for optim in optims:
            optim.step(), optim.zero_grad()
        return tables.graph.mul_(2), [*tables.parameters()]

    return {"tables": tables, "optims": optims}, step


@kind("A tensor `lr` and `step`")
def addresses():
    model, lr = network(), torch.tensor(0.1)
    optim = torch.optim.Adam([{"params": model[at].parameters()} for at in (0, 3)], lr)
    state, train = training(model, optim)
    train(0)
    count = optim.state[model[0].bias]["step"]

    def step(number):
        lr.mul_(0.9)
        return train(number), lr, count

    return state, step
