"""The rules for hangs and stragglers, and what a worker puts on its board."""

import itertools
import math
import os
import random
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from harness import until
from harness.jobs import cli

import slurmflash
from slurmflash import progress, watch
from slurmflash.config.watch import Hang, Straggler
from slurmflash.errors import StoreError, UsageError
from slurmflash.rendezvous.records import BEATS, Cause, Launch, Mark, Member, Phase, Policy, State, mark_key
from slurmflash.store import open_store
from slurmflash.store.records import encode
from slurmflash.watch import diagnosis, survey, votes
from slurmflash.watch.context import WatchContext
from slurmflash.watch.hangs import HangWatcher
from slurmflash.watch.probe import WorkerProbe
from slurmflash.watch.records import ASK, PACE, Rank, StepPace, Vote
from slurmflash.watch.stopwatch import HostClock, Stopwatch
from slurmflash.watch.stragglers import StragglerWatcher

WAITS, DAY = {"waiting": True}, 86400


def ranks(*changes, quiet=DAY):
    return [Rank(**{"rank": n, "node": f"n{n}", "quiet": quiet, "steps": 5} | c) for n, c in enumerate(changes)]


@pytest.mark.parametrize(
    ("job", "timeout", "hung"),
    [
        (ranks({}, {}), None, False),
        (ranks({}, WAITS), None, False),
        (ranks(WAITS, WAITS), None, True),
        (ranks(WAITS, WAITS, quiet=299), None, False),
        (ranks({"state": "stopped"}, {}), None, True),
        (ranks({"state": "stopped", "quiet": 1}, WAITS), None, False),
        (ranks({"state": "stopped", "phase": "checkpoint"}, WAITS), None, True),
        (ranks({"state": "stopped"}, {"phase": "checkpoint"}), None, True),
        (ranks({"state": "stopped"}, WAITS, quiet=301), 3600, True),
        (ranks({"phase": "eval", "allowance": 10}, {}, quiet=11), None, True),
        (ranks({"phase": "eval", "allowance": 10}, {"quiet": 1}), None, False),
        (ranks({}, {}, quiet=61), 60, True),
        (ranks({}, {"quiet": 59}), 60, False),
        (ranks({"steps": 0}, quiet=599), 60, False),
        (ranks({"steps": 0}, quiet=601), 60, True),
        (ranks({"steps": 0, "saved": 0}, quiet=61), 60, True),
        (ranks(WAITS, {"phase": "checkpoint"}), 60, False),
        (ranks(WAITS, {"phase": "eval", "allowance": 100}, quiet=99), 60, False),
        (ranks(WAITS, {"state": "unwatched"}), 60, False),
        (ranks({"state": "exited", "quiet": 0}, {}), 60, True),
        (ranks({"state": "exited"}), 60, False),
    ],
)
def test_when_a_job_is_hung(job, timeout, hung):
    assert (diagnosis.time_left(job, Hang(timeout=timeout)) <= 0) == hung


@pytest.mark.parametrize(
    ("job", "odd", "why"),
    [
        (ranks(WAITS, {"state": "stopped"}, {}), [1], "stopped"),
        (ranks({"pending": True}, {}, {}), [1, 2], "not in the collective"),
        (ranks(WAITS, {"state": "exited"}), [1], "exited"),
        (ranks({}, {"state": "exited"}), [0], "still running"),
        (ranks(WAITS, WAITS | {"stack": ("a.py:1 in f",)}, WAITS), [1], "in another collective"),
        (ranks(WAITS, WAITS | {"steps": 6}), [1], "skipping a collective"),
        (ranks(WAITS, WAITS | {"stack": ("a.py:1 in f",)}), [], ""),
        (ranks(WAITS, WAITS, WAITS), [], ""),
    ],
)
def test_the_odd_ranks_out(job, odd, why):
    found, reason = diagnosis.odd_ones(job)
    assert [rank.rank for rank in found] == odd and why in reason


