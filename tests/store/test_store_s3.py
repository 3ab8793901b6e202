"""S3 servers that differ from MinIO, played by a proxy before it, and credentials that change during a run."""

import os
from concurrent.futures import ThreadPoolExecutor

import botocore.session
import pytest
from harness.nodes import node, numbered  # noqa: F401
from harness.s3proxy import DirectoryBucket, ignores_conditions, proxy, refuses_conditions  # noqa: F401

from slurmflash.cli.main import main
from slurmflash.errors import StoreDenied, StoreError, UsageError
from slurmflash.store import open_store, s3, s3_bulk
from slurmflash.store.probe import probe

# ruff: noqa: F811

pytestmark = pytest.mark.slow
LARGE = 5 << 20  # float32s: two parts


def steps_in(url):
    return [name for name in open_store(url).list() if name.startswith("step-")]


class Keys:
    """Temporary keys from the server, in a credentials file. The proxy refuses all but the newest."""

    def __init__(self, proxy, monkeypatch, path, refusal):
        self._sts = botocore.session.Session().create_client("sts")
        self._path, self._issued = path, []
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(path))
        self.issue()
        self.write()

        def quirk(request):
            ended = any(keys["AccessKeyId"] in request.headers["Authorization"] for keys in self._issued[:-1])
            return request.refuse(*refusal) if ended else None

        proxy.quirk = quirk

    def issue(self):
        role = {"RoleArn": "arn:aws:iam::000000000000:role/job", "RoleSessionName": "job"}
        self._issued.append(self._sts.assume_role(**role)["Credentials"])

    def write(self):
        text = "aws_access_key_id={AccessKeyId}\naws_secret_access_key={SecretAccessKey}\n"
        self._path.write_text(f"[default]\n{text}aws_session_token={{SessionToken}}\n".format(**self._issued[-1]))


def test_checkpoints_go_on_after_the_credentials_were_rotated(node, bucket, proxy, monkeypatch, tmp_path):
    keys = Keys(proxy, monkeypatch, tmp_path / "credentials", (400, "ExpiredToken"))
    with node.open(url := f"s3://{bucket}/a") as ckpt:
        for step in (1, 2):
            ckpt.save(step, numbered(step, LARGE), persist=True)
            ckpt.wait()
            keys.issue(), keys.write()
    assert 400 in proxy.fired and not node.said("persist_failed")
    with node.reboot().open(url) as ckpt:
        assert ckpt.load(state := numbered(0, LARGE)) == 2 and state["x"].eq(2).all()


@pytest.mark.parametrize("refusal", [(403, "InvalidAccessKeyId"), (403, "AccessDenied")])
def test_a_store_that_does_not_retry_misses_no_request_over_a_rotation(bucket, proxy, monkeypatch, tmp_path, refusal):
    keys = Keys(proxy, monkeypatch, tmp_path / "credentials", refusal)
    store = open_store(f"s3://{bucket}/a", retry_for=0)
    store.put("x", b"1")
    keys.issue(), keys.write()
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(store.get, "xxxx")) == [b"1"] * 4
    assert 403 in proxy.fired


def test_new_credentials_that_come_late_are_waited_for_but_wrong_ones_are_not(bucket, proxy, monkeypatch, tmp_path):
    keys = Keys(proxy, monkeypatch, tmp_path / "credentials", (403, "InvalidAccessKeyId"))
    store = open_store(f"s3://{bucket}/a", retry_for=30)
    store.put("x", b"1")
    keys.issue()
    with pytest.raises(StoreDenied, match="InvalidAccessKeyId"):
        open_store(store.root).get("x")
    proxy.fired.clear()
    proxy.fault = lambda *_: keys.write() if len(proxy.fired) == 3 else None
    assert store.size("x") == 1 and len(proxy.fired) > 3


@pytest.mark.parametrize(("quirk", "said"), [(refuses_conditions, "has no"), (ignores_conditions, "ignores")])
def test_a_server_without_conditional_writes_takes_checkpoints_but_no_run_dir(node, bucket, proxy, quirk, said):
    proxy.quirk = quirk
    with pytest.raises(UsageError, match=f"run.dir=s3://.*/r {said} conditional writes.*ckpt.dir may stay"):
        probe("run.dir", f"s3://{bucket}/r", coordinates=True)
    assert not open_store(f"s3://{bucket}/r").list()
    probe("ckpt.dir", url := f"s3://{bucket}/c", coordinates=False)
    proxy.fired.clear()
    node.fill([1, 2], url, keep=1)
    assert proxy.fired and node.reboot().resume(url) == 2
    store = open_store(url)
    assert [store.create("x", data) for data in (b"1", b"2")] == [True, False] and store.get("x") == b"1"


