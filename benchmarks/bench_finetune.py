"""examples/finetune.py with a small model: its goodput with a kill every 15 s, and the cost of standbys.

Both are shares of an undisturbed run's steps in a second. All runs save at every step, and keep the cores busy.
"""

import contextlib
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import psutil
from common import SLURMFLASH
from scripts import EXAMPLES, Script, new_folder, same_weights, under_slurmflash

KILL_EVERY_S, KILLS = 15, 3


def _small_model(folder: Path) -> list[str]:
    import transformers

    transformers.set_seed(0)
    (text := folder / "text.txt").write_text("\n".join(topics.values())[:200_000])
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([text.read_text()], 2000, show_progress=False)
    sizes = {"n_embd": 128, "n_layer": 2, "n_head": 4, "n_positions": 64, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(tokenizer), **sizes))
    for part in (model, tokenizer):
        part.save_pretrained(folder / "model")
    return [f"--model={folder}/model", f"--text={text}"]


def _rate(job: Script, first: int, last: int) -> float:
    """Between the last times that these steps were taken."""
    at = dict(job.steps)
    return (last - first) / (at[last] - at[first])


def _standby_seconds(job: Script) -> float:
    seconds = 0.0
    for process in job.family():
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:2]) if re.search("standby|next start", process.cmdline()[0]) else 0
    return seconds


def _fill(job: Script) -> int:
    """Lets the standbys fill while the workers train. Returns the step by then."""
    job.step_at(0)
    job.wait_for(job.standbys_ready, "its standbys")
    return job.steps[-1][0]


def measure(folder: Path) -> Iterator[str]:
    words = [EXAMPLES / "finetune.py", *_small_model(folder)]
    with under_slurmflash(killed := new_folder(folder), [*words, "--steps=1000000"]) as job:
        first, began = _fill(job), time.time()
        yield f"the standbys were filled {began - job.step_at(0):.1f} s after the first step"
        for kill in range(KILLS):
            worker = job.workers()[-1]
            time.sleep(max(0, began + (kill + 0.5) * KILL_EVERY_S - time.time()))
            worker.kill()
            job.wait_for(lambda: len(job.events("workers")) > kill + 1, "a restart")  # noqa: B023
        time.sleep(max(0, began + KILLS * KILL_EVERY_S - time.time()))
        job.step_at(len(job.steps))  # the time of a restart that is still under way counts too
        last = job.steps[-1][0]
        subprocess.run([*SLURMFLASH, "stop", killed / "run"], check=True, capture_output=True)
        job.process.wait(60)
        with_kills, restarts = _rate(job, first, last), job.find(r"restart took (\S+) s")
    words.append(f"--steps={job.steps[-1][0]}")
    with under_slurmflash(killed, words) as job:  # only to export and hash the weights
        weights = job.weights()

    with under_slurmflash(new_folder(folder), words) as job:
        filled, before = _fill(job), _standby_seconds(job)
        job.wait_for(lambda: job.steps[-1][0] >= last - 5, "its last steps")
        used, calm_weights = _standby_seconds(job) - before, job.weights()
        calm, calm_s = _rate(job, filled, last), dict(job.steps)[last] - dict(job.steps)[filled]
    with under_slurmflash(new_folder(folder), words, "worker.standby_memory=0") as job:
        verdict = same_weights(calm_weights, job.weights(), weights)
        bare = _rate(job, filled, last)

    yield f"goodput, a kill every {KILL_EVERY_S} s: {with_kills / calm:.1%} ({with_kills:.2f} of {calm:.2f} steps/s)"
    yield f"its restarts took {', '.join(restarts)} s"
    yield f"filled standbys cost {1 - calm / bare:.1%} of the steps ({calm:.2f} against {bare:.2f} steps/s without)"
    yield f"they used {used:.2f} s of CPU time in those {calm_s:.0f} s"
    yield f"it {verdict}"
