"""`slurmflash doctor` finds what is wrong with a site, and leaves nothing behind."""

import contextlib
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from harness import SLURMFLASH

from slurmflash.cli.main import main
from slurmflash.config.load import load
from slurmflash.doctor import examination, scheduler, storage
from slurmflash.doctor.findings import Result, race
from slurmflash.store.folder import FolderStore


def trouble(output):
    return {(it["level"], it["topic"]): it for it in json.loads(output) if it["level"] in ("warning", "problem")}


@pytest.fixture(autouse=True)
def no_slurm_of_this_machine(request, monkeypatch):
    if "cluster" not in request.fixturenames:
        monkeypatch.setattr(scheduler.shutil, "which", lambda _: None)


def test_on_one_host(tmp_path, shm, capsys):
    words = ["doctor", f"run.dir={tmp_path}", f"ckpt.shm_dir={shm}", "rdzv.dead_after=1h"]
    assert main([*words, "--state=1M"]) == 0
    assert "each of 20 races in run.dir had one winner" in capsys.readouterr().out
    assert main([*words, "--state=9000T", "--json"]) == 1
    assert trouble(capsys.readouterr().out).keys() == {("problem", "shared memory"), ("problem", "storage room")}
    assert main([*words, "run.dir=/proc/nowhere", "ckpt.shm_dir=/proc/nowhere", "--state=1M", "--json"]) == 1
    assert trouble(capsys.readouterr().out).keys() == {("problem", "shared memory"), ("problem", "run.dir")}
    assert main([*words, "--state=lots"]) == 2 and "--state must be a size" in capsys.readouterr().err
    assert not [*tmp_path.iterdir(), *shm.iterdir()]


def test_a_create_that_only_looks_first_loses_the_race(tmp_path):
    class Careless(FolderStore):
        def create(self, key, data, *, private=False):
            return self.get(key) is None and not self.put(key, data)

    won = storage.race(Careless(str(tmp_path), 0), "doctor")
    assert race([Result(findings=(), won=won)], storage.ROUNDS).level == "problem"


def test_what_slurms_settings_mean():
    config = "JobRequeue              = 0\nKillWait                = 10 sec\nSLURM_VERSION           = 20.02.7\n"
    partitions = "PartitionName=a Default=YES GraceTime=0 PreemptMode=CANCEL\n"
    partitions += "PartitionName=b Default=NO GraceTime=300 PreemptMode=REQUEUE\n"

    def levels(partition, state):
        return {it.topic: it.level for it in scheduler.judge(config, partitions, partition, 1e9, state)}

    assert levels("", 0) == {"slurm": "problem", "requeue": "warning", "preemption": "warning", "grace": "warning"}
    assert (levels("b", 300e9)["grace"], levels("b", 320e9)["grace"]) == ("ok", "warning")


@contextlib.contextmanager
def careless_server(monkeypatch):
    """An S3 server that accepts every write, whatever its condition."""

    class Careless(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_PUT(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_DELETE = do_PUT

    with ThreadingHTTPServer(("127.0.0.1", 0), Careless) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
        yield
        server.shutdown()


def test_an_s3_server_that_ignores_the_condition(monkeypatch, capsys):
    with careless_server(monkeypatch):
        assert main(["doctor", "run.dir=s3://bucket/run", "--state=1M", "--json"]) == 1
    assert trouble(capsys.readouterr().out).keys() == {("problem", "create-once")}


@pytest.mark.cluster
@pytest.mark.further
def test_under_srun_it_finds_a_small_shm_an_unreachable_node_and_a_folder_that_is_not_shared(cluster, pytestconfig):
    folder = cluster.folder()

    def doctor(*words, tasks=3):
        command = ["srun", "-N3", "-w", "n[1-3]", f"-n{tasks}", *SLURMFLASH, "doctor", "--state=100M", *words]
        done = subprocess.run(command, env=os.environ | cluster.env, cwd=folder, capture_output=True, text=True)
        return done.returncode, done.stdout

    status, output = doctor("rdzv.dead_after=100", tasks=4)
    assert status == 0 and output.endswith("0 problems, 0 warnings\n"), output
    assert "all 6 connections among 3 nodes worked" in output and "n[1-3]: another node's record" in output
    assert f"Slurm {pytestconfig.getoption('--slurm')}" in output and "KillWait 20" in output

    size = cluster.control("exec", "n2", "df", "--output=size", "/dev/shm").split()[-1]
    routes = [["unreachable", cluster.host.rpartition(".")[0] + last] for last in (".101", ".102")]
    cluster.control("shm", "n2", "64M")
    try:
        for route in routes:
            cluster.control("exec", "n3", "ip", "route", "add", *route)
        status, output = doctor("rdzv.dead_after=100", "--json")
    finally:
        cluster.control("shm", "n2", f"{size}K")
        for route in routes:
            cluster.control("exec", "n3", "ip", "route", "del", *route, check=False)
    problems = [it for it in json.loads(output) if it["level"] == "problem"]
    assert status == 1 and [(it["topic"], it["nodes"]) for it in problems] == [
        ("shared memory", ["n2"]),
        ("network", ["n3"]),
    ]
    assert "/dev/shm has 64.0 MiB" in problems[0]["text"] and "unreachable from n1, n2" in problems[1]["text"]
    assert not [*(folder / "runs").iterdir()]

    status, output = doctor("run.dir=/dev/shm", "--wait=1")
    assert status == 1 and "n[2-3] did not report to /dev/shm within 1 s" in output
    status, output = doctor("rdzv.dead_after=100", "ckpt.dir=/dev/shm", "--json")
    problems = [it for it in json.loads(output) if it["level"] == "problem"]
    assert status == 1 and [(it["topic"], len(it["nodes"])) for it in problems] == [("ckpt.dir", 2)]
    assert "does not see what" in problems[0]["text"]
    assert cluster.leftovers() == {}


@pytest.mark.parametrize("shared", [True, False])
def test_two_nodes_find_out_whether_they_share_the_ckpt_dir(tmp_path, shm, monkeypatch, shared):
    allocation = SimpleNamespace(step="0", step_nodes=("a", "b"), job_id="1", requeues=0)
    monkeypatch.setattr(storage, "_MOST_BLOCKS", 1)
    examinations, folders = [], {name: tmp_path / ("ckpt" if shared else name) for name in "ab"}
    for name, folder in folders.items():
        monkeypatch.setattr(examination, "node_name", lambda name=name: name)
        settings = [f"run.dir={tmp_path}/run", f"ckpt.dir={folder}", f"ckpt.shm_dir={shm}", "agent.address=127.0.0.1"]
        examinations.append(examination.Examination(load(settings), allocation, 1 << 20, 30))
    with ThreadPoolExecutor(2) as threads:
        (found,) = filter(None, threads.map(examination.Examination.run, examinations))
    assert [(it.level, it.nodes) for it in found if it.topic == "ckpt.dir"] == ([] if shared else [("problem", ("b",))])
    assert not [path for folder in folders.values() for path in folder.iterdir()]
