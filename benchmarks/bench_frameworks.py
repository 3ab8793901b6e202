"""How long training stands still for a checkpoint in DeepSpeed, Trainer, Accelerate and Lightning.

Each case is a process of its own, with one rank and about 600 MB of weights and AdamW state. It saves to storage at
every second step, and rests before each save so that no write of the last one is still going on.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from common import HERE, row, timed

WIDTH, LAYERS, SAVES, REST_S = 768, 7, 5, 1.5
STEPS = range(1, 2 * SAVES + 1)
PEERS = {"deepspeed": ["async"], "transformers": [], "accelerate": [], "lightning": ["async"]}
FLASH = {"memory_steps": 1000}


def measure(folder: Path) -> Iterator[str]:
    for name, more in PEERS.items():
        stalls = {mode: _case(name, mode, folder / f"{name}-{mode}") for mode in ("default", *more, "slurmflash")}
        first, *steady = stalls.pop("slurmflash")
        for mode, seconds in stalls.items():
            yield row(f"{name}, {mode}", seconds)
            yield row(f"{name}, slurmflash", steady, seconds, mode)
        yield row(f"{name}, slurmflash, first save", [first], stalls["default"], "default")


def _case(name: str, mode: str, out: Path) -> list[float]:
    done = subprocess.run([sys.executable, __file__, name, mode, str(out)], capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise RuntimeError(f"{name}, {mode}: {done.stderr}")
    shutil.rmtree(out)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("stalls "))[7:])


def deepspeed(mode: str, out: str) -> Iterator[float]:
    on_cpu.deepspeed()
    import deepspeed

    from slurmflash.integrations.deepspeed import enable

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    os.environ |= {"LOCAL_RANK": "0", "CROSS_RANK": "0", "CROSS_SIZE": "1"}  # as DeepSpeed's launcher sets them
    model, data = toy.Model(WIDTH, LAYERS), toy.rows()
    config = {"train_batch_size": toy.BATCH, "optimizer": {"type": "AdamW", "params": {"torch_adam": True}}}
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": 1e7}
    if mode == "async":
        config["checkpoint"] = {"writer": {"type": "python", "decoupled": True}}
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    ckpt = enable(engine, out, total_limit=2, **FLASH) if mode == "slurmflash" else None
    stall = 0.0
    for step in [*STEPS, STEPS.stop]:
        engine.backward(engine(toy.batch(data, step, 0)))
        if step % 2 and step > 1:  # the decoupled writer copies nothing, so the next optimizer step waits for it
            yield stall + (timed(engine._commit_decoupled_checkpoint) if mode == "async" else 0)
        engine.step()
        if step % 2 == 0:
            time.sleep(REST_S)
            stall = timed(lambda: engine.save_checkpoint(out))
        elif ckpt:
            engine.save_checkpoint(out, persist=False)
    engine.destroy()


def accelerate(mode: str, out: str) -> Iterator[float]:
    from accelerate import Accelerator

    from slurmflash.integrations.accelerate import enable

    accelerator, model, data = Accelerator(), toy.Model(WIDTH, LAYERS), toy.rows()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    ckpt = enable(accelerator, out, **FLASH) if mode == "slurmflash" else None
    for step in STEPS:
        accelerator.backward(model(toy.batch(data, step, 0)))
        optimizer.step()
        if step % 2 == 0:
            time.sleep(REST_S)
            yield timed(lambda: accelerator.save_state(f"{out}/step_{step}"))  # noqa: B023
        elif ckpt:
            accelerator.save_state(f"{out}/step_{step}", persist=False)


class Stopwatch:
    def __init__(self) -> None:
        self.stalls: list[float] = []

    def start(self, step: int) -> None:
        time.sleep(REST_S if step % 2 == 0 else 0)
        self._began = time.perf_counter()

    def stop(self, step: int) -> None:
        self.stalls += [time.perf_counter() - self._began] if step % 2 == 0 else []


def transformers(mode: str, out: str) -> Iterator[float]:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    from slurmflash.integrations.transformers import enable

    class Timing(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            watch.start(state.global_step)

        def on_save(self, args, state, control, **_):
            watch.stop(state.global_step)

    watch, model = Stopwatch(), GPT2LMHeadModel(GPT2Config(vocab_size=256, n_embd=WIDTH, n_layer=LAYERS))
    args = TrainingArguments(out, max_steps=len(STEPS), save_steps=2, per_device_train_batch_size=1, use_cpu=True)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in toy.rows()[:100]]
    trainer = Trainer(model, args, train_dataset=rows, callbacks=[Timing()])
    if mode == "slurmflash":
        enable(trainer, wait_for_on_save=False, **FLASH)
    trainer.train()
    yield from watch.stalls


def lightning(mode: str, out: str) -> Iterator[float]:
    from lightning import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.plugins import AsyncCheckpointIO

    from slurmflash.integrations.lightning import enable

    class Module(LightningModule):
        def training_step(self, rows):
            return self.model(rows)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

        def on_train_batch_end(self, *_):  # after all callbacks
            watch.stop(self.global_step)

    class Timing(Callback):
        def on_train_batch_end(self, trainer, *_):  # before ModelCheckpoint's
            watch.start(trainer.global_step)

    watch, module = Stopwatch(), Module()
    module.model = toy.Model(WIDTH, LAYERS)
    callbacks = [Timing(), ModelCheckpoint(out, every_n_train_steps=2, save_top_k=-1)]
    plugins = [AsyncCheckpointIO()] if mode == "async" else []
    trainer = Trainer(
        max_steps=len(STEPS), callbacks=callbacks, plugins=plugins, logger=False, enable_progress_bar=False
    )
    if mode == "slurmflash":
        enable(trainer, **FLASH)
    trainer.fit(module, torch.utils.data.DataLoader(toy.rows()))
    yield from watch.stalls


if __name__ == "__main__":
    sys.path.insert(0, str(HERE.parent / "examples"))
    import on_cpu
    import torch
    import toy

    print("\nstalls", json.dumps(list(globals()[sys.argv[1]](*sys.argv[2:]))))
