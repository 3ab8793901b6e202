"""Four DDP ranks on a node, with one thread each: how much each copies, beside one rank copying everything."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import states
import torch
import torch.distributed as dist
from bench_save import READYING_S
from common import SLURMFLASH, interleaved, row, timed
from contenders import Flash, Floor


def measure(folder: Path) -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        settings = [f"run.dir={folder}/run", f"ckpt.shm_dir={shm}", "worker.per_node=4", "worker.max_restarts=0"]
        command = [*SLURMFLASH, "run", "nodes.local=1", "check.on_start=false", *settings, "--", __file__, folder, shm]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=os.environ | {"OMP_NUM_THREADS": "1"})
    yield from (folder / "figures").read_text().splitlines()


def worker(folder: Path, shm: Path) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)  # else the ranks differ, and each copies everything
    state = states.with_adamw(torch.nn.parallel.DistributedDataParallel(states.gpt2(), gradient_as_bucket_view=True))
    floor = Floor(state if (first := dist.get_rank() == 0) else {})
    with (flash := Flash(state, folder / "ckpt")).ckpt:
        flash.load()
        time.sleep(READYING_S)
        dist.barrier()
        works = {"one": lambda: (floor.save(), dist.barrier()), "all": lambda: (flash.save(), dist.barrier())}
        seconds = interleaved({name: lambda work=work: timed(work) for name, work in works.items()}, 15)
        size = sum(tensor.nbytes for tensor in states.tensors(states.plain(state)))
        shares = [path.stat().st_size / size for path in shm.rglob("*.slot")]
    lines = [
        states.describe(state),
        row("rank 0 copies everything", seconds["one"]),
        row("save on all four", seconds["all"], seconds["one"], "rank 0 alone"),
        f"{len(shares)} slots, each {min(shares):.3f} to {max(shares):.3f} of the state",
    ]
    if first:
        (folder / "figures").write_text("\n".join(lines))


if __name__ == "__main__":
    worker(*map(Path, sys.argv[1:]))
