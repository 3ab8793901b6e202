"""Bad input gets one clear message and status 2, before anything starts."""

import re

import pytest
from harness import SCRIPTS
from harness.jobs import cli
from harness.s3 import MINIO

from slurmflash.cli.main import main

ECHO = str(SCRIPTS / "echo.py")
CASES = [
    (["worker.pernode=2", "--", ECHO], "unknown setting 'worker.pernode'; the nearest is worker.per_node"),
    (["max_restarts=2", "--", ECHO], "the nearest is worker.max_restarts"),
    (["worker.per_node=two", "--", ECHO], "worker.per_node must be a whole number, not 'two'"),
    (["worker.per_node=0", "--", ECHO], "worker.per_node must be at least 1, not 0"),
    (["nodes.max=1:4", "--", ECHO], "nodes.max must be a whole number, not '1:4'"),
    (["worker.warm=maybe", "--", ECHO], "worker.warm must be true or false"),
    (["rdzv.timeout=soon", "--", ECHO], "rdzv.timeout must be a duration such as"),
    (["rdzv.timeout=nan", "--", ECHO], "rdzv.timeout must be a duration such as"),
    (["log.ranks=first", "--", ECHO], "log.ranks must be all, none, or ranks"),
    (["nodes.min=3", "nodes.max=2", "--", ECHO], "nodes.min (3) is above nodes.max (2)"),
    (["nodes.local=2", "nodes.min=3", "--", ECHO], "nodes.min is 3, but the job has 2 nodes"),
    (["nodes.local=3", "nodes.min=3", "nodes.unit=2", "--", ECHO], "no multiple of nodes.unit (2)"),
    (["nodes.max=2", "--", ECHO], "2 hosts can meet only in a run.dir that they share"),
    (["--", "missing.py"], "no such script or program: missing.py"),
    (["--", "-m", "no_such_module"], "no module named no_such_module"),
    (["worker.per_node=2"], "no script given"),
    ([ECHO], "put -- before the script"),
    (["--nproc-per-node=2", "--", ECHO], "unknown argument --nproc-per-node=2"),
    (
        ["ckpt.keep=5", "--", "torchrun", "--standalone", "--nproc_per_node", "8", "my train.py", "--lr", "1"],
        "Run: slurmflash run ckpt.keep=5 worker.per_node=8 -- 'my train.py' --lr 1",
    ),
    (["--", "python", "-m", "torch.distributed.run", "--nnodes=2", "-m", "t"], "Run: slurmflash run -- -m t"),
    (["--", "accelerate", "launch", "--multi_gpu", "t.py"], "Run: slurmflash run -- t.py"),
    (["run.dir=/proc/nope/run", "--", ECHO], "run.dir is not usable: cannot make the folder /proc/nope/run"),
    ([f"run.dir={ECHO}", "--", ECHO], "it is a file, not a folder"),
    (["run.dir=tape://robot/run", "--", ECHO], "run.dir must be a folder or a URL such as s3://..., but fsspec"),
    (["ckpt.storage=s3", "--", ECHO], "ckpt.storage=s3 needs a bucket: add ckpt.s3.bucket=NAME"),
    (["ckpt.storage=tape", "--", ECHO], "ckpt.storage must be one of fs, nfs, s3"),
    (["ckpt.s3.bucket=b", "--", ECHO], "add ckpt.storage=s3"),
    (["agent.interface=nope0", "--", ECHO], "agent.interface=nope0 has no IPv4 address"),
    (["log.dir=s3://bucket/logs", "--", ECHO], "log.dir must be on a file system"),
    (["ckpt.shm_dir=", "--", ECHO], "ckpt.shm_dir must name a folder"),
    (["agent.name=a/b", "--", ECHO], "agent.name must be letters"),
    (["--config", "missing.yaml", "--", ECHO], "cannot read the settings file missing.yaml"),
]


@pytest.mark.parametrize(("words", "message"), CASES, ids=[message[:40] for _, message in CASES])
def test_it_is_refused_before_anything_starts(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["run", *words]) == 2
    out, err = capsys.readouterr()
    assert out == "" and re.fullmatch(r"slurmflash: error: .*\n", err) and message in err
    assert not list(tmp_path.iterdir())


def test_a_log_dir_or_an_endpoint_that_cannot_work(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", ECHO)
    assert main(["run", "log.dir=~/logs", "--", ECHO]) == 2
    assert f"log.dir={ECHO}/logs is not usable" in capsys.readouterr().err
    monkeypatch.setenv("AWS_ENDPOINT_URL", "127.0.0.1:9")
    assert main(["run", "run.dir=s3://bucket/run", "--", ECHO]) == 2
    assert "must begin with http:// or https://" in capsys.readouterr().err


@pytest.mark.slow
def test_refused_credentials_and_a_missing_bucket(bucket, tmp_path, monkeypatch):
    def refusal(name):
        done = cli("run", "ckpt.storage=s3", f"ckpt.s3.bucket={name}", "--", ECHO, cwd=tmp_path)
        assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
        return done.stderr

    assert "there is no bucket 'not-there'" in refusal("not-there")
    if MINIO:  # moto takes any key
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "a-wrong-secret")
        assert re.search("ckpt.dir is not usable: .*signature.*check the AWS credentials", text := refusal(bucket))
        assert "a-wrong-secret" not in text
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "Unable to locate credentials" in refusal(bucket)


def test_commands_on_what_is_not_a_run(tmp_path, capsys):
    assert main(["ckpt", "list", str(tmp_path / "nope")]) == 2
    assert main(["stop", str(tmp_path)]) == 2
    assert re.fullmatch(r".*there is no folder .*\n.*is not the folder of a run\n", capsys.readouterr().err)
