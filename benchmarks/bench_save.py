"""`save` and `load` of GPT-2 124M with AdamW, beside a bare `copy_` of the same tensors into warm memory."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from common import row, timed
from torch import nn

from slurmflash import Checkpointer

ROUNDS = 25


def gpt2() -> nn.Module:
    """Its tensors, without its forward pass."""
    width = 768

    def block() -> nn.Module:
        linear = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        return nn.Sequential(nn.LayerNorm(width), nn.LayerNorm(width), *(nn.Linear(*sizes) for sizes in linear))

    embeddings = nn.Embedding(50257, width), nn.Embedding(1024, width)
    return nn.Sequential(*embeddings, *(block() for _ in range(12)), nn.LayerNorm(width))


def measure(folder: Path) -> Iterator[str]:
    model = gpt2()
    optim = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optim}
    with Checkpointer(folder) as ckpt:
        ckpt.load(state)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optim.step()
        optim.zero_grad()
        tensors = [*model.state_dict().values(), *(t for entry in optim.state.values() for t in entry.values())]
        warm = [tensor.clone() for tensor in tensors]
        size = sum(tensor.nbytes for tensor in tensors)
        yield f"{size / 2**30:.2f} GiB in {len(tensors)} tensors, {torch.get_num_threads()} threads"

        def floor() -> None:
            for target, source in zip(warm, tensors, strict=True):
                target.copy_(source)

        time.sleep(5)  # the steps before a first save, during which the slots are made ready
        first = timed(lambda: ckpt.save(0, state))
        floors, saves = [], []
        for step in range(1, ROUNDS + 1):
            floors.append(timed(floor))
            saves.append(timed(lambda: ckpt.save(step, state)))  # noqa: B023
        yield row("bare copy_", floors)
        yield row("steady save", saves, floors, "copy_")
        yield row("first save", [first], floors, "copy_")
        ckpt.wait()
