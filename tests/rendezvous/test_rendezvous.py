"""The rendezvous on a real folder: its stored format, and records that are damaged, foreign or newer."""

import json
import math
import shutil
import threading
from types import SimpleNamespace

import pytest
from harness import ROOT, until
from harness.jobs import cli
from msgspec.structs import replace

from slurmflash import events
from slurmflash.agent import identity
from slurmflash.agent.environment import for_workers
from slurmflash.agent.plugins import connectivity
from slurmflash.config.load import load
from slurmflash.errors import StoreError
from slurmflash.rendezvous import control, rules
from slurmflash.rendezvous.core import Local, Participant
from slurmflash.rendezvous.driver import Executor, newest_state
from slurmflash.rendezvous.log import StateLog
from slurmflash.rendezvous.records import Cause, Exclusion, Failure, Join, Launch, Member, Phase, Policy, State, log_key
from slurmflash.rendezvous.requests import Call, Clock, Try
from slurmflash.store import open_store
from slurmflash.store.records import decode, encode

POLICY = Policy(least=1, most=1)


@pytest.fixture
def sample(tmp_path):
    """Two nodes and a spare, whose job finished after one failure."""
    return shutil.copytree(ROOT / "tests/samples/format-1/run", tmp_path / "sample")


def form(store):
    """One agent starts a launch. Returns it, and its warnings."""
    agent, warnings = Participant(Member(name="n0", incarnation="1"), Launch(id="new"), POLICY), []
    executor = Executor(store, warnings.append)
    for _ in range(6):
        executor.run(agent.round(Local(ready=agent.state.seq if agent.state else -1)))
    return agent, warnings


def test_the_stored_sample_of_format_1_opens_and_resumes(sample):
    store = open_store(str(sample))
    states = [decode(State, path.read_bytes(), path.name) for path in sorted(sample.glob("rdzv/log/*"))]
    assert " ".join(state.phase for state in states) == "forming running forming running saving closed"
    assert [member.name for member in (*states[3].members, *states[3].spares)] == ["local0", "local1", "local2"]
    assert (states[3].generation, states[3].attempt, states[3].failures) == (3, 1, 1)
    assert newest_state(store) == states[5] and states[5].outcome.status == 0
    joins = [decode(Join, path.read_bytes(), path.name) for path in sorted(sample.glob("rdzv/marks/2/*"))]
    assert [join.failure and join.failure.summary for join in joins] == [None, "exit status 7", None]
    assert identity.run_identity(store).id == "7ec78af49185d2ee"
    assert [event["status"] for event in events.read(store) if event["kind"] == "exit"] == [0, 0, 0]

    agent, warnings = form(store)
    assert (agent.state.phase, agent.state.generation, agent.state.attempt, warnings) == (Phase.RUNNING, 7, 2, [])


