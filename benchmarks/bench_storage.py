"""From `save` to the commit in a folder, and a verified `load` from there with a cold page cache."""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import states
from bench_save import READYING_S
from common import interleaved, row, rows, until
from contenders import Dcp, Flash, Floor, TorchSave, dlrover, forget

ROUNDS = 5


def load_anew(state: states.State, place: Path | str) -> float:
    """On empty shared memory."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        with (flash := Flash(state, place, shm_dir=shm)).ckpt as ckpt:
            seconds = flash.load()
        assert ckpt.resumed and ckpt.resumed.source == "storage"
        until(lambda: not any(Path(shm).iterdir()), "the saver to clear up")
    return seconds


def measure(folder: Path) -> Iterator[str]:
    state = states.make("gpt2")
    yield states.describe(state)
    floor, staged, plain = Floor(state), Dcp(state, folder / "dcp"), TorchSave(state, folder / "torch")
    flash = Flash(state, folder / "flash", keep=ROUNDS)
    with flash.ckpt, dlrover("gpt2", folder / "dlrover") as peer:
        flash.load(), peer.ask("save"), staged.save(), plain.save()
        time.sleep(READYING_S)
        works = {"slurmflash": flash.commit, "DLRover": partial(peer.ask, "commit"), "DCP async": staged.commit}
        commits = interleaved({"floor": partial(floor.write, folder / "floor"), **works}, ROUNDS, allocates=True)
    yield row("write and fsync", writes := commits.pop("floor"))
    yield from rows("save to commit", commits, writes, "write and fsync")

    works = {
        "slurmflash": lambda: forget(folder / "flash") or load_anew(state, folder / "flash"),
        "dcp.load": lambda: forget(staged.folder) or staged.load(),
        "torch.load": lambda: forget(plain.folder) or plain.load(),
    }
    loads = interleaved(works, ROUNDS, allocates=True)
    yield from rows("load from a folder", loads, loads["torch.load"], "torch.load")