def test_the_report_of_a_large_job_is_short():
    job = ranks(*({"stack": (f"a.py:{n % 40 if n < 100 else 0} in f",) * 60, "saved": n % 2} for n in range(4096)))
    text = diagnosis.describe(job)
    assert len(text) < 8000 and "32 more stacks" in text and "100-4095" in text


def paces_of(works, replicas, steps=60, seed=0):
    """Each node's record after some steps with 5% noise. `works` gives each one's own work at a step."""
    noise, settings = random.Random(seed), Straggler(window=1)
    windows = [votes.Window(rank, settings) for rank in range(len(works))]
    for step in range(steps):
        own = [work(step) * noise.gauss(1, 0.05) for work in works]
        for window, seconds in zip(windows, own, strict=True):
            window.add(step, [(seconds, max(own))])
    names = [f"n{rank}" for rank in range(len(works))]
    timings = {name: (window.timing(steps, steps, replicas),) for name, window in zip(names, windows, strict=True)}
    cast = {me: {n: votes.vote(timings[me], timings[n], settings.ratio) for n in votes.jury(names, me)} for me in names}
    return {
        me: StepPace(generation=1, timings=timings[me], votes={n: v for n, v in cast[me].items() if v}) for me in names
    }


def named(paces):
    return [name for name in paces if votes.verdict(name, votes.jury(list(paces), name), paces)]


def takes(seconds, then=None, steps=range(40, 60)):
    return lambda step: then if then and step in steps else seconds


@pytest.mark.parametrize("size", [2, 3, 4, 5, 16])
@pytest.mark.parametrize("replicas", [0, 7])
def test_only_a_lasting_slowdown_of_one_node_is_named(size, replicas):
    def with_second(work, others, seed):
        return named(paces_of([others, work, *[others] * (size - 2)], replicas, seed=seed))

    for seed in range(5):
        assert with_second(takes(1, 1.5), takes(1), seed) == ["n1"]
        assert with_second(takes(1.5), takes(1), seed) == (["n1"] if replicas else [])  # else, unequal stages
        assert with_second(takes(1, 100, range(50, 53)), takes(1), seed) == []
        assert with_second(takes(1, 2), takes(1, 2), seed) == []
        assert with_second(takes(1.1), takes(1), seed) == []
        if size > 2:
            assert with_second(takes(1, 0.5), takes(1), seed) == []


def test_a_light_stage_may_slow_down_and_old_figures_do_not_count():
    assert named(paces_of([takes(1), takes(0.05, 0.1)], 0)) == []
    old, new = paces_of([takes(1)], 7, steps=30)["n0"], paces_of([takes(2)] * 2, 7)["n1"]
    assert votes.vote(old.timings, new.timings, 1.25) is None


class DeviceLike(HostClock):
    """The device has only come as far as `done`."""

    now = done = 0.0

    def mark(self):
        return self.now

    def reached(self, mark):
        return mark <= self.done

    def between(self, first, second):
        assert self.reached(second), "this would wait for the device"
        return second - first


def test_own_work_leaves_out_waits_saves_and_phases_and_never_waits_for_the_device():
    stopwatch = Stopwatch(board := progress.Board(memory := bytearray(progress.SIZE)))
    clock = stopwatch.clock = DeviceLike()

    def spend(seconds):
        clock.now += seconds

    with board.phase("all of it", math.inf):
        for _ in range(4):
            spend(3)
            stopwatch.timing(spend)(10)
            with board.resting(), board.phase("storage", 5):
                assert (progress.read(bytes(memory)).phase, progress.read(bytes(memory)).allowance) == ("storage", 5)
                stopwatch.timing(spend)(100)
            stopwatch.stepped(1), stopwatch.stepped(2)
            assert progress.read(bytes(memory), 0).times == ()
        assert progress.read(bytes(memory)).phase == "all of it"
    clock.done = clock.now
    spend(1), stopwatch.stepped(1)
    reading = progress.read(bytes(memory), 0)
    assert (reading.steps, reading.times, reading.phase, reading.waiting) == (5, ((3, 113),) * 3, "", False)


