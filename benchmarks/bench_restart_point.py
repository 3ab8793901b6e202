"""From SIGKILL of a worker to the next finished step, with 8 s of set-up above `restart_point()`."""

from collections.abc import Iterator
from pathlib import Path

from common import HERE, row
from scripts import RANKS, new_folder, same_weights, under_slurmflash, without_a_launcher

KILLS = 5
SCRIPT = [HERE / "prepared_job.py", 150, 8]


def measure(folder: Path) -> Iterator[str]:
    with without_a_launcher(new_folder(folder), SCRIPT) as job:
        cold, calm = [job.step_at(0) - job.launched], job.weights()
    yield row("its cold start", cold)
    with under_slurmflash(new_folder(folder), SCRIPT) as job:
        seconds = []
        for _ in range(KILLS):
            job.step_at(len(job.steps) + 5)
            seconds.append(job.kill_to_step(job.standbys_ready))
        verdict = same_weights(calm, job.weights())
    yield row("kill to next step", seconds, cold, "its cold start")
    yield f"the set-up ran {len(job.find('set-up of rank'))} times, for {RANKS} ranks and {KILLS + 1} starts"
    yield f"it {verdict}"
