"""To and from MinIO on loopback, beside s5cmd, which copies a file of the same size in shared memory."""

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil
import states
from bench_save import READYING_S
from bench_storage import load_anew
from common import HERE, SLURMFLASH, TOOLS, interleaved, rows, timed, warm_free_memory
from contenders import Flash, Floor

sys.path.insert(0, str(HERE.parent / "tests"))
from harness.s3 import S3Server

ROUNDS = 5


@contextlib.contextmanager
def minio(folder: Path) -> Iterator[str]:
    """A bucket, with the environment set for it."""
    (folder / "minio").mkdir()
    server, before = S3Server(folder / "minio"), os.environ.copy()
    os.environ |= server.env | {"AWS_EC2_METADATA_DISABLED": "true"}
    try:
        yield f"s3://{server.bucket()}"
    finally:
        server.stop()
        os.environ.clear()
        os.environ |= before


def watch_savers(peak: list[int], done: threading.Event) -> None:
    """Their memory beside the slots."""
    while not done.wait(0.1):
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if "slurmflash.snapshot.server.saver" in " ".join(child.cmdline()):
                    peak[0] = max(peak[0], (memory := child.memory_info()).rss - memory.shared)


def load_in_a_job(folder: Path, place: str) -> float:
    """An agent starts its S3 client while its workers import torch. Without one, the `load` has to."""
    settings = [f"run.dir={tempfile.mkdtemp(dir=folder)}", f"ckpt.dir={place}", "check.on_start=false"]
    command = [*SLURMFLASH, "run", *settings, f"worker.env.OMP_NUM_THREADS={os.cpu_count()}", "--", __file__]
    console = subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT).stdout
    return float(re.findall(r"loaded from storage in (\S+)", console)[0])


def measure(folder: Path) -> Iterator[str]:
    state, peak, done = states.make("gpt2"), [0], threading.Event()
    yield states.describe(state)
    threading.Thread(target=watch_savers, args=(peak, done), daemon=True).start()
    with minio(folder) as bucket, tempfile.TemporaryDirectory(dir="/dev/shm") as shm:
        Floor(state).write(file := Path(shm, "file"))

        def s5cmd(source: object, target: object) -> float:
            command = [TOOLS / "s5cmd/bin/s5cmd", "--endpoint-url", os.environ["AWS_ENDPOINT_URL"], "cp"]
            return timed(lambda: subprocess.run([*command, source, target], check=True, stdout=subprocess.DEVNULL))

        with (flash := Flash(state, f"{bucket}/flash", keep=ROUNDS)).ckpt:
            flash.load()
            time.sleep(READYING_S)
            up = interleaved(
                {"s5cmd": lambda: s5cmd(file, f"{bucket}/file"), "slurmflash": flash.commit}, ROUNDS, allocates=True
            )
        works = {
            "s5cmd": lambda: file.unlink() or s5cmd(f"{bucket}/file", file),
            "slurmflash": lambda: load_in_a_job(folder, f"{bucket}/flash"),
            "slurmflash without an agent": lambda: load_anew(state, f"{bucket}/flash"),
        }
        down = interleaved(works, ROUNDS, allocates=True)
    done.set()
    yield from rows("save to commit", up, up["s5cmd"], "s5cmd")
    yield from rows("load", down, down["s5cmd"], "s5cmd")
    yield f"the saver's largest memory beside its slots: {peak[0] >> 20} MiB"


if __name__ == "__main__":
    with (worker := Flash(states.make("gpt2"), None)).ckpt as checkpointer:
        warm_free_memory()
        seconds = worker.load()
        print(f"loaded from {checkpointer.resumed and checkpointer.resumed.source} in {seconds}")
