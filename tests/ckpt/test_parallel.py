"""Every parallelism resumes exactly, and loads under any other."""

import subprocess
import sys

import pytest
import torch
from harness import SCRIPTS
from harness.jobs import commits
from harness.s3proxy import S3Proxy

pytestmark = pytest.mark.slow
HSDP = torch.__version__ >= "2.8"  # before that, torch cannot train it on CPUs


def possible(*kinds):
    return [kind for kind in kinds if HSDP or "hsdp" not in kind]


KINDS = possible("ddp+compile", "ddp+zero", "fsdp", "fsdp+bf16", "hsdp2", "tp", "fsdp+tp", "pp+fsdp", "pp+tp")
PRELOAD = (
    "worker.preload=[torch._dynamo,torch.distributed.fsdp,torch.distributed.optim,"
    "torch.distributed.tensor.parallel,torchdata.stateful_dataloader]"
)
STOCK = """
import sys
sys.modules["slurmflash"] = None  # importing it now fails
import glob, torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
for kind in sys.argv[1:]:
    dcp_to_torch_save(f"{kind}/step-2", "stock.pt")
    state, expected = torch.load("stock.pt"), {}
    for file in glob.glob(f"full-{kind}-*.pt"):
        expected |= torch.load(file)
    found = dict(state["model"])
    for name, entry in state["optim"]["state"].items():
        found |= {f"{name}:{key}": value for key, value in entry.items()}
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_stride=False)
    print(kind)
"""


def run(machine, nodes, per_node, tasks, hidden=24, env=None):
    size = [f"nodes.local={nodes}", f"worker.per_node={per_node}", "worker.max_restarts=1", PRELOAD]
    script = [SCRIPTS / "parallel.py", machine.folder / "notes", str(hidden), *tasks]
    job = machine.run(*size, "--", *script, env=env, run_dir=machine.folder / f"run-{len(machine.jobs)}")
    return job.wait(timeout=280)


def loads(*pairs):
    return [f"{pair}={pair.partition('<')[2]}" for pair in pairs]


def check_loads(job, pairs, ranks, sources):
    found = job.find(rf"(\S+) loaded (\S+) from (?:{sources})")
    assert sorted(f"{kind}<{saved}" for kind, saved in found) == sorted(pairs * ranks)


@pytest.mark.parametrize("sizes", [(1, 3), pytest.param((2, 6), marks=pytest.mark.further)], ids=str)
def test_each_parallelism_resumes_exactly_and_loads_on_other_sizes(machine, bucket, sizes):
    tasks = [f"{kind}={root}{kind}" for kind in KINDS for root in ("", f"s3://{bucket}/")]
    everywhere = sorted([(kind, where) for kind in KINDS for where in ("a folder", "S3")] * 4)
    meshes = possible("tp<fsdp", "fsdp<tp", "hsdp2<fsdp+tp", "fsdp+tp<pp+fsdp", "ddp<ddp+zero", "ddp+zero<fsdp")
    first = run(machine, 2, 2, tasks + loads(*meshes))
    assert len(first.find("rank 0 on local0 failed: killed by SIGKILL")) == 1
    assert sorted(first.find(r"(\S+) resumed exactly from (?:memory|peer) for (.*)")) == everywhere
    check_loads(first, meshes, 4, "memory|peer")
    second = run(machine, 1, 4, tasks)
    assert sorted(second.find(r"(\S+) resumed exactly from storage for (.*)")) == everywhere

    common = possible("fsdp<fsdp", "tp<hsdp2", "fsdp<fsdp+tp", "ddp+zero<ddp+zero")
    for nodes, per_node, pairs in [
        (2, 1, [*common, "fsdp+bf16<fsdp+bf16"]),
        (1, 3, [*common, "pp<pp+tp"]),
        (2, 3, [*common, "fsdp+tp<tp", "hsdp2<ddp+compile"]),
        (1, 1, [f"plain<{kind}" for kind in KINDS if "bf16" not in kind]),
    ]:
        if nodes * per_node in sizes:
            check_loads(run(machine, nodes, per_node, loads(*pairs)), pairs, nodes * per_node, "storage")

    stock = subprocess.run([sys.executable, "-c", STOCK, *KINDS], cwd=machine.folder, capture_output=True, text=True)
    assert stock.stdout.split() == KINDS, stock.stderr


@pytest.mark.skipif(not HSDP, reason="this torch cannot train HSDP on CPUs")
@pytest.mark.parametrize(
    ("nodes", "per_node", "kinds"),
    [(1, 8, ["hsdp2", "pp+fsdp+tp"]), (2, 8, ["hsdp2", "hsdp4"])],
    ids=["8", "16"],
)
@pytest.mark.further
def test_replicas_do_not_download(machine, s3_server, bucket, nodes, per_node, kinds):
    tasks, ranks = [f"{kind}=s3://{bucket}/{kind}" for kind in kinds], nodes * per_node
    first = run(machine, nodes, per_node, tasks, hidden=4800)
    assert sorted(first.find(r"(\S+) resumed exactly from (?:memory|peer)")) == sorted(kinds * ranks)
    with S3Proxy(s3_server) as proxy:
        second = run(machine, nodes, per_node, tasks, hidden=4800, env=proxy.env)
    assert sorted(second.find(r"(\S+) resumed exactly from storage")) == sorted(kinds * ranks)
    for kind in kinds:
        (commit,) = commits(f"s3://{bucket}/{kind}")
        read = sum(size for _, path, size in proxy.served if f"/{kind.replace('+', '%2B')}/" in path)
        print(f"{kind} on {ranks} ranks: read {read} bytes of {commit['bytes']}")
        assert commit["bytes"] <= read <= 1.05 * commit["bytes"]
        assert commit["bytes"] < 1.3 * 3 * 4 * 3 * 15 * 4800 + ranks * 60_000, "and replicas are written once"
