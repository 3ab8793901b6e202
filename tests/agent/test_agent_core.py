"""The agent's state machine in the simulator: each of its deadlines, and whole jobs over all three cores."""

import pytest
from simulation import schedules, whole_job
from simulation.planting import plant
from simulation.seeds import count_fired
from simulation.world import Violation, World

from slurmflash.agent.core import AgentCore
from slurmflash.agent.messages import CheckpointStatus
from slurmflash.errors import Status
from slurmflash.rendezvous import control
from slurmflash.rendezvous.records import Phase, Policy, Update


def job(grace=0, **first):
    """Two nodes that train. `first` are attributes of n0's agent."""
    world = World(Policy(least=2, most=2, dead_after=5, timeout=60, max_restarts=1, edit_timeout=100, grace=grace))
    agents = world.start("n0"), world.start("n1")
    vars(agents[0]).update(first)
    world.until(lambda: all(agent.workers for agent in agents), "workers", 5, step=0.1)
    return world, *agents


def seconds_until(world, condition):
    began = world.now
    world.until(condition, "the deadline", 5000, step=0.1)
    return pytest.approx(world.now - began, abs=1.5)


def test_workers_that_are_never_forked_fail_the_attempt():
    world, first, _ = job(forks=False)
    world.failures = 1
    assert seconds_until(world, lambda: world.head.attempt == 1) == 1800
    assert "it was not forked within 1800 s" in world.head.cause.text and world.head.cause.failure.node == first.name


def test_workers_that_outlive_sigkill_are_left_behind():
    world, first, second = job(slow_to_end=10**6)
    world.failures = second.fail("ValueError")
    assert seconds_until(world, lambda: world.head.attempt == 1) == 20
    assert first.warnings == ["worker processes [1] survive SIGKILL; they may be stuck in a driver"]


def test_workers_that_never_reach_a_save_are_stopped_without_it():
    world, *agents = job()
    for agent in agents:
        agent.checkpoints.train = lambda state: True
    world.ask(control.stop)
    assert seconds_until(world, lambda: world.head.phase is Phase.CLOSED) == world.park_timeout


@pytest.mark.parametrize("status", [CheckpointStatus(used=True), CheckpointStatus(parked=True, mirroring=True)])
def test_a_signalled_node_waits_half_its_grace_for_a_save_and_its_mirror_and_then_commits(status):
    world, *agents = job(grace=40)
    for agent in agents:
        agent.checkpoints.status = lambda: status
    agents[1].leave()
    assert seconds_until(world, lambda: not agents[1].workers) == 20
    assert seconds_until(world, lambda: not agents[1].alive) == 5.5 and world.head.saved


@pytest.mark.parametrize(("runs_for", "update"), [(90, Update.FAILED), (110, None)])
def test_new_code_whose_saves_cannot_be_seen_counts_as_working_after_a_while(runs_for, update):
    world, *agents = job()
    for agent in agents:
        agent.checkpoints.status = CheckpointStatus
    world.ask(control.restart)
    world.until(lambda: world.head.attempt == 1, "the restart", 70)
    world.run(runs_for)
    world.failures = agents[1].fail("ValueError")
    world.run(5)
    assert (world.head.update, world.head.failures) == (update, 0 if update else 1)


def test_a_done_file_that_cannot_be_looked_up_fails_the_job():
    world, first, second = job(may_finish=False)
    second.may_finish, world.work_is_done = False, True
    assert seconds_until(world, lambda: not world.living()) == 63
    assert first.outcome.status == Status.FAILED and "60 s (rdzv.timeout) for run.done_file" in first.outcome.text


def test_training_needs_no_store_but_a_restart_waits_for_it_only_so_long():
    world, first, second = job()
    world.away_until = 10**6
    world.run(500)
    assert first.workers.running and len(first.warnings) == 1
    first.fail("ValueError")
    assert seconds_until(world, lambda: not first.alive) == 60
    assert first.outcome.text.endswith("for run.dir: the store is away; rank 0 on n0 failed: ValueError")
    assert second.workers.running


def test_a_plugin_may_hold_the_start_back():
    world = World(Policy(least=1, most=1))
    agent = world.start("n0")
    agent.may_start = False
    world.run(30)
    assert world.head.phase is Phase.RUNNING and not agent.workers
    agent.may_start = True
    agent.step()
    assert agent.workers


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 2000), marks=pytest.mark.slow)], ids=str)
def test_whole_jobs_keep_the_promises_of_all_three_cores(seeds):
    fired = count_fired(whole_job, seeds)
    for happening in [*whole_job.WholeJob.faults, "commit", "flushed", "from memory", "mirrored", "lose"]:
        assert fired[happening] > len(seeds) // 40, happening
    assert fired["recovered"] > len(seeds) / 2
    assert (fired["flush failed"] and fired["from storage"]) or len(seeds) < 1000


# The method, a piece of its source, the mistake that replaces it, the simulation, and the rule that must be broken.
BUGS = {
    "slots are deleted whatever the flush says": ("step", "not settled", "False", whole_job, "slots are deleted"),
    "nobody flushes": ("_enter", "state.members[:1] == (self._me,)", "False", whole_job, "no progress"),
    "a late node keeps its old workers": (
        "_adopt",
        "not self._stop_workers(0)",
        "False",
        schedules,
        "old work",
    ),
    "an agent leaves its workers behind": ("step", " and self._stop_workers(0)", "", schedules, "an agent exits"),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches_a_planted_bug(bug, monkeypatch):
    name, right, wrong, simulation, rule = BUGS[bug]
    plant(monkeypatch, AgentCore, name, right, wrong)
    with pytest.raises(Violation, match=f"^{rule}"):
        for seed in range(2000):
            simulation.run(seed)
