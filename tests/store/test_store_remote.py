"""Checkpoints and runs at fsspec's URLs, and on mounts without hard links."""

import contextlib
import errno
import os
import signal
import stat
import sys

import pytest
import safetensors.torch
import torch
from fsspec.registry import _registry
from harness import EXAMPLE, SCRIPTS, SLURMFLASH, unavailable, until
from harness.jobs import cli, committed_steps
from harness.nodes import node, numbered  # noqa: F401
from harness.remotes import PASSWORD, bucket_mount, log_in, places, served_by_rclone

from slurmflash.cli.main import main
from slurmflash.config.values import location
from slurmflash.errors import StoreError, UsageError
from slurmflash.proc.command import parse
from slurmflash.store import open_store
from slurmflash.store.base import NoCreateOnce
from slurmflash.store.probe import probe

# ruff: noqa: F811

ECHO = str(SCRIPTS / "echo.py")


@places("sftp", "bucket-mount", further=["s3a", "share-mount"])
def test_checkpoints_are_kept_archived_resumed_and_opened_by_the_commands(place, node, tmp_path, capsys):
    probe("ckpt.dir", url := f"{place}/ckpt", coordinates=False)
    node.fill([1, 2, 3], url, keep=2, archive=f"{place}/archive")
    assert node.reboot().resume(url) == 3 and node.resumed.source == "storage"
    assert not node.said("warning") and not node.said("persist_failed")
    assert {name for name in open_store(url).list() if not name.startswith(".")} == {"step-2", "step-3"}

    assert main(["ckpt", "list", url]) == main(["ckpt", "verify", f"{place}/archive"]) == 0
    out = tmp_path / "two.safetensors"
    assert main(["ckpt", "export", f"{url}/step-2", str(out)]) == 0
    open_store(place).put("two.safetensors", out.read_bytes())
    for number, (source, step) in enumerate([("archive/step-1", 1), ("two.safetensors", 2)]):
        with node.reboot().open(tmp_path / f"new-{number}") as ckpt:
            ckpt.load(state := {"x": torch.zeros(64)}, init_from=f"{place}/{source}")
        assert state["x"].eq(step).all()


@pytest.mark.slow
def test_init_from_takes_a_file_from_a_web_server(node, tmp_path):
    with served_by_rclone("http", tmp_path / "served") as url, node.open() as ckpt:
        safetensors.torch.save_file({"x": torch.ones(64)}, tmp_path / "served/model.safetensors")
        ckpt.load(state := {"x": torch.zeros(64)}, init_from=f"{url}/model.safetensors")
    assert state["x"].eq(1).all()


@places("bucket-mount", further=["share-mount", "ftp"])
def test_a_run_dir_without_an_atomic_create_is_refused_with_the_remedy(place, capsys):
    assert main(["run", f"run.dir={place}", "--", ECHO]) == 2
    said = capsys.readouterr().err
    assert f"run.dir={place} has no " in said and "use a shared folder" in said and "ckpt.dir may stay" in said
    assert not open_store(place).list()
    with pytest.raises(NoCreateOnce):  # as on a node that the probe did not run on
        open_store(place, coordinates=True).create("x", b"1")


@pytest.mark.slow
def test_an_sftp_server_whose_rename_replaces_files_is_refused_as_run_dir(tmp_path, monkeypatch):
    log_in(monkeypatch)
    with served_by_rclone("sftp", tmp_path / "served") as url:
        with pytest.raises(UsageError, match=r"ckpt\.dir may stay"):
            probe("run.dir", f"{url}/run", coordinates=True)
        store = open_store(f"{url}/run")
        assert [store.create("x", data) for data in (b"1", b"2")] == [True, False] and store.get("x") == b"1"


def test_a_mount_that_cannot_rename_is_refused_at_the_start(tmp_path, monkeypatch):
    def lacking(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "link", lacking), monkeypatch.setattr(os, "replace", lacking)
    with pytest.raises(UsageError, match=r"ckpt\.dir is not usable: .*give the bucket's own URL"):
        probe("ckpt.dir", str(tmp_path), coordinates=False)


@places(further=["sftp", "s3a", "bucket-mount", "share-mount"])
def test_a_job_on_two_nodes_outlives_a_worker_and_the_next_resumes_from_storage(place, machine):
    run_dir = f"{place}/run" if "://" in place else machine.run_dir
    words = ["nodes.local=2", f"ckpt.dir={place}/ckpt", "--", EXAMPLE]
    job = machine.run(*words, "--steps=100000", run_dir=run_dir)
    job.expect(r"step 20 loss")
    os.kill(job.worker_pid(1), signal.SIGKILL)
    until(lambda: job.events("restore"), lambda: f"the restart:\n{job.console}")
    assert cli("stop", run_dir).returncode == 0
    job.wait(3)
    step = committed_steps(f"{place}/ckpt")[-1]
    after = machine.run(f"ckpt.shm_dir={machine.shm}/new", *words, f"--steps={step + 2}", run_dir=run_dir).wait()
    assert (step, "storage") in {(event["step"], event["source"]) for event in after.events("restore")}
    assert b"step 20 loss" in job.store.get("logs/attempt-0/rank-0.log")
    assert "finished" in cli("status", run_dir).stdout


