"""Trains a small GPT with Accelerate. The lines for slurmflash are marked "flash:".

slurmflash run worker.per_node=2 -- examples/train_accelerate.py
slurmflash run worker.per_node=2 worker.accelerate_config=fsdp.yaml -- examples/train_accelerate.py
"""

import argparse
import os
from pathlib import Path

import on_cpu
import torch
import toy
from accelerate import Accelerator

from slurmflash.integrations.accelerate import enable  # flash:


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", default="runs/accelerate")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=20)
    parser.add_argument("--memory-steps", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--stock", action="store_true", help="without slurmflash")
    args = parser.parse_args()

    on_cpu.accelerate(sharded="ACCELERATE_USE_FSDP" in os.environ)
    accelerator = Accelerator()
    model, data = toy.Model(args.width, args.layers), toy.rows()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 3e-3))
    accelerator.print(f"training as {accelerator.distributed_type.value}")

    ckpt = None if args.stock else enable(accelerator, args.out, memory_steps=args.memory_steps)  # flash:
    if ckpt:
        resumed = accelerator.load_state()  # flash:
    elif resumed := max(Path(args.out).glob("step_*"), key=step_of, default=None):
        accelerator.load_state(resumed)

    for step in range(step_of(resumed) + 1 if resumed else 1, args.steps + 1):
        accelerator.backward(loss := model(toy.batch(data, step, accelerator.process_index).to(accelerator.device)))
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step} loss {loss.item()!r}")
        persist = step % args.save_steps == 0
        if ckpt:
            accelerator.save_state(f"{args.out}/step_{step}", persist=persist)  # flash:
        elif persist:
            accelerator.save_state(f"{args.out}/step_{step}")

    if ckpt:
        ckpt.close()  # optional: without it, the last commit comes just after the script has ended
    accelerator.print("weights", toy.fingerprint(model.parameters()))


def step_of(folder: str | Path) -> int:
    return int(str(folder).rpartition("_")[2])


if __name__ == "__main__":
    main()
