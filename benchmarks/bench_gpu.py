"""`save` and `load` of GPT-2 124M with AdamW on a GPU, beside a bare copy to and from pinned memory."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch
from bench_save import ROUNDS, gpt2
from common import row, timed

from slurmflash import Checkpointer


def measure(folder: Path) -> Iterator[str]:
    if not torch.cuda.is_available():
        yield "there is no GPU"
        return
    model = gpt2().cuda()
    optim = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optim": optim}
    with Checkpointer(folder) as ckpt:
        ckpt.load(state)
        for parameter in model.parameters():
            parameter.grad = torch.randn_like(parameter)
        optim.step()
        size = sum(t.nbytes for t in [*model.parameters(), *(t for s in optim.state.values() for t in s.values())])
        device = torch.empty(size, dtype=torch.uint8, device="cuda")
        host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
        yield f"{size / 2**30:.2f} GiB on {torch.cuda.get_device_name()}"

        time.sleep(8)  # the steps before a first save, during which the slots are made ready
        torch.cuda.reset_peak_memory_stats()
        first = timed(lambda: ckpt.save(0, state))
        floors, saves = [], []
        for step in range(1, ROUNDS + 1):
            floors.append(timed(lambda: host.copy_(device)))
            saves.append(timed(lambda: ckpt.save(step, state)))  # noqa: B023
        extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        yield row("one copy to pinned memory", floors)
        yield row("steady save", saves, floors, "that copy")
        yield row("first save", [first], floors, "that copy")
        yield f"temporary device memory of a save: {extra} bytes"
        yield row("load from memory", [timed(lambda: ckpt.load(state)) for _ in range(5)], floors, "that copy")