def test_a_phase_works_without_an_agent_and_checks_its_timeout():
    assert slurmflash.phase("é" * 200, timeout="1.5m")(lambda: 7)() == 7
    for timeout in (0, -1, "soon", "m", math.nan):
        with pytest.raises(UsageError, match="timeout of a phase"), slurmflash.phase("eval", timeout):
            pass


def test_the_python_of_a_program_keeps_its_sitecustomize_and_loads_no_torch(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("theirs = True")
    bootstrap = str(Path(watch.__file__).with_name("bootstrap"))
    code = "import sys; print(hasattr(sys.modules['sitecustomize'], 'theirs'), 'torch' in sys.modules)"
    for search, expected in [([str(tmp_path)], "True False\n"), ([], "False False\n")]:
        env = os.environ | {"PYTHONPATH": os.pathsep.join([bootstrap, *search, os.environ["PYTHONPATH"]])}
        ran = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
        assert (ran.stdout, ran.stderr) == (expected, "")


def test_stacks_refuses_what_is_no_run(tmp_path):
    refused = cli("stacks", tmp_path)
    assert refused.returncode == 2 and "is not the folder of a run" in refused.stderr and not os.listdir(tmp_path)


class Requests:
    """A store that counts its requests, and can be away."""

    def __init__(self, folder):
        self.real, self.made, self.away = open_store(str(folder)), [], False

    def __getattr__(self, name):
        self.made.append(name)
        if self.away:
            raise StoreError("away")
        return getattr(self.real, name)


def context_of(folder, size, *, me=0, least=None, probes=(), generation=1):
    members = tuple(Member(name=f"n{number}", incarnation="1") for number in range(size))
    policy = Policy(least=least or size, most=size, dead_after=0.05)
    cause = Cause(kind="launch", text="")
    facts = {"launch": Launch(id="a"), "policy": policy, "cause": cause, "generation": generation, "members": members}
    state = State(seq=1, phase=Phase.RUNNING, **facts)
    said = []
    context = WatchContext(
        members[me], state, probes, Requests(folder), lambda kind, text, **_: said.append(text), lambda: None
    )
    return context, said


def stuck_probe(folder):
    """Of a worker that has made a step and then no more. This process lends it a pid."""
    board = progress.Board(memory := bytearray(progress.SIZE))
    board.cells[progress.PID], board.cells[progress.STEPS] = os.getpid(), 1
    mapped = progress.create_board(folder / "board")
    (folder / "board").write_bytes(memory)
    return WorkerProbe(0, "n0", SimpleNamespace(pid=2**22 + 1, status=None), folder / "board", mapped, "log", "log")


def test_no_hang_is_declared_while_parked_or_with_the_store_away(tmp_path):
    context, said = context_of(tmp_path, 1, probes=[stuck_probe(tmp_path)])
    watcher, running = HangWatcher(context, Hang(timeout=0.05)), context.state

    def ticks(count):
        enough = len(context.store.made) + count
        until(lambda: len(context.store.made) > enough, "some ticks")

    context.store.away = True
    threading.Thread(target=watcher.run, daemon=True).start()
    try:
        ticks(20)
        context.state, context.store.away = SimpleNamespace(phase=Phase.PAUSING, generation=1), False
        ticks(20)
        assert not watcher.stop_request and not said and set(context.store.made) == {"get", "create"}
        assert context.store.made.count("create") == 1  # of the file that it polls
        context.state = running
        assert "hang: no progress" in until(lambda: watcher.stop_request, "the verdict").cause.text
        with open(tmp_path / "board", "r+b") as board:  # the worker moves on after all
            os.pwrite(board.fileno(), b"\x40" * 8, 8 * progress.BEATS)
            context.store.away = True
        assert not watcher.stop_request
    finally:
        context.ended.set()


def test_a_hang_is_found_although_some_requests_to_the_store_time_out(tmp_path):
    context, _ = context_of(tmp_path, 1, probes=[stuck_probe(tmp_path)])
    numbers, real, timed_out = itertools.count(1), context.store.real.get, []

    def get(key):
        if next(numbers) % 20 == 0:
            timed_out.append(key)
            context.ended.wait(4)  # and the store's own retry then succeeds
        return real(key)

    context.store.real.get = get
    watcher = HangWatcher(context, Hang(timeout=1))
    threading.Thread(target=watcher.run, daemon=True).start()
    try:
        assert "hang: no progress" in until(lambda: watcher.stop_request, "the verdict", 20).cause.text and timed_out
    finally:
        context.ended.set()


def test_a_hang_is_found_although_the_polled_file_cannot_be_made_ahead(tmp_path):
    context, _ = context_of(tmp_path, 1, probes=[stuck_probe(tmp_path)])
    context.store.real.create = create = Mock(side_effect=StoreError("refused"))
    watcher = HangWatcher(context, Hang(timeout=0.2))
    threading.Thread(target=watcher.run, daemon=True).start()
    try:
        assert "hang: no progress" in until(lambda: watcher.stop_request, "the verdict", 20).cause.text
        assert 0 < create.call_count <= 5  # the tries of one request
    finally:
        context.ended.set()


def test_the_polled_file_keeps_its_size_and_making_it_late_loses_no_request(tmp_path):
    survey.prepare(store := open_store(str(tmp_path)))
    size = store.size(ASK)
    assert survey.asked(store, 0) == ""
    token = survey.ask(store, 1)
    survey.prepare(store)
    assert (survey.asked(store, 1), store.size(ASK)) == (token, size)


def test_a_survey_names_silent_nodes_and_yields_to_a_newer_one(tmp_path):
    context, _ = context_of(tmp_path, 2)
    store = context.store
    survey.answer(store, token := survey.ask(store, 1), "n1", ranks({}))
    assert survey.gather(store, context.state, token, 0) == survey.Survey(ranks({}), ["n0"])
    assert survey.asked(store, 2) == "" and survey.ask(store, 1) != token
    assert survey.gather(store, context.state, token, 60) is None
    survey.tidy(store, 1)
    assert not store.list("watch/answers")


@pytest.mark.parametrize("size", [5, 1000])
def test_a_round_of_votes_makes_five_requests_at_any_size(tmp_path, size):
    context, _ = context_of(tmp_path, size)
    pace = paces_of([takes(1)] * 2, 7)["n1"]
    for member in context.state.members[:3] + context.state.members[-2:]:
        context.store.real.put(f"{PACE}/{member.name}", encode(pace))
    StragglerWatcher(context, Straggler())._round(pace.timings)
    assert sorted(context.store.made) == ["get"] * 4 + ["put"]


def test_what_keeps_a_straggler_from_being_swapped(tmp_path):
    def outcome(me, rank, *, resumable=True, **options):
        context, said = context_of(tmp_path, 4, me=me, **options)
        watcher = StragglerWatcher(context, Straggler(action="swap"))
        watcher.resumable = resumable
        watcher._act(Vote(rank=rank, ratio=2, reason="slow"), 3, steps=50)
        return dict(watcher.stop_request.barred) if watcher.stop_request else said[-1]

    store = open_store(str(tmp_path))
    store.stamp(mark_key(1, "dead@1", Mark.WAITING), b"\n")
    store.stamp(f"{BEATS}/dead@1", b"7")
    assert "no spare" in outcome(1, 1)
    assert "would lose its work" in outcome(1, 1, least=3, resumable=False)
    assert outcome(1, 1, least=3) == {"n1": "straggler: slow"}
    assert "another change" in outcome(2, 2, least=3)
    assert "slow on n1 too" in outcome(3, 1, least=3, generation=5)