DAMAGE = {
    "empty": lambda good: b"",
    "cut short": lambda good: good[: len(good) // 2],
    "binary": lambda good: bytes(range(256)),
    "other JSON": lambda good: b'{"format": 1, "name": "x"}',
    "deeply nested": lambda good: b'{"x":' + b"[" * 100_000,
    "a copy": lambda good: good,
    "no members": lambda good: json.dumps(json.loads(good) | {"seq": 6, "phase": "running", "members": []}).encode(),
    "no outcome": lambda good: json.dumps(json.loads(good) | {"seq": 6, "outcome": None}).encode(),
    "a folder": None,
}


@pytest.mark.parametrize("name", ["00000006.json", "00000007.json", "99999999.json", "00000006.json~"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_file_that_is_no_record_is_named_once_and_left_alone(sample, damage, name):
    path = sample / "rdzv/log" / name
    if DAMAGE[damage]:
        path.write_bytes(DAMAGE[damage]((sample / log_key(5)).read_bytes()))
    else:
        path.mkdir()
    agent, warnings = form(store := open_store(str(sample)))
    assert len(warnings) == 1 and name in warnings[0] and path.exists()
    assert agent.state.phase is Phase.RUNNING and agent.state.attempt == 2 and newest_state(store) == agent.state


def test_generations_go_on_counting_when_every_record_is_damaged(sample):
    for path in sample.glob("rdzv/log/*"):
        path.write_bytes(b"")
    (sample / log_key(0)).unlink()
    agent, warnings = form(open_store(str(sample)))
    assert agent.state.generation == 7 and len(warnings) == 5


def test_a_record_is_read_though_a_damaged_file_once_had_its_number(sample):
    store, log = open_store(str(sample)), StateLog()
    executor = Executor(store, lambda text: None)
    store.put(log_key(6), b"")
    closed = executor.run(log.look())
    store.put(log_key(6), encode(rules.begin(closed, Launch(id="new"), POLICY)))
    assert (closed.seq, executor.run(log.look()).seq) == (5, 6)


def test_a_record_of_a_newer_format_is_refused_with_both_versions(sample):
    (sample / log_key(6)).write_text('{"format": 2, "unheard_of": true}')
    agent, _ = form(open_store(str(sample)))
    stop = cli("stop", sample)
    assert agent.verdict.status == 2 and stop.returncode != 0 and "Traceback" not in stop.stderr
    for text in (agent.verdict.text, stop.stderr):
        assert "00000006.json has format 2, but this slurmflash reads formats up to 1" in text
    assert len(list(sample.glob("rdzv/log/*"))) == 7


def test_a_log_that_has_vanished_is_an_outage_and_not_a_new_run(sample):
    log, executor = StateLog(), Executor(open_store(str(sample)), print)
    executor.run(log.look())
    shutil.rmtree(sample / "rdzv/log")
    with pytest.raises(StoreError, match="record 5 is no longer in"):
        executor.run(log.look())


def test_a_slow_reader_does_not_obey_a_pruned_number_that_was_used_again():
    first = rules.begin(None, Launch(id="job"), POLICY)
    late, newest = replace(first, seq=5), replace(first, seq=40)
    both = {"00000005.json": 0, "00000040.json": 0}
    steps = StateLog().look()
    assert next(steps) == Clock()
    steps.send(0.0)
    assert steps.send({"00000005.json": 0}) == Call("get", log_key(5))
    for answer in (encode(late), 90.0, both, 90.0, both, encode(newest)):
        steps.send(answer)
    with pytest.raises(StopIteration) as end:
        steps.send(90.0)
    assert end.value.value == newest


def test_a_request_counts_though_an_agent_has_acted_on_it_at_once(sample, monkeypatch):
    form(store := open_store(str(sample)))
    create = store.create

    def create_and_follow(key, data):
        asked = decode(State, data, key)
        following = rules.regroup(asked, Cause(kind="stop", text=""))
        return create(key, data) and create(log_key(following.seq), encode(following))

    monkeypatch.setattr(store, "create", create_and_follow)
    assert (control.request(store, control.stop).seq, newest_state(store).seq) == (8, 9)


@pytest.mark.slow
def test_real_agents_name_bad_files_and_go_on_as_one_group(machine):
    program = machine.folder / "wait.sh"
    program.write_text('#!/bin/sh\necho "up $SLURMFLASH_ATTEMPT"\nuntil [ -e done ]; do sleep 0.1; done\n')
    program.chmod(0o755)
    job = machine.run("nodes.local=3", "worker.warm=false", "rdzv.dead_after=5", "--", program)
    until(lambda: len(job.find("up 0")) == 3, lambda: f"the workers:\n{job.console}")
    store = open_store(job.run_dir)
    before = newest_state(store)
    bad = [log_key(before.seq), log_key(99_999_999), "rdzv/log/core", f"rdzv/marks/{before.seq}/notes.txt"]
    for key in bad:
        store.put(key, b'{"format": 1, "se')
    until(lambda: store.get(log_key(before.seq + 1)), lambda: f"the record to be written again:\n{job.console}")
    assert newest_state(store) == replace(before, seq=before.seq + 1, by=before.members[0])
    (machine.folder / "done").touch()
    job.wait(0)
    assert [key for key in bad if key not in job.console] == [] and not job.find("up 1")


@pytest.mark.parametrize(("names", "worked", "ends"), [("abc", True, False), ("abc", False, True), ("ab", True, True)])
def test_a_needed_node_whose_network_breaks_is_barred_but_a_wrong_address_ends_the_job(names, worked, ends):
    me, *others = members = tuple(Member(name=name, incarnation="1") for name in names)
    policy, cause = Policy(least=len(names), most=len(names)), Cause(kind="launch", text="")
    state = State(seq=1, phase=Phase.RUNNING, launch=Launch(id="launch"), policy=policy, cause=cause, members=members)
    stop_request = connectivity.blame(state, me, dict.fromkeys(others, 4 * policy.dead_after), worked)
    assert (bool(stop_request.outcome), list(stop_request.barred)) == (ends, [] if ends else ["a"])


def test_a_state_that_gives_no_kind_for_a_barred_node_still_opens():
    stored = b"""{"format": 1, "seq": 3, "phase": "running", "launch": {"id": "7"}, "policy": {"least": 1, "most": 2},
        "cause": {"kind": "launch", "text": ""}, "barred": {"a": "faulty: ECC"}}"""
    state = control.scale(decode(State, stored, "a record"), {"a", "b", "c"}, None, ["b"], [])
    assert state.barred_as(Exclusion.FAULTY) == {"a": "faulty: ECC"}
    assert state.barred_as(Exclusion.DRAINED) == {"b": "drained by hand"}


def test_a_request_that_hangs_holds_up_none_of_those_behind_it():
    released = threading.Event()
    store = SimpleNamespace(get=lambda key: released.wait(30) if key == "hangs" else key)

    def steps():
        return (yield Try([Call("get", key) for key in ("hangs", "a", "b")], patience=1))

    late, *others = Executor(store, print).run(steps())
    released.set()
    assert isinstance(late, StoreError) and others == ["a", "b"]


@pytest.mark.parametrize(
    ("hot_update", "lost", "told"),
    [(False, False, "failure"), (False, True, "lost"), (True, False, "update"), (True, True, "update")],
)
def test_workers_are_told_of_a_fault_only_if_they_run_the_same_code(hot_update, lost, told):
    def conclude(state, members, failure=None):
        joins = {member.id: Join(member=member, failure=failure) for member in members}
        return rules.conclude(state, rules.Responses(joins, (), (), math.inf, math.inf))

    members = [Member(name=name, incarnation="1") for name in "ab"]
    state = conclude(rules.begin(None, Launch(id="a"), Policy(least=1, most=2, edit_timeout=1)), members)
    state = control.restart(state) if hot_update else state
    failure = Failure(generation=state.generation, node="a", rank=0, time=0, summary="killed")
    state = rules.regroup(state, rules.failed(failure))
    state = conclude(state, members[:1] if lost else members, failure)
    job = SimpleNamespace(config=load([]), policy=state.policy, command=SimpleNamespace(kind="script"))
    (variables,) = for_workers(job, state, members[0], SimpleNamespace(id="run", created=0), "socket")
    assert (state.attempt, variables["SLURMFLASH_CAUSE"]) == (1, told)