@pytest.mark.slow
@pytest.mark.further
def test_two_nodes_commit_through_a_mount_each_of_one_bucket(machine, s3_server, bucket, tmp_path):
    if os.geteuid():
        unavailable("a mount namespace for each node needs root")
    (ckpt := tmp_path / "ckpt").mkdir()

    def start(name):
        own = ["unshare", "--mount", "sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "-"]
        settings = [f"run.dir={machine.run_dir}", f"ckpt.dir={ckpt}/c", f"ckpt.shm_dir={machine.shm}/{name}"]
        settings += ["nodes.max=2", f"agent.name={name}", "agent.address=127.0.0.1"]
        command = [*SLURMFLASH, "run", *settings, "--", EXAMPLE, "--steps=10", "--persist-every=5"]
        return machine.start(*own, tmp_path / name, ckpt, *command, env={"OMP_NUM_THREADS": "1"})

    with contextlib.ExitStack() as stack:
        for name in "ab":
            stack.enter_context(bucket_mount(s3_server, bucket, tmp_path / name, "--dir-cache-time=5ms"))
        jobs = [start(name) for name in "ab"]
        assert [job.wait().events("persist_failed") for job in jobs] == [[], []]
    assert committed_steps(f"s3://{bucket}/c")[-1] == 10 and cli("ckpt", "verify", f"s3://{bucket}/c").returncode == 0


@pytest.mark.slow
def test_sftp_connects_again_after_a_hang_up_and_gives_up_on_a_server_that_is_stuck(sftp):
    store = open_store(sftp.url, retry_for=5, request_timeout=5)
    assert store.create("token", b"1", private=True) and stat.S_IMODE((sftp.folder / "token").stat().st_mode) == 0o600
    sftp.hang_up()
    assert store.get("token") == b"1" and sftp.logins == 2
    store.retry_for, store._timeout = 0, 0.3
    sftp.processes[-1].send_signal(signal.SIGSTOP)
    with pytest.raises(StoreError, match=r"cannot read sftp://.*/token: no answer within 0.3 s"):
        store.get("token")
    store._timeout = 5
    assert store.get("token") == b"1"
    until(lambda: sum(transport.is_active() for transport in sftp.transports) == 1, "the stuck connection to close")


@pytest.mark.slow
def test_sftp_publishes_nothing_if_the_disk_fills_in_the_last_bytes_or_the_folder_is_away(sftp):
    sftp.largest_file = 1 << 20
    with pytest.raises(StoreError, match="cannot write"):
        open_store(sftp.url, retry_for=0).put("x", bytes((1 << 20) + 40_000))
    with pytest.raises(StoreError, match="No such file"):
        open_store(f"{sftp.url}/away", retry_for=0).put("d/x", b"1")
    assert not list(sftp.folder.iterdir())


@pytest.mark.slow
def test_a_wrong_password_is_tried_once_and_not_shown(sftp, monkeypatch):
    log_in(monkeypatch, "wrong-" + PASSWORD)
    with pytest.raises(UsageError, match=r"Authentication failed.*fsspec's settings") as caught:
        probe("ckpt.dir", sftp.url, coordinates=False)
    assert sftp.logins == 1 and PASSWORD not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "package"),
    [("gs://b/c", "gcsfs"), ("abfs://c@a/c", "adlfs"), ("sftp://h/c", "paramiko")],
)
@pytest.mark.parametrize("key", ["ckpt.dir", "ckpt.archive", "run.dir"])
def test_a_missing_back_end_names_its_package(key, url, package, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "fsspec.implementations.sftp", raising=False)
    monkeypatch.delitem(_registry, url.partition(":")[0], raising=False)
    assert main(["submit", "--dry-run", f"{key}={url}", "--", ECHO]) == 2
    said = capsys.readouterr().err
    assert f"{key}={url} needs a package" in said and package in said


@pytest.mark.parametrize(
    "url",
    [
        "sftp://me:hunter2@127.0.0.1:9/run",
        "sftp://me:p@ss hunter2@127.0.0.1:9/run",
        "ftp://me@site:hunter2@127.0.0.1:9/run",
        "s3://AKIA:hunter2/x+y@bucket/run",
        "http://127.0.0.1:9/run?sv=1&sig=hunter2",
    ],
)
def test_a_url_with_a_secret_is_refused_and_not_repeated(url, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    keys = ("run.dir", "run.root", "ckpt.dir", "ckpt.archive", "check.history", "log.dir")
    for words in [*(["run", f"{key}={url}", "--", ECHO] for key in keys), ["status", url], ["ckpt", "list", url]]:
        assert main(words) == 2
        said = "".join(capsys.readouterr())
        assert "holds a password or a token" in said and "; put it in ~/" in said and "hunter2" not in said
    assert not list(tmp_path.iterdir())
    assert "hunter2" not in str(parse([ECHO, f"--init-from={url}"], [])), "the command is logged and recorded"


@pytest.mark.parametrize(
    ("url", "said"),
    [
        ("memory://run", "would be lost"),
        ("simplecache::s3://bucket/run", "is a chain of URLs"),
        ("sftp:///run", "names no bucket or host"),
        ("sftp://host/why?", "question mark"),
    ],
)
def test_a_url_that_would_put_checkpoints_elsewhere_is_refused(url, said):
    with pytest.raises(UsageError, match=said):
        location("ckpt.dir", url)


def test_a_user_a_port_and_an_at_sign_are_no_secrets():
    for url in ("sftp://me@host:22/a@b", "sftp://host:22/a@b", "s3://bucket/12:00@noon", "s3://bucket/why?"):
        assert location("ckpt.dir", url + "/") == url
    assert location("ckpt.dir", "file:///a") == location("ckpt.dir", "local:///a") == "/a"
