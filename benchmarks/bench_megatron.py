"""The stall of a save in Megatron-Core and in torchtitan, beside their own default and async saves.

On a CPU, Megatron's async save copies nothing: it forks, and the next step pays for each page that it changes. So each
save is also timed together with the optimizer step after it, less such a step alone.
"""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from common import HERE, row, timed

ROUNDS = 5
Saver = tuple[Callable[[int], object], Callable[[], object]]  # begins a save; waits until it is in storage


def measure(folder: Path) -> Iterator[str]:
    """Each has a process of its own, as Megatron's stand-ins for CUDA change torch."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(HERE.parent / "examples"), str(HERE.parent)])}
    for name in ("megatron", "torchtitan"):
        done = subprocess.run([sys.executable, __file__, name, folder / name], env=env, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the benchmark of {name} failed:\n{done.stderr}")
        yield from (line.removeprefix("> ") for line in done.stdout.splitlines() if line.startswith("> "))


def compare(title: str, savers: dict[str, Saver], step: Callable[[], object], folder: Path) -> None:
    stalls: dict[str, list[float]] = {name: [] for name in savers}
    costs: dict[str, list[float]] = {name: [] for name in savers}
    for number in range(1, ROUNDS + 2):
        alone = min(timed(step) for _ in range(2))
        for name, (save, wait) in savers.items():
            stalls[name].append(timed(lambda: save(number)))  # noqa: B023
            costs[name].append(stalls[name][-1] + timed(step) - alone)
            wait()
            if name != "slurmflash":
                shutil.rmtree(folder / name)
        time.sleep(3 if number == 1 else 0)  # the steps after a first save, during which slots are made ready
    size = sum(file.stat().st_size for file in folder.glob(f"slurmflash/**/step-{ROUNDS + 1}/*/*.distcp"))
    print(f"> {title}: {size / 1e6:.0f} MB")
    for what, times in {"stall": stalls, "with the next step": costs}.items():
        ours = times["slurmflash"][1:]
        print(f"> {row(f'{what}: slurmflash', ours)}")
        for name in list(savers)[:-1]:
            print(f"> {row(f'{what}: {name}', times[name][1:], ours, 'slurmflash')}")
    print("> first save: " + ", ".join(f"{name} {times[0]:.3f} s" for name, times in stalls.items()))


def megatron(folder: Path) -> None:
    import train_megatron as example
    from megatron.core import dist_checkpointing
    from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue

    example.join(args := example.parse_args(["--width=1024", "--layers=3", "--batch=1", "--context=8"]))
    training = example.Training(args)
    ckpt = example.MegatronCheckpointer(folder / "slurmflash", retain_interval=1000, keep=1)
    ckpt.load(training.sharded_state)
    training.step(1)
    calls = AsyncCallsQueue()

    def stock(name: str, **options: bool) -> object:
        (folder / name).mkdir()
        return dist_checkpointing.save(training.sharded_state(), str(folder / name), **options)

    savers: dict[str, Saver] = {
        "default": (lambda _: stock("default"), lambda: None),
        "async": (
            lambda _: calls.schedule_async_request(stock("async", async_sharded_save=True)),
            lambda: calls.maybe_finalize_async_calls(blocking=True),
        ),
        "slurmflash": (lambda step: ckpt.save(step, training.sharded_state, persist=True), ckpt.wait),
    }
    compare("Megatron-Core", savers, training.optimizer.optimizer.step, folder)
    ckpt.close()


def torchtitan(folder: Path) -> None:
    import torch
    import train_torchtitan as example
    from torchtitan.components.checkpointer import CheckpointManager

    example.join()
    args = example.parse_args(["--width=2048", "--layers=12", f"--output-dir={folder}"])
    training = example.Training(
        args, example.CheckpointManager.Config(folder="slurmflash", interval=1, keep_latest_k=2)
    )
    training.checkpointer.load()
    training.train_step()
    for parameter in training.model.parameters():
        parameter.grad = torch.randn_like(parameter)
    savers: dict[str, Saver] = {}
    for name, mode in {"default": "disabled", "async": "async"}.items():
        manager = training.build(CheckpointManager.Config(folder=name, interval=1, keep_latest_k=0, async_mode=mode))
        savers[name] = (manager.save, manager.maybe_wait_for_saving)
    savers["slurmflash"] = (training.checkpointer.save, training.checkpointer.wait)
    compare("torchtitan", savers, training.optimizers.step, folder)
    training.checkpointer.close()


if __name__ == "__main__":
    Path(sys.argv[2]).mkdir()
    {"megatron": megatron, "torchtitan": torchtitan}[sys.argv[1]](Path(sys.argv[2]))
