"""The report's arithmetic and its handling of bad input, on runs whose times are known exactly."""

import json
import os
import re
import shutil
import time

import pytest
from harness import ROOT
from harness.browser import opened
from harness.synthetic import Synthetic, large_run
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from msgspec.structs import replace

from slurmflash.agent.plugins.hook import news
from slurmflash.check.records import Finding, Verdict
from slurmflash.cli.main import main
from slurmflash.rendezvous.records import Cause, Launch, Member, Phase, Policy, State, log_key
from slurmflash.report import page
from slurmflash.report.formatting import host_list, plain
from slurmflash.report.status import RunReader
from slurmflash.report.summary import summarize
from slurmflash.slurm.allocation import expand_hosts
from slurmflash.store import open_store
from slurmflash.store.records import encode

ME, OTHER = (Member(name=name, incarnation="0") for name in ("n1", "n2"))
RUNNING = State(
    seq=1,
    phase=Phase.RUNNING,
    launch=Launch(id="job"),
    policy=Policy(least=1, most=2, dead_after=0.5),
    cause=Cause(kind="launch", text="started"),
    members=(ME, OTHER),
)


def summary_of(run):
    return summarize(open_store(str(run.write())))


def eventful(folder):
    run = Synthetic(folder, nodes=3, spares=1)
    run.begin()
    run.train(100, startup=10)
    run.fail("n2", after=2)
    run.train(100, startup=3, resume=95, restore=1)
    run.lose("n3", after=30)
    run.train(100, startup=3, resume=50, restore=7, source="storage")  # which voids steps of both attempts before
    run.commit(4)
    run.close(4, 3, "the time limit is near", requeue=True)
    run.begin(queue=500)
    run.train(50, startup=10, resume=150, restore=7, source="storage")
    run.close(4)
    return run


def test_each_second_goes_to_its_use(tmp_path):
    report = summary_of(run := eventful(tmp_path))
    expected = {"training": 200, "queue": 500, "startup": 26, "detection": 32, "restore": 15, "redone": 150}
    assert report.seconds == pytest.approx(expected | {"stalls": 0, "shutdown": 8})
    assert report.wall == pytest.approx(run.now - report.began)
    assert [(it.kind, it.nodes, it.step, it.resumed) for it in report.incidents] == [
        ("failure", ("n2",), 100, 95),
        ("lost", ("n3",), 195, 50),
    ]
    (stop,) = report.changes
    assert "requeued" in stop.text and stop.seconds == pytest.approx(4 + 500 + 10 + 7)
    rows = {host_list(row.nodes): [role for role, *_ in row.roles] for row in report.timeline}
    assert rows == {"n1": ["member"] * 2, "n2": ["member"] * 2, "n3": ["member"], "n4": ["spare", "member", "member"]}


def test_a_rollback_counts_as_redone_and_the_intervals_follow_youngs_formula(tmp_path):
    run = Synthetic(tmp_path, nodes=1, stall=0.1)
    run.begin()
    run.train(600)
    run.commit(50)
    run.step = 400
    run.emit("n1", "rollback", step=400, text="went back")
    run.emit("n1", "restore", rank=0, step=400, source="storage", seconds=0)
    run.go_on(400)
    run.close(0)
    report = summary_of(run)
    assert [report.seconds[use] for use in ("training", "redone", "stalls")] == pytest.approx([720, 180, 100])
    assert [it.best for it in report.intervals] == pytest.approx([(2 * 0.1 * 1000) ** 0.5, (2 * 50 * 1000) ** 0.5])


def test_a_job_whose_last_event_is_lost_has_not_died(tmp_path):
    for file in eventful(tmp_path).write().glob("events/n1.*"):
        file.write_text(re.sub(r'.*"phase": "closed".*\n', "", file.read_text()))
    assert [it.kind for it in summarize(open_store(str(tmp_path))).incidents] == ["failure", "lost"]


def test_check_results_and_the_node_that_a_check_excludes(tmp_path, capsys):
    run = Synthetic(tmp_path, nodes=2)
    run.begin()
    run.train(10)
    verdict = Verdict(id="a", nodes={"n1": Finding(verdict="ok"), "n2": Finding(verdict="faulty", reason="<b>ECC")})
    run.emit("n1", "check", seconds=3, verdict=to_builtins(verdict))
    run.end(0, {"kind": "resize", "text": "the check found n2 faulty", "nodes": ["n2"]})
    run.train(10, resume=10)
    run.close(1)
    assert main(["report", str(run.write()), "--html", str(tmp_path / "page.html")]) == 0
    shown = capsys.readouterr().out
    assert "excluded: the check found n2" in shown and "check failed: 1 ok, 1 faulty\n      n2 is faulty: <b>" in shown
    assert "n2 is faulty: &lt;b&gt;ECC" in (tmp_path / "page.html").read_text()


def test_a_requeued_job_is_waiting(tmp_path):
    run = Synthetic(tmp_path, nodes=1)
    run.begin()
    run.train(10)
    run.close(1, 3, "the time limit is near", requeue=True)
    assert summary_of(run).status.state == "waiting"


