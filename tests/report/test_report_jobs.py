"""Status, report, metrics and the hook on real jobs, most of them on one job with known faults."""

import json
import os
import pty
import shutil
import socket
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path
from types import SimpleNamespace

import pytest
from harness import ROOT, SCRIPTS, SLURMFLASH, unavailable, until
from harness.browser import opened
from harness.jobs import Machine, cli
from prometheus_client.parser import text_string_to_metric_families

from slurmflash import events

pytestmark = pytest.mark.slow
FAULTS = [[15, "SIGKILL"], [31, "raise"], [47, "SIGSTOP"], [63, "agent"]]
NAME = 'run <img src=x onerror=alert(1)> "$(touch pwned)" \\n \x1b[2J'


def facts(*words):
    done = cli(*words, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    folder, shm = tmp_path_factory.mktemp("troubled"), Path(tempfile.mkdtemp(prefix="test-", dir="/dev/shm"))
    machine, run_dir = Machine(folder, shm), folder / NAME
    (metrics := folder / "metrics").mkdir()
    settings = ["nodes.local=3", "nodes.max=2", "hang.look_after=1.5", "rdzv.dead_after=8", f"metrics.dir={metrics}"]
    settings += ["metrics.every=0.3", 'hook.command=cat >>hooked; echo "$SLURMFLASH_EVENT $SLURMFLASH_TEXT" >>said']
    began = time.time()
    job = machine.run(*settings, "--", SCRIPTS / "timed.py", "journal", "80", json.dumps(FAULTS), run_dir=run_dir)
    try:
        job.expect("committed step 40")
        shutil.copytree(metrics, folder / "scraped", ignore=lambda _, names: [n for n in names if n[-5:] != ".prom"])
        midway = facts("status", run_dir)
        job.wait()
        yield SimpleNamespace(job=job, folder=folder, run_dir=run_dir, wall=time.time() - began, midway=midway)
    finally:
        machine.stop()
        shutil.rmtree(shm, ignore_errors=True)


def test_the_report_lists_exactly_the_faults_and_its_goodput_matches_an_outside_measure(troubled):
    report = facts("report", troubled.run_dir)
    incidents = report["incidents"]
    assert [(it["kind"], it["nodes"], it["step"], it["resumed"]) for it in incidents] == [
        ("failure", ["local1"], 14, 12),
        ("failure", ["local1"], 30, 28),
        ("hang", ["local1"], 46, 44),
        ("lost", ["local1"], 62, incidents[3]["resumed"]),
    ]
    assert "SIGKILL" in incidents[0]["text"] and "ValueError: bad sample" in incidents[1]["details"]
    assert "stopped" in incidents[2]["details"] and "timed.py" in incidents[2]["details"]
    assert incidents[2]["cost"]["detection"] > 1.5 and 0.19 < incidents[0]["cost"]["redone"] < 1
    assert all(f"last words before {what}" in it["log_tail"] for it, (_, what) in zip(incidents, FAULTS, strict=True))
    assert (report["changes"], report["missing"]) == ([], [])
    assert sum(report["seconds"].values()) == pytest.approx(report["wall"])
    assert [it["setting"] for it in report["intervals"]] == ["ckpt.every", "ckpt.persist_every"]

    kept = dict(line.split() for line in (troubled.folder / "journal").read_text().splitlines())
    outside = sum(map(float, kept.values())) / troubled.wall
    print(f"goodput {report['goodput']:.2%} of {report['wall']:.2f} s; outside {outside:.2%} of {troubled.wall:.2f} s")
    assert len(kept) == 80 and report["goodput"] == pytest.approx(outside, abs=0.02)


def test_status_during_the_job_and_after_it(troubled):
    midway, end = troubled.midway, facts("status", troubled.run_dir)
    assert midway["state"] in ("running", "waiting") and midway["step"] >= 28 and midway["faults"] >= 2
    assert midway["nodes"] == ["local0", "local1"] and 1 < midway["rate"] < 10
    assert (end["state"], end["step"], end["memory"]["step"], end["durable"]["step"]) == ("finished", 80, 80, 80)
    assert end["last_failure"]["kind"] == "lost"


def test_the_terminal_gets_colour_only_if_it_is_one_and_no_escape_from_a_log_or_path(troubled):
    piped = cli("report", troubled.run_dir).stdout
    assert "\x1b" not in piped and "\x07" not in piped and r"\x1b]0;title\x07" in piped and r"\x1b[2J" in piped
    leader, follower = pty.openpty()
    env = os.environ | {"TERM": "xterm", "NO_COLOR": ""}
    subprocess.run([*SLURMFLASH, "status", troubled.run_dir], stdout=follower, env=env, check=True)
    shown = os.read(leader, 1 << 16)
    os.close(leader), os.close(follower)
    assert b"\x1b[32mfinished\x1b[0m" in shown and shown.count(b"\x1b") == 2


def test_the_page_in_a_browser(troubled):
    report = facts("report", troubled.run_dir, "--html", path := troubled.folder / "report.html")
    with opened(path) as page:
        assert page.inner_text("#state") == "finished" and page.inner_text("#goodput") == f"{report['goodput']:.1%}"
        assert "<img src=x onerror=alert(1)>" in page.inner_text("h1") and not page.locator("img, script").count()
        assert page.locator("#incidents .kind").all_inner_texts() == ["lost", "hang", "failure", "failure"]
        bar = page.locator(".bar").bounding_box()["width"]
        assert page.locator(".bar .training").bounding_box()["width"] / bar == pytest.approx(
            report["goodput"], abs=0.01
        )
        rows = page.locator(".rows .row")
        assert [text.strip() for text in rows.all_inner_texts()] == ["local1", "local0", "local2"]
        assert rows.nth(2).locator(".spare").count() and rows.nth(0).locator("a").count() == 4
        assert not page.is_visible("#incident-1 .tail")
        rows.nth(0).locator("a").nth(1).click()
        assert "ValueError: bad sample <script>alert(1)</script>" in page.inner_text("#incident-1 .tail")
        page.click("#incident-2 summary")
        assert "timed.py" in page.inner_text("#incident-2 .details")
        page.set_viewport_size({"width": 390, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_cut_line_a_missing_node_and_a_missing_log_give_a_partial_report(troubled, tmp_path):
    shutil.copytree(troubled.run_dir, copy := tmp_path / "copy")
    for file in copy.glob("events/local1.*"):
        file.unlink()
    (first,) = copy.glob("events/local0.*.000000.jsonl")
    first.write_bytes(first.read_bytes()[:-20])
    shutil.rmtree(copy / "logs/attempt-3")
    report = facts("report", copy, "--html", tmp_path / "page.html")
    assert [it["kind"] for it in report["incidents"]] == ["failure", "failure", "hang", "lost"]
    assert report["goodput"] == pytest.approx(facts("status", troubled.run_dir)["goodput"], abs=0.03)
    for text in (cli("report", copy).stdout, (tmp_path / "page.html").read_text()):
        assert f"of events/{first.name} is cut short" in text and "there are no events from local1" in text
        assert "the log of local1 is missing (in logs/attempt-3)" in text


def test_the_hook_runs_once_for_each_event_and_text_stays_text(troubled):
    heard = [json.loads(line) for line in (troubled.folder / "hooked").read_text().splitlines()]
    assert [it["event"] for it in heard] == ["failure"] * 4 + ["finish"]
    assert all(it["run"] == str(troubled.run_dir) for it in heard) and heard[-1]["status"] == 0
    assert "$(touch pwned) `touch pwned`" in heard[1]["text"] and heard[1]["nodes"] == ["local1"]
    assert f"failure {heard[1]['text']}\n" in (troubled.folder / "said").read_text()
    assert not (troubled.folder / "pwned").exists()


def test_a_hook_that_fails_or_hangs_and_a_metrics_folder_that_is_missing_only_warn(machine):
    hook = "hook.command=[ $SLURMFLASH_EVENT = finish ] && sleep 600; echo no route >&2; exit 7"
    settings = [hook, "hook.timeout=1", "metrics.dir=nowhere", "worker.warm=false"]
    job = machine.run(*settings, "--", "sh", "-c", "[ $SLURMFLASH_ATTEMPT = 1 ]").wait()
    assert job.find("hook.command for the failure event ended with status 7: no route")
    assert job.find(r"hook.command for the finish event was killed after 1 s \(hook.timeout\)")
    assert len(job.find(r"cannot write \S+/nowhere/\S+ \(metrics.dir\): No such file")) == 1


def test_node_exporter_serves_the_metrics(troubled):
    if not (exporter := shutil.which("prometheus-node-exporter", path=f"{ROOT}/.tools/exporter/usr/bin:/usr/bin")):
        unavailable("node_exporter is not installed; run tests/testbed/setup")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        address = f"127.0.0.1:{spare.getsockname()[1]}"
    options = ["--collector.disable-defaults", "--collector.textfile", f"--web.listen-address={address}"]
    options.append(f"--collector.textfile.directory={troubled.folder / 'scraped'}")

    def scrape():
        try:
            return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}/metrics").read()
        except OSError:
            return None

    with subprocess.Popen([exporter, *options], stderr=subprocess.DEVNULL) as server:
        try:
            text = until(scrape, "node_exporter").decode()
        finally:
            server.kill()
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    assert [sample.value for sample in samples if sample.name == "node_textfile_scrape_error"] == [0]
    ours = [sample for sample in samples if sample.name.startswith("slurmflash_")]
    assert {sample.labels["run"] for sample in ours} == {str(troubled.run_dir)}
    values = {(sample.name.removeprefix("slurmflash_"), sample.labels["node"]): sample.value for sample in ours}
    assert [values["worker_failures_total", f"local{n}"] for n in range(3)] == [0, 2, 0]
    assert [values["workers", f"local{n}"] for n in range(3)] == [1, 1, 0]
    assert values["saved_step", "local0"] >= 32 and values["commit_step", "local0"] >= 20
    assert not list((troubled.folder / "metrics").iterdir()), "an agent that ends takes its file away"
    manual = (ROOT / "docs/watching.md").read_text()
    assert all(f"`{name}`" in manual for name, _ in values)


def test_the_manual_has_every_field_of_the_events_that_were_written(troubled):
    rows = [line for line in (ROOT / "docs/events.md").read_text().splitlines() if line.startswith("| `")]
    for event in events.read(troubled.job.store):
        (row,) = [row for row in rows if f"`{event['kind']}`" in row.split("|")[1]]
        assert all(f"`{name}`" in row for name in event.keys() - {"format", "time", "node", "kind", "text"}), event


@pytest.mark.parametrize("store", ["folder", pytest.param("s3", marks=pytest.mark.further)])
def test_a_job_that_is_killed_shows_as_dead_and_its_next_job_joins_the_report(machine, store, request):
    run_dir = f"s3://{request.getfixturevalue('bucket')}/run" if store == "s3" else machine.run_dir
    settings = ["rdzv.dead_after=2", "worker.warm=false"]
    job = machine.run(*settings, "--", "sh", "-c", "echo up; sleep 600", run_dir=run_dir)
    job.worker_pid(0)
    watcher = machine.start(*SLURMFLASH, "status", run_dir, "--watch", "--every=0.2", "--json")
    watcher.expect('"state": "running"')
    job.kill()
    last = json.loads(watcher.wait(0, timeout=30).console.splitlines()[-1])
    assert last["state"] == "dead" and "no agent has been heard since" in last["reason"]
    if store == "folder":
        machine.run(*settings, "--", "true", run_dir=run_dir).wait()
        report = facts("report", run_dir)
        assert [it["kind"] for it in report["incidents"]] == ["died"] and len(report["launches"]) == 2
        assert report["status"]["state"] == "finished" and report["seconds"]["queue"] > 1