@pytest.mark.parametrize(
    ("lacks", "refusal"), [("part copies", (400, "InvalidArgument")), ("any copies", (501, "NotImplemented"))]
)
def test_a_server_that_cannot_copy_still_gets_the_copy(s3_server, bucket, proxy, monkeypatch, lacks, refusal):
    def quirk(request):
        copies = "x-amz-copy-source" in request.headers and (lacks == "any copies" or "partNumber" in request.query)
        return request.refuse(*refusal) if copies else None

    monkeypatch.setattr(s3, "_COPIED_PART", 9 << 20)
    store, proxy.quirk = open_store(f"s3://{bucket}/a"), quirk
    store.put("x", data := os.urandom(17 << 20))
    store.copy("x", "d/first", len(data))
    refused = len(proxy.fired)
    store.copy("x", "d/second", len(data))
    assert len(proxy.fired) == refused > 0, "it does not ask again"
    assert any(method == "GET" and size > 1 << 20 for method, _, size in proxy.served) == (lacks == "any copies")
    assert store.get("d/first") == store.get("d/second") == data
    assert s3_server.fs.find(f"{bucket}/a/d") == [f"{bucket}/a/d/first", f"{bucket}/a/d/second"]
    assert not s3_server.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix="a/d/first").get("Uploads")


def test_a_conflict_between_conditional_writes_is_retried_even_where_faults_are_not(bucket, proxy):
    store = open_store(f"s3://{bucket}/a", retry_for=0, coordinates=True)
    proxy.quirk = lambda request: request.refuse(409, "ConditionalRequestConflict") if len(proxy.fired) < 2 else None
    for data, wins in [(b"first", True), (b"second", False)]:
        proxy.fired.clear()
        assert store.create("x", data) == wins and proxy.fired == [409, 409]
    proxy.quirk = lambda request: request.refuse(409, "ConditionalRequestConflict")
    with pytest.raises(StoreError, match=r"cannot write .*/a/y: .*Conflict"):
        store.create("y", b"1")


def test_a_directory_bucket_gives_the_newest_step_and_loses_the_oldest(node, bucket, proxy, s3_server):
    proxy.quirk = DirectoryBucket()
    node.fill([8, 9, 10, 11], url := f"s3://{bucket}/a b", keep=3)
    assert node.reboot().resume(url) == 11 and steps_in(url) == ["step-10", "step-11", "step-9"]
    assert any("continuation-token" in path for _, path, _ in proxy.served)


def test_a_dead_writers_upload_is_aborted_in_a_directory_bucket(bucket, proxy, s3_server):
    def uploads():
        return s3_server.fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix="a/d/x").get("Uploads")

    store, proxy.quirk = open_store(f"s3://{bucket}/a", retry_for=0), DirectoryBucket()
    proxy.fault = lambda method, path: 503 if "uploadId" in path else None
    with pytest.raises(StoreError):
        store.put("d/x", bytes(17 << 20))
    assert uploads()
    proxy.fault = lambda *_: None
    store.discard_folder("d")
    assert 400 in proxy.fired and not uploads() and not store.list()


def test_the_doctor_warns_of_a_versioned_bucket_until_a_rule_frees_its_versions(
    bucket, proxy, s3_server, tmp_path, capsys
):
    def expire(prefix):
        rule = {"Status": "Enabled", "Filter": {"Prefix": prefix}, "NoncurrentVersionExpiration": {"NoncurrentDays": 1}}
        rules = {"Rules": [rule]}
        s3_server.fs.call_s3("put_bucket_lifecycle_configuration", Bucket=bucket, LifecycleConfiguration=rules)

    store = open_store(f"s3://{bucket}/runs/a")
    assert not store.keeps_deleted()
    s3_server.fs.call_s3("put_bucket_versioning", Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    assert main(["doctor", f"run.dir={tmp_path}", f"ckpt.dir={store.root}", "--state=1M"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert f"ckpt.dir={store.root} is in a versioned bucket" in said and "lifecycle rule" in said
    expire("logs/")
    assert store.keeps_deleted()
    proxy.fault = lambda method, path: 403 if "versioning" in path else None
    assert not store.keeps_deleted() and proxy.fired, "a user who may not ask is told nothing"
    proxy.fault = lambda *_: None
    expire("runs/")
    assert not store.keeps_deleted()


def test_a_download_goes_straight_from_the_socket_and_is_as_right_where_it_cannot(bucket, monkeypatch):
    """The quick way uses private names of botocore and urllib3. This fails if a release of theirs has moved them."""
    store, copy, copied = open_store(f"s3://{bucket}/a"), s3_bulk._copy, []
    store.put("x", data := os.urandom(2 << 20))
    monkeypatch.setattr(s3_bulk, "_copy", lambda *arguments: copied.append(1) or copy(*arguments))
    for copies in ([], [1]):
        assert store.get_into("x", memoryview(back := bytearray(len(data)))) == len(data)
        assert back == data and copied == copies
        monkeypatch.setattr(s3_bulk, "HTTPResponse", int)
