"""`save`, and `load` from memory, beside the peers and a bare `copy_` of the same tensors into warm memory."""

import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import states
from common import interleaved, row, rows, warm_free_memory
from contenders import Dcp, Flash, Floor, TorchSave, dlrover

ROUNDS, ROUNDS_WITH_DISK, FIRSTS = 25, 3, 3
READYING_S = 5  # the steps before a first save, during which the slots are made ready


def measure(folder: Path) -> Iterator[str]:
    for name in ("gpt2", "many"):
        (folder / name).mkdir()
        yield from one_state(name, folder / name)


def one_state(name: str, folder: Path) -> Iterator[str]:
    state = states.make(name)
    yield states.describe(state)
    floor, staged, plain = Floor(state), Dcp(state, folder / "dcp"), TorchSave(state, folder / "torch")
    with dlrover(name, folder / "dlrover") as peer:
        firsts = interleaved({"DLRover": partial(peer.ask, "save"), "DCP async": staged.save}, 1, allocates=True)
        firsts["slurmflash"] = []
        slow = interleaved({"DCP async": staged.save, "torch.save": plain.save}, ROUNDS_WITH_DISK)
        del staged
        for number in range(FIRSTS):
            warm_free_memory()
            flash = Flash(state, folder / f"flash-{number}")
            with flash.ckpt:
                flash.load()
                time.sleep(READYING_S)
                firsts["slurmflash"].append(flash.save())
                if number == FIRSTS - 1:
                    works = {"copy_": floor.save, "slurmflash": flash.save, "DLRover": partial(peer.ask, "save")}
                    saves = interleaved(works, ROUNDS)
                    works = {"copy_": floor.save, "slurmflash": flash.load, "DLRover": partial(peer.ask, "load")}
                    loads = interleaved(works, 9)
    yield row("bare copy_", copies := saves.pop("copy_"))
    yield from rows("steady save", saves | slow, copies, "copy_")
    yield from rows("first save", firsts, copies, "copy_")
    yield from rows("load from memory", loads, loads.pop("copy_"), "copy_")
