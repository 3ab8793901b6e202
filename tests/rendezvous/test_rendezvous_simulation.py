"""The decision code under a simulated store and clock; see tests/simulation."""

import difflib
from pathlib import Path

import pytest
from simulation import flaky, schedules, script
from simulation.planting import plant
from simulation.scale import Fleet
from simulation.seeds import count_fired
from simulation.world import Violation, World

from slurmflash.rendezvous import admission, core, liveness, log, rules
from slurmflash.rendezvous.records import Phase, Policy

SCENARIOS = sorted(Path(script.__file__).with_name("scenarios").glob("*.txt"))


@pytest.mark.parametrize(
    "seeds",
    [
        range(150),
        pytest.param(range(150, 1500), marks=pytest.mark.slow),
        pytest.param(range(1500, 5000), marks=pytest.mark.further),
    ],
    ids=str,
)
def test_schedules_of_faults_keep_every_rule(seeds):
    fired = count_fired(schedules, seeds)
    for fault in [*schedules.FAULTS, *schedules.NOISE, "request in an outage", "request granted", "commit"]:
        assert fired[fault] > len(seeds) / 20, fault
    assert fired["waited for an edit"] > len(seeds) / 40
    assert fired["recovered"] > len(seeds) * 0.75  # the rest were stopped, gave up or lost every node
    assert fired["pruned number used again"] or len(seeds) < 1000


def test_an_agent_that_left_does_not_hide_its_successor_whose_clock_is_behind():
    world = World(Policy(least=2, most=2, dead_after=5))
    first = world.start("n0", skew=3600)
    world.until(lambda: first.state, "its admission", 1, step=0.001)
    first.leave()
    world.start("n1")
    world.run(6)
    successor = world.start("n0")
    world.run(10)
    assert world.head.phase is Phase.RUNNING and world.head.members[0] == successor.me


def test_a_seed_always_gives_the_same_history():
    assert schedules.run(5).story == schedules.run(5).story != schedules.run(6).story


# The function, a piece of its source, the mistake that replaces it, and the rule that must then be broken.
BUGS = {
    "a proposer trusts its own record": (
        (log.StateLog, "append"),
        ("yield from self.look()", "self.newest = proposal"),
        "two memberships",
    ),
    "a new generation keeps the attempt's number": (
        (rules, "conclude"),
        ("state.attempt + 1", "max(state.attempt, 0)"),
        "a commit mixes generations",
    ),
    "silence counts while the store is away": (
        (liveness.Silence, "forget"),
        ("self._last.clear()", "pass"),
        "was condemned",
    ),
    "an echo counts as a failure": (
        (rules, "_judge"),
        (' or (first.secondary and state.cause.kind != "failure")', ""),
        "a restart was used up",
    ),
    "a node that dies while forming is waited for": (
        (rules, "awaited"),
        (" and member.id not in responses.gone", ""),
        "no progress",
    ),
    "a rival does not listen for heartbeats": (
        (admission.Admission, "_outlive"),
        ("member.id in self._silence.dead", "True"),
        "was condemned",
    ),
    "marks are never pruned": (
        (log.StateLog, "garbage"),
        ("int(name) < state.generation", "False"),
        "old records to be pruned",
    ),
    "a spare never asks to be a member": (
        (core.Participant, "_stand_by"),
        ("size < state.target", "False"),
        "no progress",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("bug", BUGS)
def test_the_simulation_catches_a_planted_bug(bug, monkeypatch):
    (owner, name), (right, wrong), rule = BUGS[bug]
    plant(monkeypatch, owner, name, right, wrong)
    for seed in range(2000):
        try:
            schedules.run(seed)
        except Violation as violation:
            if rule in str(violation).partition("\n")[0]:
                return
    pytest.fail(f"no schedule broke the rule: {rule}")


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: path.stem)
def test_scenario(path):
    expected = path.read_text()
    played = script.play(expected)
    assert played == expected, "".join(difflib.unified_diff(expected.splitlines(True), played.splitlines(True)))


def test_requests_at_rest_do_not_grow_with_the_job_and_a_restart_costs_the_same_per_node():
    rates = []
    for size in (4, 200):
        fleet = Fleet(size)
        fleet.form()
        fleet.wait(8)
        rates.append(fleet.rest(10)[1])
        for cost, requests, names in [(fleet.restart(), 18, 40), (fleet.finish(), 30, 80)]:
            assert cost.requests.total() < requests * (size + 1) and cost.names < names * (size + 1)
    assert rates[0] == rates[1] == 5


@pytest.mark.parametrize("kind", flaky.KINDS)
@pytest.mark.parametrize(
    ("size", "count"),
    [(1, 100), (2, 100), (8, 20), (128, 1), pytest.param(1024, 2, marks=pytest.mark.further)],
)
def test_a_store_that_fails_one_request_in_twenty_does_not_delay_the_news_of_a_dead_node(size, count, kind):
    fired = 0
    for seed in range(count):
        seconds, world = flaky.replace_a_node(seed, size, kind)  # which fails if a live node is condemned
        assert 0.9 * world.policy.dead_after < seconds < 2 * world.policy.dead_after, seed
        assert (world.head.attempt, len(world.head.members), len(world.head.lost)) == (1, size, 1), seed
        fired += world.fired[kind]
    assert fired > 2 * size * count


def test_a_store_that_is_away_or_slow_is_not_flooded_with_tries():
    world = World(Policy(least=2, most=2))
    world.start("n0")
    world.start("n1")
    world.run(10)
    world.away_until = world.now + 100
    world.run(100)
    assert 2 * 90 < world.fired["request in an outage"] < 2 * 110  # one for each agent and tick

    world.latency = lambda: 3
    world.run(600)
    assert 0 < world.fired["request given up"] <= 2 * 3 * 4  # for each agent and method, until it knows the pace
    assert world.head.attempt == 0 and not any(agent.participant.away for agent in world.living())


def test_a_rack_that_dies_with_its_own_watchers_is_left_behind_at_once():
    fleet = Fleet(100, least=40, dead_after=5)
    fleet.form()
    cost, noticed = fleet.lose(range(50))
    assert len(fleet.world.head.members) == 51 and fleet.world.head.failures == 0
    assert noticed + cost.seconds < 4 * 5