@pytest.mark.parametrize("skew", [-100, 100])
def test_a_clock_that_differs_from_the_stores_makes_no_job_dead_and_none_alive(tmp_path, skew, monkeypatch):
    store, beat = open_store(str(tmp_path)), "rdzv/beats/n1@0"
    store.put(log_key(1), encode(RUNNING))
    store.stamp(beat, b"1")
    os.utime(tmp_path / beat, (time.time() + skew,) * 2)
    assert RunReader(store).look().state == "dead"
    monkeypatch.setattr(time, "sleep", lambda _: store.stamp(beat, b"2"))
    assert RunReader(store).look().state == "running"


@pytest.mark.parametrize("verb", ["status", "report"])
def test_what_is_no_run_gets_a_clear_message(tmp_path, verb, capsys):
    eventful(tmp_path / "a").write()
    (tmp_path / "a/run.json").touch()
    (tmp_path / "file").touch()
    parent = [("", "not the folder of a run; these in it are: a")] if verb == "report" else []
    for target, message in [*parent, ("b", "no folder"), ("file", "no f")]:
        assert main([verb, str(tmp_path / target)]) == 2
        assert message in capsys.readouterr().err
    assert main(["report", str(tmp_path / "a"), "--html", str(tmp_path / "no/page.html")]) == 2


def test_lines_that_are_no_events_are_named_and_change_nothing(tmp_path):
    clean = summary_of(run := eventful(tmp_path))
    good = {"format": 1, "time": run.now, "node": "n1", "kind": "warning"}
    odd = [good | {"time": "x"}, good | {"time": 1e300}, good | {"format": 2}, good | {"text": "a \udcff path"}, [], 7]
    lines = [json.dumps(line).encode() for line in odd] + [b"\xff\0\0", b"[" * 100_000, b'{"format": 1, "ti']
    (tmp_path / "events/n1.ffffffff.000001.jsonl").write_bytes(b"\n".join(lines))
    report = summarize(open_store(str(tmp_path)))
    assert report.seconds == clean.seconds and [note.text for note in report.warnings] == [r"a \udcff path"]
    assert report.missing == [
        "events of format 2 are left out; upgrade slurmflash to read them",
        "events/n1.ffffffff.000000.jsonl is missing",
        "line 1 of events/n1.ffffffff.000001.jsonl is cut short or no event, and so are 6 more",
    ]


@given(st.randoms(), st.floats(0, 1), st.floats(0, 100))
def test_with_any_events_lost_and_any_clocks_the_uses_add_up_to_the_wall_time(tmp_path_factory, random, loss, skew):
    folder = eventful(tmp_path_factory.mktemp("run")).write()
    for file in sorted(folder.glob("events/*")):
        shift = random.uniform(-skew, skew)
        kept = [json.loads(line) for line in file.read_text().splitlines() if random.random() >= loss]
        file.write_text("".join(json.dumps(event | {"time": event["time"] + shift}) + "\n" for event in kept))
    report = summarize(open_store(str(folder)))
    assert min(report.seconds.values()) > -1e-6
    assert report.wall == pytest.approx(report.spans[-1].end - report.began if report.spans else 0)
    if loss > 0.9:
        assert "</html>" in page.render(report)
    shutil.rmtree(folder)


def test_the_stored_sample_can_be_reported():
    report = summarize(open_store(str(ROOT / "tests/samples/format-1/run")))
    assert (report.status.state, [it.text for it in report.incidents]) == (
        "finished",
        ["rank 1 on local1 failed: exit status 7"],
    )


@given(st.sets(st.builds(str.__add__, st.sampled_from(["n", "a1-"]), st.text("0129", max_size=3)), max_size=8))
def test_host_lists_expand_to_their_names(names):
    assert sorted(expand_hosts(host_list(names))) == sorted(names)


@given(st.text(st.characters()))
def test_plain_text_has_no_control_character(text):
    assert not re.search(r"[\x00-\x08\n-\x1f\x7f-\x9f]", plain(text).encode().decode())


def test_the_hook_tells_of_a_loss_and_an_exclusion_once_although_the_job_persists_and_waits():
    lost = replace(RUNNING, phase=Phase.FORMING, cause=Cause(kind="lost", text="lost n3"), barred={"n4": "slow"})
    saving, again = replace(lost, phase=Phase.SAVING), replace(lost, phase=Phase.RUNNING)
    assert [event["text"] for event in news(ME, lost, saving, ())] == ["lost n3", "excluded n4 (slow)"]
    assert not [*news(OTHER, lost, saving, ()), *news(ME, RUNNING, lost, ())]
    assert not [*news(ME, replace(lost, flushed=True), again, ["n4"])]


@pytest.mark.slow
def test_a_thousand_nodes_fit_on_a_page(tmp_path):
    large_run(tmp_path / "run", nodes=1000, events=60_000)
    assert main(["report", str(tmp_path / "run"), "--html", str(tmp_path / "page.html")]) == 0
    with opened(tmp_path / "page.html") as shown:
        labels = shown.locator(".rows .row > span").evaluate_all("rows => rows.map(row => row.title.split(' '))")
        assert len(labels) < 20 and len({name for names in labels for name in names}) == 1040
        assert shown.evaluate("document.documentElement.scrollHeight") < 2000
