"""`slurmflash restart` on a real job."""

import json

import pytest
from harness import until
from harness.jobs import cli, committed_steps

SCRIPT = """
import time, torch, torch.distributed as dist, slurmflash
import recipe

dist.init_process_group("gloo")
state, ckpt = {"seen": torch.zeros(())}, slurmflash.Checkpointer()
for step in range((ckpt.load(state) or 0) + 1, 10**6):
    dist.barrier()
    time.sleep(0.1)
    assert state["seen"].add_(1) == step
    if (name := recipe.name()) and dist.get_rank() == 0:
        print(f"step {step} of {name}")
    ckpt.save(step, state)
"""


@pytest.mark.slow
def test_edits_take_effect_with_no_lost_step_and_bad_ones_are_waited_out(machine):
    (script := machine.folder / "train.py").write_text(SCRIPT)

    def edit(expression):
        (machine.folder / "recipe.py").write_text(f"def name():\n    return {expression}\n")

    def restart():
        done = cli("restart", machine.run_dir)
        assert "recorded: asked to restart" in done.stdout, done.stderr

    def waiting():
        status = json.loads(cli("status", machine.run_dir, "--json").stdout)
        return status["state"] == "waiting" and status["reason"].startswith("until") and status["reason"]

    edit("'first'")
    job = machine.run("nodes.local=2", "worker.max_restarts=0", "rdzv.edit_timeout=15", "--", script)
    job.expect("of first")
    edit("'the second'")
    restart()
    job.expect(r"(?s)of the second.*of the second.*of the second")

    edit("1 / 0")
    restart()
    job.expect(r"ZeroDivisionError.*then waiting 15 s \(rdzv.edit_timeout\) for an edit")
    edit("'the very third'")
    job.expect("recipe.py was edited; attempt 3")
    job.expect("of the very third")

    script.write_text("def broken(:")
    restart()
    assert "15 s (rdzv.edit_timeout) for an edit" in until(waiting, lambda: job.console)
    job.wait(1)
    assert job.find("first error: .* SyntaxError") and job.find("no edit came within 15 s")
    steps = [int(step) for step in job.find(r"step (\d+) of")]
    assert steps == list(range(1, len(steps) + 1)), "no step was done twice"
    assert committed_steps(machine.ckpt_dir)[-1] == steps[-1]
    report = json.loads(cli("report", machine.run_dir, "--json").stdout)
    assert [change["kind"] for change in report["changes"]] == ["restart"] * 3
    kinds = {event["cause"]["kind"] for event in job.events("state")}
    assert kinds <= {"launch", "failure", "lost", "resize", "stop", "finish"}, "those of format 1"
    assert [incident["attempt"] for incident in report["incidents"]] == [2, 4]
    assert "has ended" in cli("restart", machine.run_dir).stderr
