"""Each kind of state in the manual's table ends bit-equal with an undisturbed run. scripts/kinds.py has the kinds.

To run only some: KINDS=usual,plain_values pytest tests/ckpt/test_kinds.py
"""

import os
import re
from collections import Counter

import pytest
from harness import ROOT, SCRIPTS
from scripts.kinds import KINDS

RANKS = 3
PRELOAD = "worker.preload=[torch._dynamo,torch.distributed.fsdp]"


@pytest.mark.slow
def test_each_kind_resumes_exactly_from_memory_and_from_storage(machine):
    names = os.environ["KINDS"].split(",") if "KINDS" in os.environ else [*KINDS]
    for source, restarts in [("memory", 1), ("storage", 0)]:
        settings = ["nodes.local=1", f"worker.per_node={RANKS}", f"worker.max_restarts={restarts}", PRELOAD]
        job = machine.run(*settings, "--", SCRIPTS / "resume_kinds.py", *names, run_dir=machine.folder / source)
        job.wait(timeout=280)
        assert len(job.find(f"rank {RANKS - 1} on local0 failed: killed by SIGKILL")) == restarts
        found = Counter(job.find(r"(\w+) from (\w+): (exact|differs)"))
        assert found == {(name, source, "exact"): RANKS for name in names}


def test_the_manual_lists_the_same_kinds():
    section = (ROOT / "docs/checkpoints.md").read_text().partition("### What resumes exactly\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)[1:]
    assert sorted(rows) == sorted({title for title, _, _ in KINDS.values()})
