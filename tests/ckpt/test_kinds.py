"""Each kind of state in the manual's table ends bit-equal with an undisturbed run. scripts/kinds.py has the kinds.

So do states that scripts/drawn.py draws, whenever `torch.save` resumes them exactly.
To run only some kinds, or other seeds: KINDS=usual,growth SEEDS=100,400 pytest tests/ckpt/test_kinds.py
"""

import os
import re
import sys
from collections import Counter
from functools import partial

import pytest
import torch
from harness import ROOT, SCRIPTS
from harness.nodes import node  # noqa: F401
from harness.stock import stock_load
from torch import nn

from slurmflash import StateError

# ruff: noqa: F811

sys.path.append(str(SCRIPTS))  # they import one another
import drawn
from kinds import KINDS

RANKS = 3
PRELOAD = "worker.preload=[torch._dynamo,torch.distributed.fsdp,torchao.optim]"


@pytest.mark.slow
def test_each_kind_resumes_exactly_from_memory_and_from_storage(machine, request):
    names = os.environ["KINDS"].split(",") if "KINDS" in os.environ else [*KINDS]
    for source, restarts, seeds in [("memory", 1, "0,0"), ("storage", 0, os.environ.get("SEEDS", "0,12"))]:
        settings = ["nodes.local=1", f"worker.per_node={RANKS}", f"worker.max_restarts={restarts}", PRELOAD]
        words = [*settings, "--", SCRIPTS / "resume_kinds.py", f"--seeds={seeds}", *names]
        job = machine.run(*words, run_dir=machine.folder / source, env={"TORCHDYNAMO_DISABLE": "1"})  # for torchao
        job.wait(timeout=280)
        assert len(job.find(f"rank {RANKS - 1} on local0 failed: killed by SIGKILL")) == restarts
        found = Counter(job.find(r"(\w+) from (\w+): (exact|differs)"))
        assert found == {(name, source, "exact"): RANKS for name in names}
    assert len(job.find(r"seed \d+: compared")) > len(job.find(r"seed \d+: loaded"))
    for name in [name for name in names if name.startswith("fsdp1") and "fsdp1" in names]:
        check_whole(request.getfixturevalue("node"), machine.folder / "checkpoints" / name)
    if "torchao_sharded" in names:
        check_refused(request.getfixturevalue("node"), machine.folder / "checkpoints/torchao_sharded")


def check_refused(node, folder):
    """Quantized shards cannot be joined, which is said before a weight has changed."""
    model = nn.Sequential(nn.Linear(4, 3072), nn.Tanh(), nn.Dropout(), nn.Linear(3072, 4))
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    with (
        node.open(folder) as ckpt,
        pytest.raises(StateError, match=r"optim\.state\.0\.weight\.exp_avg is a tensor sub"),
    ):
        ckpt.load({"model": model, "optim": torch.optim.AdamW(model.parameters())})
    assert not any(parameter.any() for parameter in model.parameters())


def check_whole(node, folder):
    """FSDP1's shards make up the tensors that it gathers: for stock DCP, and for one rank without FSDP."""
    expected, stock = torch.load(folder.parents[1] / "gathered-0.pt"), stock_load(folder / "step-4")
    model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Dropout(), nn.Linear(5, 4), nn.LayerNorm(4))
    with node.open(folder) as ckpt:
        ckpt.load({"model": model, "optim": (optim := torch.optim.AdamW(model.parameters()))})
    loaded = [model.state_dict(), {name: optim.state[p] for name, p in model.named_parameters()}]
    for found in (loaded, [stock["model"], stock["optim"]["state"]]):
        torch.testing.assert_close(found, [expected["model"], expected["optim"]["state"]], rtol=0, atol=1e-6)


def test_the_manual_lists_the_same_kinds():
    section = (ROOT / "docs/checkpoints.md").read_text().partition("### What resumes exactly\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[1:]
    assert sorted(rows) == sorted({title for title, _, _ in KINDS.values()})


def test_drawn_states_of_one_rank_resume_as_with_torch_save(node, tmp_path):
    seeds = range(*map(int, os.environ.get("SEEDS", "12,32").split(",")))
    compared = [drawn.check(seed, partial(node.open, tmp_path / str(seed))) for seed in seeds]
    assert sum(compared) > len(seeds) / 2
