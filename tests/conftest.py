import fcntl
import os
import shutil
import signal
import tempfile
from pathlib import Path

import pytest
from harness import ROOT
from harness.cluster import RELEASES, Cluster
from harness.jobs import Machine
from harness.remotes import place, sftp  # noqa: F401
from harness.s3 import S3Server
from hypothesis import HealthCheck, settings

from slurmflash.config.values import KEYS

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No test may reach a real cluster, cloud or metadata service, whatever the shell has set.
for _name in [name for name in os.environ if name.startswith(("SLURM", "SBATCH_", "AWS_", "FSSPEC_", "RCLONE_"))]:
    del os.environ[_name]
os.environ |= {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "PYTHONPATH": str(ROOT),  # this checkout, even where the environment has another installed
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests of the CUDA paths, and only those")
    parser.addoption("--frameworks", action="store_true", help="run the frameworks' further cases, and only those")
    parser.addoption("--versions", action="store_true", help="run the tests across versions of torch, and only those")
    parser.addoption("--further", action="store_true", help="run the other cases that CI has no time for")
    parser.addoption("--slurm", choices=RELEASES, default=RELEASES[0], help="for the tests that use one release")


def pytest_configure(config):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # started with `&`, we and our jobs would ignore it
    if not config.getoption("--gpu"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_collection_modifyitems(config, items):
    for name in ("gpu", "frameworks", "versions", "further"):
        wanted = config.getoption(f"--{name}")
        config.hook.pytest_deselected(items=[item for item in items if bool(item.get_closest_marker(name)) != wanted])
        items[:] = [item for item in items if bool(item.get_closest_marker(name)) == wanted]


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Heavy tests of two test runs take turns: on few cores they would starve each other's heartbeats."""
    if not (item.get_closest_marker("slow") or item.get_closest_marker("cluster")):
        return (yield)
    with open(Path(tempfile.gettempdir(), f"slurmflash-tests-{os.getuid()}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def site_settings(tmp_path_factory):
    """Node checks take seconds at each start, so only the tests of them turn them on."""
    site = tmp_path_factory.mktemp("site") / "site.yaml"
    site.write_text("check.on_start: false\n" if "check.on_start" in KEYS else "")
    os.environ |= {"SLURMFLASH_CONFIG": str(site), "XDG_STATE_HOME": str(site.parent)}


@pytest.fixture(autouse=True)
def own_state_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture
def shm():
    folder = Path(tempfile.mkdtemp(prefix="test-", dir="/dev/shm"))
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def machine(tmp_path, shm):
    machine = Machine(tmp_path, shm)
    yield machine
    machine.stop()


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    yield server
    server.stop()


def _use(server, monkeypatch):
    for name, value in server.env.items():
        monkeypatch.setenv(name, value)
    return server.bucket()


@pytest.fixture
def bucket(s3_server, monkeypatch):
    """A new bucket on loopback, with the environment set up for it."""
    return _use(s3_server, monkeypatch)


@pytest.fixture(scope="session")
def whole_cluster(pytestconfig):
    cluster = Cluster(5, "--fs=cached", "--cgroups", release=pytestconfig.getoption("--slurm"))
    yield cluster
    cluster.down()


def _lend(cluster, pytestconfig):
    cluster.reset()
    earlier = set(cluster.shared.iterdir())
    yield cluster
    captured = pytestconfig.getoption("capture") != "no"  # then pytest shows this only if the test has failed
    for folder in set(cluster.shared.iterdir()) - earlier if captured else ():
        for output in folder.glob("slurm-*.out"):
            print(f"{output.name}:\n{output.read_text(errors='replace')[-8000:]}")
    cluster.command("scancel", "--user=root")


@pytest.fixture
def cluster(whole_cluster, pytestconfig):
    """Five idle nodes, n1 to n5, with cgroups, whose shared folder caches like NFS."""
    yield from _lend(whole_cluster, pytestconfig)


@pytest.fixture(scope="module", params=[pytest.param(RELEASES[0], marks=pytest.mark.further), RELEASES[1]])
def whole_site(request):
    cluster = Cluster(5, "--cgroups", "--mixed", release=request.param, conf="PartitionName=gpu Nodes=n[1-4]")
    yield cluster
    cluster.down()


@pytest.fixture
def site(whole_site, pytestconfig):
    """Five idle nodes on two switches, with cgroups and two threads a core, on each release. n5 has no GPU."""
    yield from _lend(whole_site, pytestconfig)


@pytest.fixture(scope="session")
def cluster_s3_server(whole_cluster, tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("cluster-s3"), whole_cluster.host)
    yield server
    server.stop()


@pytest.fixture
def cluster_bucket(cluster_s3_server, monkeypatch):
    """A new bucket that the cluster's nodes can reach."""
    return _use(cluster_s3_server, monkeypatch)
