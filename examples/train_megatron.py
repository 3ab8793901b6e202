"""Trains a small byte-level GPT with Megatron-Core, and survives crashes.

    slurmflash run worker.per_node=4 worker.preload=[megatron_on_cpu] -- examples/train_megatron.py --tp=2 --pp=2
    torchrun --nproc-per-node=2 examples/train_megatron.py --distributed-optimizer

Lines that matter for resuming are marked "resume:".
"""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

import megatron_on_cpu  # noqa: F401
import torch
import torch.distributed as dist
from megatron.core import parallel_state as parallel
from megatron.core import tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

from slurmflash.integrations.megatron import MegatronCheckpointer

TEXT = "\n".join(topics.values()).encode()  # the language reference that comes with Python


class Training:
    """Ordinary Megatron-Core, with nothing of slurmflash in it."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        torch.manual_seed(0)
        tensor_parallel.model_parallel_cuda_manual_seed(1 + 100 * parallel.get_pipeline_model_parallel_rank())
        config = TransformerConfig(
            num_layers=args.layers or 2 * args.pp,
            hidden_size=args.width,
            num_attention_heads=4,
            hidden_dropout=args.dropout,
            attention_dropout=args.dropout,
            gated_linear_unit=True,
            activation_func=torch.nn.functional.silu,
            tensor_model_parallel_size=args.tp,
            pipeline_model_parallel_size=args.pp,
            pipeline_dtype=torch.float32,
            finalize_model_grads_func=finalize_model_grads,
        )
        ends = {"pre_process": parallel.is_pipeline_first_stage(), "post_process": parallel.is_pipeline_last_stage()}
        self.gpt = GPTModel(
            config, get_gpt_layer_local_spec(), 256, args.context, share_embeddings_and_output_weights=True, **ends
        ).cuda()
        shared = {"use_distributed_optimizer": args.distributed_optimizer}
        self.model = DistributedDataParallel(config, DistributedDataParallelConfig(**shared), self.gpt)
        self.optimizer = get_megatron_optimizer(OptimizerConfig(lr=args.lr, **shared), [self.model])

    def sharded_state(self, is_loading: bool = False) -> dict:
        metadata = {
            "distrib_optim_sharding_type": "fully_reshardable" if self.args.reshardable else "dp_reshardable",
            "chained_optim_avoid_prefix": True,
            "dp_cp_group": parallel.get_data_parallel_group(with_context_parallel=True),
        }
        state = {"model": self.gpt.sharded_state_dict(metadata=metadata)}
        state["optimizer"] = self.optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
        if self.args.dropout:  # generators belong to one TP x PP; to change that, leave them out of the load
            state["rng"] = ShardedObject(
                "rng_state",
                [torch.cuda.get_rng_state(), tensor_parallel.get_cuda_rng_tracker().get_states()],
                (self.args.pp, self.args.tp),
                (parallel.get_pipeline_model_parallel_rank(), parallel.get_tensor_model_parallel_rank()),
                replica_id=parallel.get_data_parallel_rank(),
            )
        return state

    @torch.no_grad()
    def restore(self, loaded: dict) -> None:
        self.gpt.load_state_dict(loaded["model"])
        self.optimizer.load_state_dict(loaded["optimizer"])
        if "rng" in loaded:
            torch.cuda.set_rng_state(loaded["rng"][0])
            tensor_parallel.get_cuda_rng_tracker().set_states(loaded["rng"][1])

    def step(self, step: int) -> None:
        """The samples depend on the step alone."""
        context, replicas = self.args.context, parallel.get_data_parallel_world_size()
        starts = torch.randint(len(TEXT) - context, (self.args.batch,), generator=torch.Generator().manual_seed(step))
        mine = starts.view(replicas, -1)[parallel.get_data_parallel_rank()]
        rows = torch.tensor([list(TEXT[start : start + context + 1]) for start in mine], device="cuda")

        def forward(_, model):
            positions = torch.arange(context, device="cuda").expand(len(rows), -1)
            mask = torch.ones(1, 1, context, context, dtype=torch.bool, device="cuda").triu(1)
            losses = model(rows[:, :-1], positions, mask, labels=rows[:, 1:])
            return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})

        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        sizes = {"num_microbatches": 1, "seq_length": context, "micro_batch_size": len(rows)}
        results = get_forward_backward_func()(
            forward_step_func=forward, data_iterator=None, model=self.model, forward_only=False, **sizes
        )
        self.optimizer.step()
        if dist.get_rank() == dist.get_world_size() - 1:
            print(f"step {step} loss {results[0]['loss']:.8f}", flush=True)

    def digest(self) -> str:
        """Of the weights on all ranks."""
        weights = torch.cat([parameter.detach().flatten() for parameter in self.gpt.parameters()])
        digests = [b""] * dist.get_world_size()
        dist.all_gather_object(digests, hashlib.sha256(weights.cpu().numpy()).digest())
        return hashlib.sha256(b"".join(digests)).hexdigest()[:16]


def parse_args(words: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    parser.add_argument("--distributed-optimizer", action="store_true")
    parser.add_argument("--reshardable", action="store_true", help="save it in a form that loads at another TP x PP")
    parser.add_argument("--batch", type=int, default=8, help="samples in one step, over all ranks")
    parser.add_argument("--context", type=int, default=32)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--layers", type=int, help="default: two for each pipeline stage")
    parser.add_argument("--dropout", type=float, default=0.1)
    parser.add_argument("--lr", type=float, default=3e-3)
    parser.add_argument("--memory-steps", type=int, default=1, help="steps between saves to memory")
    parser.add_argument("--persist-every", type=int, default=25, help="steps between commits to storage")
    parser.add_argument("--savers", type=int, nargs="+", help="the ranks that call save; default: all")
    parser.add_argument("--ckpt-dir", help="default: the agent's ckpt.dir, or else ./checkpoints")
    return parser.parse_args(words)


def join(args: argparse.Namespace) -> None:
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo", **alone)
    parallel.initialize_model_parallel(args.tp, args.pp)


def train(args: argparse.Namespace) -> None:
    training = Training(args)
    # resume: in place of dist_checkpointing.load and dist_checkpointing.save.
    ckpt = MegatronCheckpointer(args.ckpt_dir, memory_steps=args.memory_steps, ranks=args.savers)
    if loaded := ckpt.load(training.sharded_state):
        training.restore(loaded)
    for step in range(ckpt.step + 1, args.steps + 1):
        training.step(step)
        # resume: the state is built only when a save is due.
        ckpt.save(step, training.sharded_state, persist=step % args.persist_every == 0 or step == args.steps)
    ckpt.close()  # resume: returns once the last step is committed
    digest = training.digest()
    if dist.get_rank() == 0:
        print(f"done: weights {digest}", flush=True)


if __name__ == "__main__":
    join(arguments := parse_args())
    train(arguments)
    dist.destroy_process_group()
