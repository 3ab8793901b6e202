"""A small training under any parallelism, for parallel.py. A kind is words such as "pp+fsdp", or "hsdp2"."""

import hashlib

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torchdata.stateful_dataloader import StatefulDataLoader

WORDS, WIDTH, BATCH = 11, 7, 4  # odd, so that shards are uneven
_meshes = {}


class Model(nn.Module):
    def __init__(self, tied, hidden):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleDict(
            {str(n): nn.Sequential(nn.Linear(WIDTH, hidden), nn.Tanh(), nn.Linear(hidden, WIDTH)) for n in range(3)}
        )
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.gain = nn.Parameter(torch.rand(1, WORDS))  # one row: all shards but one are empty
        self.register_buffer("fp8", torch.rand(3, 5).to(torch.float8_e4m3fn))
        self.register_buffer("strided", torch.rand(4, 6).T)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x) if self.embed else x
        for block in self.blocks.values():
            x = x + nn.functional.dropout(block(x), 0.1)
        return self.head(x) * self.gain if self.head else x


class Training:
    def __init__(self, kind, seed, tied=None, hidden=24):
        words, size = kind.split("+"), dist.get_world_size()
        dims = {word: 2 for word in ("pp", "tp") if word in words}
        if kind.startswith("hsdp"):
            dims["copies"] = int(kind[4:])
        if "fsdp" in words or "copies" in dims:
            dims["fsdp"] = size // torch.tensor([1, *dims.values()]).prod().item()
        elif len(dims) == 1:
            dims = dict.fromkeys(dims, size)
        names = tuple(name for name in ("pp", "copies", "fsdp", "tp") if name in dims)
        if names and kind not in _meshes:
            _meshes[kind] = init_device_mesh("cpu", tuple(dims[name] for name in names), mesh_dim_names=names)
        mesh = _meshes.get(kind)

        torch.manual_seed(seed)
        self.bare = model = Model("pp" not in dims if tied is None else tied, hidden)
        if "bf16" in words:
            for parameter in model.parameters():
                parameter.data = parameter.data.bfloat16()
        self.before = self.after = None
        if "pp" in dims:
            self._keep_stage(mesh["pp"].mesh.tolist())
        if "tp" in dims:
            for block in model.blocks.values():
                parallelize_module(block, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
        if "fsdp" in dims:
            for part in [*model.blocks.values(), model]:
                fully_shard(part, mesh=mesh[("copies", "fsdp") if "copies" in dims else "fsdp"])
        if "ddp" in words:
            del model.fp8  # gloo cannot broadcast it
            model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        self.model = torch.compile(model, backend="eager") if "compile" in words else model

        groups = [{"params": [p for p in model.parameters() if (p.ndim > 1) == wide]} for wide in (True, False)]
        if "zero" in words:
            self.optim = ZeroRedundancyOptimizer(groups, torch.optim.AdamW, lr=0.01)
        else:
            self.optim = torch.optim.AdamW(groups, lr=0.01, foreach=False)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optim, 1, 0.9)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=3, enabled="ddp" in words)
        own = 0 if "tp" in dims else dist.get_rank()  # the ranks of a tensor-parallel group compute on the same
        data = torch.randint(WORDS, (16 * BATCH,), generator=torch.Generator().manual_seed(own))
        self.loader = StatefulDataLoader(data, BATCH, shuffle=True, generator=torch.Generator().manual_seed(own))
        self.batches = None
        self.state = {"model": self.model, "optim": self.optim, "schedule": self.schedule}
        self.state |= {"scaler": self.scaler, "data": self.loader}
        torch.manual_seed(seed + own)

    def _keep_stage(self, ranks):
        stage, model = ranks.index(dist.get_rank()), self.bare
        for name in [name for name in model.blocks if int(name) * len(ranks) // 3 != stage]:
            del model.blocks[name]
        if stage:
            self.before, model.embed = ranks[stage - 1], None
        if stage < len(ranks) - 1:
            self.after, model.head, model.gain = ranks[stage + 1], None, None

    def step(self):
        self.batches = self.batches or iter(self.loader)
        x = next(self.batches)
        if self.before is not None:
            dist.recv(x := torch.empty(BATCH, WIDTH), self.before)
            x.requires_grad_()
        y = self.model(x)
        if self.after is None:
            self.scaler.scale(y.float().square().mean()).backward()
        else:
            dist.send(y.detach(), self.after)
            dist.recv(gradient := torch.empty_like(y), self.after)
            y.backward(gradient)
        if self.before is not None:
            dist.send(x.grad, self.before)
        self.scaler.step(self.optim)
        self.scaler.update()
        self.optim.zero_grad()
        self.schedule.step()

    def tensors(self):
        """All that this rank has of the model and the optimizer, by name."""
        found = dict(self.bare.state_dict())
        state = getattr(self.optim, "optim", self.optim).state
        for name, parameter in self.bare.named_parameters():
            found |= {f"{name}:{key}": value for key, value in state.get(parameter, {}).items()}
        return found

    def full(self):
        return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in self.tensors().items()}

    def digest(self):
        digest = hashlib.sha256(repr([self.schedule.get_last_lr(), self.scaler.state_dict()]).encode())
        for tensor in self.tensors().values():
            tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
            digest.update(bytes(tensor.detach().reshape(-1).contiguous().view(torch.uint8).tolist()))
        return digest.hexdigest()
