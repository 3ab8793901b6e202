"""The caches of torch.compile reach a spare and the next job, and nobody else's code does."""

import os
import signal

import msgspec
import pytest
from harness import SCRIPTS, until
from harness.jobs import cli

from slurmflash.compile_cache import FETCHED, storage, worker
from slurmflash.errors import DamagedError
from slurmflash.store import open_store

NAME, OTHER = "a" * 32, "b" * 32


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["profile", pytest.param("kernels", marks=pytest.mark.further)])
def test_a_restart_a_spare_and_the_next_job_compile_warm(machine, kind):
    def start(job, *settings):
        return machine.run(*settings, "--", SCRIPTS / "compiled.py", machine.folder, kind, env={"JOB": job})

    def compiled(job, count):
        until(lambda: len(job.find("compiled ")) >= count, lambda: job.console, 400)
        return job.find(r"compiled (\w+) on (\w+): (.*)")[count - 1]

    job = start("first", "nodes.local=2", "nodes.spares=1")
    how, _, result = compiled(job, 1)
    ready = float(job.find(r"at (\S+) compiled")[0])
    assert how == "cold"
    until(lambda: [e for e in job.events("compile_cache") if e["time"] > ready], lambda: job.console)
    assert cli("scale", machine.run_dir, "--drain", "local0").returncode == 0
    assert compiled(job, 2) == ("warm", "local1", result)
    os.kill(job.worker_pid(0, attempt=1), signal.SIGKILL)
    assert compiled(job, 3) == ("warm", "local1", result)
    (machine.folder / "end").touch()
    assert not job.wait().find("caches of torch.compile")
    moves = [(event["node"], event["action"]) for event in job.events("compile_cache")]
    assert [move for move in moves if move != ("local0", "stored")] == [("local1", "fetched")]

    assert compiled(start("next").wait(timeout=400), 1)[::2] == ("warm", result)
    (bundle,) = machine.run_dir.glob("compile/*/" + "?" * 32)  # the earlier ones were deleted
    if kind == "kernels":
        bundle.write_bytes(bundle.read_bytes()[:-1])
        job = start("damaged").wait(timeout=400)
        assert compiled(job, 1)[::2] == ("cold", result) and job.find("not loaded.* is missing, damaged")


@pytest.fixture(params=["folder", "s3"])
def store(request, tmp_path):
    root = f"s3://{request.getfixturevalue('bucket')}" if request.param == "s3" else tmp_path
    (store := open_store(f"{root}/run")).ensure()
    return store


def test_only_this_users_bundles_of_this_run_are_loaded(store, tmp_path):
    assert not storage.read_key(store)
    key = storage.make_key(store)
    assert key == storage.make_key(store) == storage.read_key(store)
    (file := tmp_path / "bundle").write_bytes(b"code")

    def stored(bundles, name):
        bundles.put(name, file)
        return f"{bundles._folder}/{name}"

    ours = storage.Bundles(store, "run", key)
    place = stored(ours, NAME)
    good = store.get(place)
    foreign = [storage.Bundles(store, "another run", key), storage.Bundles(store, "run", b"a teammate's key")]
    planted = [store.get(stored(bundles, NAME)) for bundles in foreign] + [store.get(stored(ours, OTHER))]
    for data in [*planted, good[:-1], good[:-1] + b"E", b""]:
        store.put(place, data)
        with pytest.raises(DamagedError, match="not written by you in this run"):
            ours.get(NAME)
        assert ours.get(stored(ours, NAME)[-32:]) == b"code", "it can be stored again"
    ours.name(0, {0: NAME})
    ours.prune()
    assert store.list(ours._folder).keys() == {"node-0.json", NAME}
    store.put(f"{ours._folder}/node-0.json", b'{"format": 1, "names": {"0": "../../run.json"}}')
    assert not ours.names(0)


@pytest.mark.parametrize("harm", ["opened", "another user's"])
def test_a_key_that_is_not_private_is_replaced(tmp_path, harm):
    key = storage.make_key(store := open_store(str(tmp_path)))
    (file,) = tmp_path.glob("tokens/*")
    if harm == "opened":
        file.chmod(0o660)
    elif os.geteuid():
        pytest.skip("needs root")
    else:
        os.chown(file, 61001, -1)
    assert not storage.read_key(store) and storage.make_key(store) not in (key, b"")


def test_a_bundle_of_another_torch_or_machine_is_left_alone(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(cache := tmp_path / "cache"))

    def load(version, machine):
        bundle = worker.Bundle(str(version), b"cut short", [], machine, {"ab/kernel.so": b"code"})
        (tmp_path / f"0{FETCHED}").write_bytes(msgspec.msgpack.encode(bundle))
        worker._load(f"{tmp_path}/0")
        return (cache / "ab/kernel.so").exists()

    with pytest.raises(ValueError, match=r"they are of torch 1\.0"):
        load("1.0", worker._machine())
    assert not load(torch.__version__, "another CPU") and load(torch.__version__, worker._machine())
