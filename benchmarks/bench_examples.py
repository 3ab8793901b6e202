"""From SIGKILL of a worker to the next finished step, for the frameworks' examples as they are.

EXAMPLES=lightning,deepspeed in the environment picks some of them.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from common import row
from launchers import PEERS
from scripts import EXAMPLES, new_folder, same_weights, started, under_slurmflash, without_a_launcher

KILLS, STEPS = 3, 150
LINES = {"transformers": 1, "lightning": 2, "deepspeed": 1}  # by which a step has ended; Lightning's comes before it
# Without the first, torchrun's restarts often stall. The examples import slurmflash, which ft_launcher's Python lacks.
PEERS_ENV = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": 1, "PYTHONPATH": EXAMPLES.parent}


def measure(folder: Path) -> Iterator[str]:
    for name in os.environ.get("EXAMPLES", ",".join(LINES)).split(","):
        words, lines = [EXAMPLES / f"train_{name}.py", f"--steps={STEPS}", "--out=out"], LINES[name]
        with without_a_launcher(new_folder(folder), [*words, "--stock"]) as job:
            cold, calm = [job.step_at(lines - 1) - job.launched], job.weights()
        yield row(f"{name}, its cold start", cold)

        peers = {}
        for peer in ("torchrun", "ft_launcher"):
            with started([*PEERS[peer], *words, "--stock"], new_folder(folder), **PEERS_ENV) as job:
                job.step_at(25)  # it has a checkpoint by then
                peers[peer] = [job.kill_to_step(lines=lines)]
            yield row(f"{name}, kill to next step, {peer}", peers[peer], cold, "its cold start")

        with under_slurmflash(new_folder(folder), words) as job:
            seconds = []
            for _ in range(KILLS):
                job.step_at(len(job.steps) + 5)
                seconds.append(job.kill_to_step(job.standbys_ready, lines=lines))
            verdict = same_weights(calm, job.weights())
        best = min(peers, key=peers.__getitem__)
        yield row(f"{name}, kill to next step, slurmflash", seconds, cold, "its cold start")
        yield row(f"{name}, kill to next step, slurmflash", seconds, peers[best], best)
        yield f"{name}, its last restart: {job.find(r'restart took (.*?[)])')[-1]}"
        yield f"{name} {verdict}"
