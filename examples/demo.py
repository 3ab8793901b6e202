"""Trains the example on two local nodes, kills a worker, and shows the resume and what it cost."""

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from slurmflash import events
from slurmflash.store import open_store


def train(run_dir: str, steps: int, kill_at: int | None) -> str:
    """Returns the hash of the final weights."""
    command = [sys.executable, "-m", "slurmflash", "run", f"run.dir={run_dir}", "nodes.local=2", "worker.per_node=2"]
    command += ["--", str(Path(__file__).with_name("train_gpt.py")), "--steps", str(steps)]
    weights, killed, resumed = "", None, False
    # On the CPU, so that four workers fit on any machine and the two runs can be compared bit for bit.
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    ) as job:
        assert job.stdout
        for line in job.stdout:
            step = int(match[1]) if (match := re.search(r"step (\d+) loss", line)) else 0
            if kill_at and (not step or step % 10 == 0 or abs(step - kill_at) < 3):
                print(line, end="", flush=True)
            if match := re.search(r"weights (\w+)", line):
                weights = match[1]
            if killed and resumed and step:
                print(f">>> training again {time.monotonic() - killed:.2f} s after the kill, at step {step}")
                resumed = False
            resumed |= "resumed at step" in line
            if step == kill_at and not killed:
                pids = {r: p for e in events.read(open_store(run_dir)) for r, p in e.get("pids", {}).items()}
                print(f">>> kill -9 {pids['3']}  (rank 3)")
                os.kill(pids["3"], signal.SIGKILL)
                killed = time.monotonic()
    if job.returncode or (kill_at and not killed):
        sys.exit(f"the job ended with status {job.returncode}")
    return weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    steps = parser.parse_args().steps
    with tempfile.TemporaryDirectory(prefix="slurmflash-demo-") as folder:
        crashed = train(f"{folder}/crashed", steps, kill_at=max(1, steps * 2 // 5))
        print(">>> the same again, with no crash, to compare")
        calm = train(f"{folder}/calm", steps, kill_at=None)
    print(f">>> weights after the crash {crashed}, without it {calm}: {'equal' if crashed == calm else 'DIFFERENT'}")
    sys.exit(crashed != calm)


if __name__ == "__main__":
    main()
