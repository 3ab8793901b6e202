"""Time and memory at ten times the usual size: 200,000 tensors, and one tensor of over 4 GiB."""

import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch
from common import SLURMFLASH, timed, until

from slurmflash import Checkpointer

CASES = [(20_000, 256), (200_000, 256), (1, 420 << 20), (1, 4200 << 20)]  # tensors, and the bytes of each


def measure(folder: Path) -> Iterator[str]:
    for number, (count, size) in enumerate(CASES):
        place, out = folder / str(number), folder / "out.safetensors"
        done = subprocess.run(
            [sys.executable, __file__, place, str(count), str(size)], stdout=subprocess.PIPE, check=True
        )
        figures = json.loads(done.stdout)
        began, peak = time.perf_counter(), 0
        export = psutil.Popen([*SLURMFLASH, "ckpt", "export", place, out, "--force"], stdout=subprocess.DEVNULL)
        while export.poll() is None:
            peak = max(peak, export.memory_info().rss)
            time.sleep(0.02)
        assert export.returncode == 0 and out.stat().st_size > count * size
        figures |= {"export": f"{time.perf_counter() - began:.2f} s", "its peak": f"{peak >> 20} MiB"}
        yield f"{count:,} x {size:,} bytes: " + ", ".join(f"{name} {value}" for name, value in figures.items())


def one_case(folder: str, count: int, size: int) -> dict[str, str]:
    state = {f"layer{number}": torch.full((size // 4,), number + 1, dtype=torch.int32) for number in range(count)}
    last = state[f"layer{count - 1}"]
    last[-1] = -1
    with tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        with Checkpointer(folder, shm_dir=shm) as ckpt:
            seconds = {"first save": timed(lambda: ckpt.save(1, state))}
            until(lambda: all(thread.name != "slurmflash-prepare" for thread in threading.enumerate()), "the slots")
            seconds["steady save"] = min(timed(lambda: ckpt.save(1, state)) for _ in range(5))
            seconds["persist"] = timed(lambda: (ckpt.save(2, state, persist=True), ckpt.wait()))
            (saver,) = psutil.Process().children()
            saver_peak = int(Path(f"/proc/{saver.pid}/status").read_text().split("VmHWM:")[1].split()[0])
        until(lambda: not list(Path(shm).iterdir()), "the saver to clear up")
        for tensor in state.values():
            tensor.zero_()
        with Checkpointer(folder, shm_dir=shm) as ckpt:
            seconds["load from storage"] = timed(lambda: ckpt.load(state))
        until(lambda: not list(Path(shm).iterdir()), "the saver to clear up")
    assert last[-1] == -1 and last[0] == last[-2] == count
    return {name: f"{value:.2f} s" for name, value in seconds.items()} | {"saver's peak": f"{saver_peak >> 10} MiB"}


if __name__ == "__main__":
    print(json.dumps(one_case(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))))
