"""Trains a small GPT with DeepSpeed's ZeRO. The lines for slurmflash are marked "flash:".

slurmflash run worker.per_node=2 -- examples/train_deepspeed.py --stage 3
torchrun --nproc-per-node=2 examples/train_deepspeed.py
"""

import argparse

import on_cpu
import torch
import toy

on_cpu.deepspeed()

import deepspeed  # noqa: E402

from slurmflash.integrations.deepspeed import enable  # noqa: E402  flash:


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", default="runs/deepspeed")
    parser.add_argument("--stage", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=20)
    parser.add_argument("--memory-steps", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--stock", action="store_true", help="without slurmflash")
    args = parser.parse_args()

    model, data = toy.Model(args.width, args.layers), toy.rows()
    config = {
        "train_micro_batch_size_per_gpu": toy.BATCH,
        "optimizer": {"type": "AdamW", "params": {"lr": 3e-3, "torch_adam": True}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 3e-3, "warmup_num_steps": 20}},
        "zero_optimization": {"stage": args.stage, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    ckpt = None if args.stock else enable(engine, args.out, memory_steps=args.memory_steps)  # flash:
    _, client_state = engine.load_checkpoint(args.out)
    tokens = client_state["tokens"] if client_state else 0

    for step in range(engine.global_steps + 1, args.steps + 1):
        torch.manual_seed(step)  # unlike slurmflash, DeepSpeed alone saves no generators
        rows = toy.batch(data, step, engine.global_rank).to(engine.device)
        engine.backward(loss := engine(rows))
        engine.step()
        tokens += rows.numel()
        if engine.global_rank == 0:
            print(f"step {step} loss {loss.item()!r} tokens {tokens}")
        persist = step % args.save_steps == 0
        if ckpt:
            engine.save_checkpoint(args.out, client_state={"tokens": tokens}, persist=persist)  # flash:
        elif persist:
            engine.save_checkpoint(args.out, client_state={"tokens": tokens})

    if ckpt:
        ckpt.close()  # optional: without it, the last commit comes just after the script has ended
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        if engine.global_rank == 0:
            print("weights", toy.fingerprint(model.parameters()))


if __name__ == "__main__":
    main()
