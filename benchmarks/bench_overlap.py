"""`ckpt.overlap`: the time that `save` blocks, and the time that it adds to a step."""

import time
from collections.abc import Callable, Iterator
from pathlib import Path

import states
import torch
from bench_save import READYING_S
from common import interleaved, row, timed
from contenders import Flash, Floor

ROUNDS = 15


def compare(state: states.State, flash: Flash, passes: Callable[[], object]) -> dict[str, list[float]]:
    """`passes` stands for forward and backward, and returns when they have ended."""
    blocked = []

    def step(save: bool) -> None:
        if save:
            blocked.append(flash.save())
        passes()
        state["optim"].step()

    step(True)  # the first save blocks
    seconds = interleaved(
        {"without": lambda: timed(lambda: step(False)), "with": lambda: timed(lambda: step(True))}, ROUNDS
    )
    added = [saving - bare for saving, bare in zip(seconds["with"], seconds["without"], strict=True)]
    return {"blocked": blocked[1:], "added to a step": added}


def measure(folder: Path) -> Iterator[str]:
    state, square = states.make("gpt2"), torch.rand(1024, 1024)
    yield states.describe(state)
    floor, flash = Floor(state), Flash(state, folder, overlap=True)
    with flash.ckpt:
        flash.load()
        time.sleep(READYING_S)
        yield row("bare copy_", copies := [floor.save() for _ in range(ROUNDS)])
        kinds = {"idle cores": lambda: time.sleep(0.2), "busy cores": lambda: [square @ square for _ in range(16)]}
        for kind, passes in kinds.items():
            for name, seconds in compare(state, flash, passes).items():
                yield row(f"{name}, passes that leave {kind}", seconds, copies, "copy_")
