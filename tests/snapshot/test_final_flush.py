"""Real jobs whose last save cannot be committed: they fail, say why, and leave it for the next launch."""

import os
import signal

import pytest
from harness import ROOT, SCRIPTS, until
from harness.jobs import committed_steps

pytestmark = pytest.mark.slow
SCRIPT = """
import os, time, torch, slurmflash
ckpt, state = slurmflash.Checkpointer(), {"own": torch.zeros(9)}
if not ckpt.load(state):
    ckpt.save(1, state, persist=True), ckpt.save(2, state), ckpt.wait()  # no close(): the final flush is to commit it
    open(f"done-{os.environ['RANK']}", "w").close()
    while os.environ["RANK"] == "0" and not os.path.exists("go"):
        time.sleep(0.05)
"""


@pytest.fixture
def script(machine):
    (script := machine.folder / "train.py").write_text(SCRIPT)
    return script


def test_storage_that_hangs(machine, script):
    env = {"PYTHONPATH": f"{SCRIPTS / 'hung_storage'}:{ROOT}", "HANG_WHILE": str(machine.folder / "go")}
    job = machine.run("ckpt.timeout=3", "--", script, env=env)
    until((machine.folder / "done-0").exists, lambda: job.console)
    (machine.folder / "go").touch()
    job.wait(1, timeout=60)
    assert job.find(r"job failed: .*step 2 may not be committed: .*checkpoints did not end within 3 s \(ckpt.timeout\)")
    assert committed_steps(machine.ckpt_dir) == [1]
    assert machine.run("--", script).wait().find("resumed at step 2 from memory")
    assert committed_steps(machine.ckpt_dir) == [1, 2] and not list(machine.shm.iterdir())


def test_a_node_that_is_frozen(machine, script):
    def launch():
        common = ["nodes.min=2", "ckpt.mirrors=0", "rdzv.dead_after=4", "agent.address=127.0.0.1"]
        return [machine.run(f"agent.name={name}", *common, "--", script) for name in "ab"]

    first, second = launch()
    until(lambda: list(machine.run_dir.glob("rdzv/marks/*/b@*.done")), lambda: first.console + second.console)
    until((machine.folder / "done-0").exists, lambda: first.console)
    os.kill(pid := first.agent_pid("b"), signal.SIGSTOP)
    try:
        (machine.folder / "go").touch()
        first.wait(1)
    finally:
        os.kill(pid, signal.SIGCONT)
    second.wait(1)
    assert first.find("job failed: .*step 2 was not committed: the files of rank 1 are in no reachable node's memory")
    assert committed_steps(machine.ckpt_dir) == [1]
    first, second = launch()
    assert first.wait().find("resumed at step 2 from memory") and second.wait()
    assert committed_steps(machine.ckpt_dir) == [1, 2] and not list(machine.shm.iterdir())
