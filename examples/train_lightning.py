"""Trains a small GPT with Lightning. The lines for slurmflash are marked "flash:".

slurmflash run nodes.local=2 -- examples/train_lightning.py
python examples/train_lightning.py
"""

import argparse
import os

import lightning
import torch
import toy
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

from slurmflash.integrations.lightning import enable  # flash:


class Module(lightning.LightningModule):
    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model, self.data = toy.Model(width, layers), toy.rows()

    def training_step(self, *_: object) -> torch.Tensor:
        # Lightning saves no position of a plain DataLoader, so here the step picks the data.
        step = self.global_step + 1
        torch.manual_seed(step)  # unlike slurmflash, Lightning alone saves no generators
        loss = self.model(toy.batch(self.data, step, self.global_rank).to(self.device))
        self.print(f"step {step} loss {loss.item()!r}")
        return loss

    def validation_step(self, rows: torch.Tensor) -> None:
        self.log("val_loss", self.model(rows), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 3e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", default="runs/lightning", help="a folder or s3://...")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=20, help="the length of an epoch")
    parser.add_argument("--memory-steps", type=int, default=1)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--stock", action="store_true", help="without slurmflash")
    args = parser.parse_args()

    module = Module(args.width, args.layers)
    trainer = lightning.Trainer(
        devices=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        num_nodes=int(os.environ.get("GROUP_WORLD_SIZE", 1)),  # it may differ at each start
        strategy="ddp" if "RANK" in os.environ else "auto",
        max_steps=args.steps,
        limit_train_batches=args.save_steps,
        callbacks=[ModelCheckpoint(args.out, monitor="val_loss", save_top_k=2, save_last=True)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if not args.stock:
        enable(trainer, memory_steps=args.memory_steps)  # flash:
    trainer.fit(module, DataLoader(module.data), DataLoader(module.data[:16], toy.BATCH), ckpt_path="last")
    if trainer.is_global_zero:
        print("best", trainer.checkpoint_callback.best_model_path)
        print("weights", toy.fingerprint(module.parameters()))


if __name__ == "__main__":
    main()
