"""Trains a small byte-level model under FSDP2, with torchtitan's optimizers, schedule and checkpoint keys.

    slurmflash run worker.per_node=2 -- examples/train_torchtitan.py
    torchrun --nproc-per-node=2 examples/train_torchtitan.py

The loop calls the checkpoint manager as torchtitan's trainer does. That trainer itself needs only the option
`--override slurmflash.integrations.torchtitan.flash`.
"""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.optim import LRSchedulersContainer, OptimizersContainer
from torchtitan.components.optim.optimizer import AdamW

from slurmflash.integrations.torchtitan import CheckpointManager  # resume: in place of torchtitan's own

TEXT = "\n".join(topics.values()).encode()  # the language reference that comes with Python
CONTEXT, BATCH = 8, 16


class Loader:
    """Keeps its place under a key of its rank's, as torchtitan's loaders do."""

    def __init__(self) -> None:
        self.key, self.taken = f"dp_rank_{dist.get_rank()}", dist.get_rank()

    def __next__(self) -> torch.Tensor:
        starts = torch.randint(len(TEXT) - CONTEXT, (BATCH,), generator=torch.Generator().manual_seed(self.taken))
        self.taken += dist.get_world_size()
        return torch.tensor([list(TEXT[start : start + CONTEXT + 1]) for start in starts])

    def state_dict(self) -> dict:
        return {self.key: {"taken": self.taken}}

    def load_state_dict(self, state: dict) -> None:
        self.taken = state[self.key]["taken"]


class Training:
    def __init__(self, args: argparse.Namespace, checkpointer) -> None:
        self.steps, self.step, self.output_dir = args.steps, 0, args.output_dir
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        torch.manual_seed(0)
        hidden = [nn.Sequential(nn.Linear(args.width, args.width), nn.GELU()) for _ in range(args.layers)]
        first = [nn.Embedding(256, args.width // CONTEXT), nn.Flatten()]
        self.model = nn.Sequential(*first, *hidden, nn.Linear(args.width, 256)).to(self.device)
        fully_shard(self.model, mesh=init_device_mesh(self.device, (dist.get_world_size(),)))
        self.optimizers = OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=3e-3)]).build(
            model_parts=[self.model]
        )
        self.schedule = LRSchedulersContainer.Config(warmup_steps=3).build(
            optimizers=self.optimizers, training_steps=args.steps
        )
        self.loader = Loader()
        self.checkpointer = self.build(checkpointer)

    def build(self, checkpointer):
        """As torchtitan's trainer does."""
        return checkpointer.build(
            model_parts=[self.model],
            optimizers=self.optimizers,
            lr_schedulers=self.schedule,
            ema=None,
            extra_states={"train_state": self, "dataloader": self.loader},
            sd_adapter=None,
            base_folder=self.output_dir,
        )

    def state_dict(self) -> dict:
        return {"step": self.step}

    def load_state_dict(self, state: dict) -> None:
        self.step = state["step"]

    def train_step(self) -> None:
        rows = next(self.loader).to(self.device)
        loss = F.cross_entropy(self.model(rows[:, :-1]), rows[:, -1])
        loss.backward()
        self.checkpointer.maybe_wait_for_staging()
        self.optimizers.step()
        self.optimizers.zero_grad()
        self.schedule.step()
        self.step += 1
        if dist.get_rank() == 0:
            print(f"step {self.step} loss {loss.item():.8f}", flush=True)

    def train(self) -> None:
        self.checkpointer.load()
        while self.step < self.steps:
            self.train_step()
            self.checkpointer.save(self.step, last_step=self.step == self.steps)
        self.checkpointer.close()

    def digest(self) -> str:
        weights = torch.cat([parameter.full_tensor().detach().flatten() for parameter in self.model.parameters()])
        return hashlib.sha256(weights.cpu().numpy()).hexdigest()[:16]


def parse_args(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--memory-steps", type=int, default=1, help="steps between saves to memory")
    parser.add_argument("--interval", type=int, default=25, help="steps between commits to storage")
    parser.add_argument("--output-dir", default="outputs", help="checkpoints go to its folder `checkpoint`")
    return parser.parse_args(words)


def join() -> None:
    if cuda := torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if cuda else "gloo", **alone)


def main() -> None:
    args = parse_args()
    join()
    config = CheckpointManager.Config(
        interval=args.interval, memory_steps=args.memory_steps, last_save_model_only=False
    )
    training = Training(args, config)
    training.train()
    digest = training.digest()
    if dist.get_rank() == 0:
        print(f"done: weights {digest}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
