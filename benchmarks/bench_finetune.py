"""examples/finetune.py with a small model: its goodput with a kill every 15 s, and the cost of standbys.

Both are shares of an undisturbed run's steps in a second. All runs save at every step, and keep the cores busy. A
machine's speed drifts by more than either cost, so the three jobs take short turns, each suspended outside its own.
"""

import contextlib
import itertools
import os
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import psutil
from common import SLURMFLASH
from scripts import EXAMPLES, Script, new_folder, same_weights, under_slurmflash

KILL_EVERY_S, KILLS = 15, 6
TURN_S, KILL_TURN_S = 0.25, 1  # the turn that begins with a kill is longer than a restart
WARM_UP = 20  # steps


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


class Turns:
    """A job that runs only during its turns, and its rate of steps in that time."""

    def __init__(self, job: Script) -> None:
        self.job = job
        self.seconds = 0.0
        self._suspend()
        self._first = self._step()

    @property
    def rate(self) -> float:
        return (self._step() - self._first) / self.seconds

    def take(self, seconds: float, kill: bool = False) -> None:
        victims, began = self.job.workers()[-1:] if kill else [], time.monotonic()
        self.resume()
        for worker in victims:
            worker.kill()
        time.sleep(seconds)
        self.seconds += self._suspend() - began

    def resume(self) -> None:
        self._signal(signal.SIGCONT, self._suspended[::-1])

    def _suspend(self) -> float:
        """Returns when, which is after the search for its processes."""
        self._suspended = [self.job.process.pid, *(process.pid for process in self.job.family())]
        self._signal(signal.SIGSTOP, self._suspended)
        return time.monotonic()

    @staticmethod
    def _signal(number: int, pids: list[int]) -> None:
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _step(self) -> int:
        return self.job.steps[-1][0]


def _standby_seconds(job: Script) -> float:
    seconds = 0.0
    for process in job.family():
        with contextlib.suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:2]) if re.search("standby|next start", process.cmdline()[0]) else 0
    return seconds


def _warmed_up(job: Script, standbys: bool = True) -> Turns:
    job.step_at(WARM_UP)
    job.wait_for(lambda: not standbys or job.standbys_ready(), "its standbys")
    return Turns(job)


def measure(folder: Path) -> Iterator[str]:
    words = [EXAMPLES / "finetune.py", *_small_model(folder)]
    with contextlib.ExitStack() as jobs:
        killed = _warmed_up(jobs.enter_context(under_slurmflash(new_folder(folder), [*words, "--steps=1000000"])))
        step_s = statistics.median(after[1] - before[1] for before, after in itertools.pairwise(killed.job.steps))
        words.append(f"--steps={len(killed.job.steps) + int(1.25 * KILLS * KILL_EVERY_S / step_s)}")
        calm = _warmed_up(jobs.enter_context(under_slurmflash(new_folder(folder), words)))
        no_standbys = under_slurmflash(new_folder(folder), words, "worker.standby_memory=0")
        bare, before = _warmed_up(jobs.enter_context(no_standbys), standbys=False), _standby_seconds(calm.job)

        kills, orders = 0, itertools.cycle(itertools.permutations((killed, calm, bare)))
        while killed.seconds < KILLS * KILL_EVERY_S:
            kills += (due := killed.seconds >= (kills + 0.5) * KILL_EVERY_S)
            for turns in next(orders):
                turns.take(KILL_TURN_S if due else TURN_S, kill=due and turns is killed)
        with_kills, undisturbed, without = killed.rate, calm.rate, bare.rate
        used, restarts = _standby_seconds(calm.job) - before, killed.job.find(r"restart took (\S+) s")
        if len(restarts) != KILLS:
            raise AssertionError(f"{KILLS} kills led to {len(restarts)} restarts")

        killed.resume()
        subprocess.run([*SLURMFLASH, "stop", killed.job.folder / "run"], check=True, capture_output=True)
        killed.job.process.wait(60)
        calm.resume()
        weights = calm.job.weights()
    with under_slurmflash(killed.job.folder, words) as job:
        verdict = same_weights(weights, job.weights())

    share = with_kills / undisturbed
    yield f"goodput, a kill every {KILL_EVERY_S} s: {share:.1%} ({with_kills:.2f} of {undisturbed:.2f} steps/s)"
    yield f"its restarts took {', '.join(restarts)} s"
    yield f"filled standbys cost {1 - undisturbed / without:.1%} of the steps ({without:.2f} steps/s without them)"
    yield f"they used {used:.2f} s of CPU time in those {calm.seconds:.0f} s"
    yield f"it {verdict}"
