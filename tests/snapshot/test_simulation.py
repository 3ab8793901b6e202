"""The checkpoint coordinator under a simulated network, store and clock; see tests/simulation/checkpoints."""

import difflib
from pathlib import Path

import pytest
from simulation.checkpoints import schedules, script
from simulation.planting import plant
from simulation.seeds import count_fired
from simulation.world import Violation

from slurmflash.snapshot.coordinator import flush, guard, persister, restore, session
from slurmflash.snapshot.memory import pool
from slurmflash.snapshot.server import sharing
from slurmflash.snapshot.storage import commits

SCENARIOS = sorted(Path(script.__file__).with_name("scenarios").glob("*.txt"))
SEEDS = [range(100), pytest.param(range(100, 2000), marks=pytest.mark.slow)]


@pytest.mark.parametrize("seeds", SEEDS, ids=str)
def test_schedules_of_faults_keep_every_promise(seeds):
    fired = count_fired(schedules, seeds)
    for happening in [*schedules.FAULTS, *schedules.NOISE, "flush failed", "from memory", "from storage", "mirrored"]:
        assert fired[happening] > len(seeds) / 20, happening
    for event in ("replicas_differ", "guard: replay", "guard: hardware"):
        assert fired[event] > len(seeds) / 20, event


def test_a_seed_always_gives_the_same_story():
    assert schedules.run(5)[0] == schedules.run(5)[0] != schedules.run(6)[0]


# The function, a piece of its source, the mistake that replaces it, and the promise that must then be broken.
BUGS = {
    "a slot is released early": (
        (session.FolderSession, "_updated"),
        ("*filter(None, [self.whole]), ", ""),
        "released early",
    ),
    "a frozen base is released while a save needs it": (
        (pool.Pool, "_free"),
        ("all(self._free(", "any(self._free("),
        "released early",
    ),
    "a rank counts on a neighbour that has other bytes": (
        (sharing.Sharing, "_missing"),
        ("*claims[g].values()", "*(files for group in claims.values() for files in group.values())"),
        "as the ranks differ",
    ),
    "a commit is made with a marker missing": (
        (commits, "commit"),
        (" or len(markers) != markers[0].writers", ""),
        "is not whole",
    ),
    "the final flush overlooks a lost node's part": (
        (flush, "_flush_folder"),
        ("_lost_save(session, finished=tasks.world.finished)", 'None, ""'),
        "the last save",
    ),
    "the final flush waits for storage past its deadline": (
        (flush, "_flush_folder"),
        ("session.flush(deadline)", "session.flush(deadline + 10 * settings.timeout)"),
        "the flush hangs",
    ),
    "memory is preferred to a newer commit": (
        (restore.RestorePlanner, "_fetch"),
        ("memory and memory.id >= waiting[-1]", "memory"),
        "resumed from",
    ),
    "what earlier workers have left in memory is taken on trust": (
        (guard.NumericGuard, "vet"),
        ("if not self._enforces or not (", "if self._enforces or not ("),
        "although its numbers are bad",
    ),
    "the last good snapshot is not held": (
        (guard.NumericGuard, "holds"),
        ("([*self.queue, *good], [])", "([*self.queue], [])"),
        "displaced the last good",
    ),
    "a persist fails without a word": (
        (persister.Persister, "_persist_each"),
        ("self._fail(snapshot, str(error))", "pass"),
        "the persist of",
    ),
}
RARE = {"the final flush waits for storage past its deadline": 668}  # a seed to try first, which only saves time


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches_a_planted_bug(bug, monkeypatch):
    (owner, name), (right, wrong), promise = BUGS[bug]
    plant(monkeypatch, owner, name, right, wrong)
    for seed in [RARE.get(bug, 0), *range(2000)]:
        try:
            schedules.run(seed)
        except Violation as violation:
            if promise in str(violation):
                with pytest.raises(Violation, match=promise):
                    script.play(violation.__notes__[0])  # what it prints is a scenario that fails too
                return
    pytest.fail(f"no schedule broke the promise: {promise}")


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    expected = path.read_text()
    played, _ = script.play(expected)
    assert played == expected, "".join(difflib.unified_diff(expected.splitlines(True), played.splitlines(True)))
