"""What the rest relies on, in a folder, at each kind of URL, on mounts without hard links and on real NFS."""

import gc
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
from harness import ROOT, SCRIPTS, unavailable
from harness.remotes import places
from harness.s3 import MINIO

from slurmflash.errors import DamagedError, StoreError
from slurmflash.store import FOLDER, open_store
from slurmflash.store.probe import probe
from slurmflash.store.scratch import remove_tree

EVERYWHERE = places("folder", "s3", "s3a", "sftp", "bucket-mount", further=["share-mount", "ftp"])


@pytest.fixture
def store(place):
    store = open_store(f"{place}/a [b]*é", retry_for=1)
    store.ensure()
    return store


@EVERYWHERE
def test_objects_are_put_listed_and_deleted_by_their_exact_names(store):
    for key in ("d/x*", "d/xy", "d/e/z"):
        store.put(key, key.encode())
    assert store.list("d", sizes=True) == {"x*": 4, "xy": 4, "e": FOLDER}
    assert (store.get("d/x*"), store.get("d/e/z", 2, 2), store.get("d/xy", 9, 2)) == (b"d/x*", b"e/", b"")
    store.delete("d/x*")
    store.delete("d/x*")
    assert (store.get("d/x*"), store.get("d/xy"), store.list("nothing")) == (None, b"d/xy", {})
    assert (store.get("d/e"), store.size("d/e"), store.size("d/xy")) == (None, None, 4)


@places("folder", "s3", "s3a", "sftp", "bucket-mount", further=["share-mount"])
def test_a_large_object_goes_from_memory_to_memory(store):
    data, back = memoryview(os.urandom((33 << 20) + 5)), bytearray((33 << 20) + 5)
    store.put("big", data)
    assert store.get_into("big", memoryview(back)) == len(data) and back == data
    assert (store.get_into("big", memoryview(bytearray(3))), store.get_into("no", memoryview(back))) == (
        len(data),
        None,
    )


@pytest.mark.slow
def test_an_endpoint_that_only_fsspecs_own_settings_name_serves_large_objects_too(bucket, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": os.environ["AWS_ENDPOINT_URL"]})
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")
    test_a_large_object_goes_from_memory_to_memory(open_store(f"s3://{bucket}/x", retry_for=1))


@EVERYWHERE
def test_a_write_that_breaks_off_leaves_what_was_there_and_a_copy_is_whole(store):
    def chunks(length):
        yield bytes(length)
        raise DamagedError("the source is bad")

    store.put("d/old", b"first")
    store.put("d/old", b"second")
    for key in ("d/old", "d/new"):
        with pytest.raises(DamagedError, match="the source is bad"):
            store.put_from(key, 40 << 20, chunks)
    gc.collect()  # some of fsspec's files publish themselves when they are collected
    store.copy("d/old", "e/copy", 6)
    assert (store.list("d", sizes=True), store.get("d/old"), store.get("e/copy")) == ({"old": 6}, b"second", b"second")
    remove_tree(store, "d")
    assert store.list() == {"e": FOLDER} and store.size("d/old") is None


@EVERYWHERE
def test_create_replaces_nothing_even_where_it_is_not_atomic(store):
    assert [store.create("d/x", data) for data in (b"first", b"second", b"first")] == [True, False, True]
    assert store.list("d", sizes=True) == {"x": 5}


@places("folder", "s3", "s3a", "sftp")
def test_create_has_one_winner_and_knows_its_own_write(place):
    probe("run.dir", place, coordinates=True)
    store = open_store(place, retry_for=1, coordinates=True)
    if store.root.startswith("s3") and not MINIO:
        unavailable("moto's conditional writes are not atomic")
    with ThreadPoolExecutor(6) as threads:
        for race in range(40):
            won = list(threads.map(lambda n, race=race: store.create(f"r/{race}", b"%d" % n), range(6)))
            assert sum(won) == 1 and store.get(f"r/{race}") == b"%d" % won.index(True)
    assert store.create("r/39", store.get("r/39")), "a request that is sent again must not lose to itself"


def test_a_folder_that_is_away_is_waited_for_and_not_made_anew(tmp_path):
    store = open_store(str(tmp_path / "root"), retry_for=0.2)
    with pytest.raises(StoreError, match=r"cannot write .*root/a/b: No such file.*tried for 0.2 s"):
        store.put("a/b", b"1")
    assert not list(tmp_path.iterdir())
    store.retry_for = 30
    threading.Timer(0.2, store.ensure).start()
    store.put("a/b", b"1")
    assert store.get("a/b") == b"1"


@pytest.mark.cluster
def test_two_real_nfs_clients_see_each_others_records_at_once_and_run_a_job():
    if os.geteuid() or not shutil.which("linux.uml"):
        unavailable("real NFS clients need root and tests/testbed/setup")
    command = f"{sys.executable} {SCRIPTS / 'nfs_client.py'}"
    done = subprocess.run([ROOT / "tests/testbed/realnfs", command, command], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "A: stat is blind: True" in done.stdout, "the clients do cache failed lookups"
    wins = [set(line.split()[2:]) for line in done.stdout.splitlines() if line[3:].startswith("won")]
    assert len(wins) == 2 and not wins[0] & wins[1] and len(wins[0] | wins[1]) == 20
    for client in "AB":
        assert f"{client}: [slurmflash" in done.stdout and done.stdout.count("job finished") == 2
    assert done.stdout.count("attempt 1: 2 ranks on A, B") == 2
