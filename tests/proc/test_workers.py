"""Starting and ending workers: warm and cold, scripts, modules and programs."""

import json
import os
import signal
import sys
import textwrap
from unittest import mock

import psutil
import pytest
from harness import until

from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.errors import UsageError
from slurmflash.proc.command import Command, parse
from slurmflash.proc.output import Pump
from slurmflash.proc.spawner import Child, Spawner
from slurmflash.proc.warmth import set_before_torch

FACTS = """
import gc, json, os, random, signal, sys
facts = {"warm": gc.get_freeze_count() > 1000, "argv": sys.argv, "path": sys.path[0], "name": __name__}
facts["file"] = __file__
facts |= {"given": os.environ["GIVEN"], "stdin": sys.stdin.read(), "blocked": list(signal.pthread_sigmask(0, []))}
facts["handlers"] = {number.name: str(signal.getsignal(number)) for number in signal.Signals}
print(json.dumps(facts))
"""
SEEDS = """
import json, random, numpy, torch
print(json.dumps([random.random(), numpy.random.rand(), torch.rand(1).item(), torch.initial_seed()]))
"""
CHILDREN = """
import json, multiprocessing, torch
from torch.utils.data import DataLoader

class Result(int):
    pass

def square(number):
    return Result(number * number)

if __name__ == "__main__":
    found = {"loader": [batch.item() for batch in DataLoader(range(4), num_workers=2)]}
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            found[method] = pool.map_async(square, [2, 3]).get(40)
    print(json.dumps(found))
"""
FAMILY = """
import os, subprocess, time
children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
print("family", os.getppid(), os.getpid(), *(child.pid for child in children))
time.sleep(600)
"""


def write(folder, name, text):
    (path := folder / name).write_text(textwrap.dedent(text))
    return str(path)


def gone(pid):
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Parent:
    def __init__(self, *, warm, preload=(), script=""):
        self.warnings = []
        self.spawner = Spawner(
            os.environ, warm=warm, preload=preload, script=script, warn=self.warnings.append, changed=lambda: None
        )

    def run(self, target, *args, kind="script"):
        job = {"kind": kind, "target": target, "args": list(args), "env": {"GIVEN": "a b"}, "title": "worker"}
        child, lines = self.spawner.spawn(job), []
        Pump(child.output, None, lines.append).finish(60)
        until(lambda: child.status is not None, f"{target} to end")
        return child, b"\n".join(lines).decode()

    def result(self, target, *args, kind="script"):
        child, output = self.run(target, *args, kind=kind)
        assert child.status == 0, output
        return json.loads(output.splitlines()[-1])


@pytest.fixture
def parent(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    started = []
    yield lambda **options: started.append(Parent(**options)) or started[-1]
    for one in started:
        one.spawner.close()


def test_a_worker_may_tidy_up_after_its_own_error_but_not_after_an_echo(tmp_path):
    spawner, logs = mock.Mock(), mock.Mock()
    summaries = ["ValueError: its own", "RuntimeError: Connection reset by peer"]
    pipes = [os.pipe() for _ in summaries]
    spawner.spawn.side_effect = children = [Child(number, read) for number, (read, _) in enumerate(pipes)]
    logs.path.return_value = logs.url.return_value = str(tmp_path / "log")
    command, environments = Command(kind="script", target="x"), [{"RANK": "0"}, {"RANK": "1"}]
    group = WorkerGroup(spawner, mock.Mock(), "node", command, environments, None, logs, mock.Mock())
    for child, summary, (_, write_end) in zip(children, summaries, pipes, strict=True):
        child.failed_at, child.summary, child.details, child.chain, child.flushed = 1.0, *[summary] * 3, True
        os.close(write_end)
    assert group.status().failure.rank == 0
    group.stop(0)
    spawner.signal.assert_called_once_with(children[1:], signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.further
def test_a_worker_forked_ahead_is_like_any_other_unless_it_was_signalled_or_killed(parent, tmp_path):
    warm, script = parent(warm=True), write(tmp_path, "facts.py", FACTS)
    expected = warm.result(script)
    sleeper = warm.spawner.spawn({"kind": "program", "target": "sleep", "args": ["600"], "env": {}, "title": ""})
    until(lambda: sleeper.pid, "the program to start")  # which may be one that was forked ahead, and is still so titled

    def waiting():
        children = [one for one in psutil.Process(warm.spawner._process.pid).children() if one.pid != sleeper.pid]
        return [child for child in children if not gone(child.pid) and "next start" in " ".join(child.cmdline())]

    for number in (0, signal.SIGUSR1, signal.SIGKILL):
        # There are two if the last script ran for over a second, as one is forked for each child.
        ahead = [process.pid for process in until(waiting, "a worker to be forked ahead")]
        for pid in ahead:
            os.kill(pid, number)
        child, output = warm.run(script)
        assert json.loads(output) == expected and (child.pid in ahead) == (not number)
        until(lambda: not number or all(map(gone, ahead)), "them to end")  # noqa: B023


@pytest.mark.slow
def test_a_warm_worker_is_like_a_cold_one(parent, tmp_path):
    warm, cold = parent(warm=True), parent(warm=False)
    script = write(tmp_path, "facts.py", FACTS)
    for kind, target in [("script", script), ("module", "facts")]:
        plain = cold.result(sys.executable, *(["-m"] * (kind == "module")), target, "x y", kind="program")
        assert plain["argv"] == [script, "x y"] and plain["given"] == "a b" and not plain["warm"]
        assert cold.result(target, "x y", kind=kind) == plain
        assert warm.result(target, "x y", kind=kind) == plain | {"warm": True}

    seeds = write(tmp_path, "seeds.py", SEEDS)
    assert all(first != second for first, second in zip(warm.result(seeds), warm.result(seeds), strict=True))
    children = warm.result(write(tmp_path, "children.py", CHILDREN))
    assert children == {"loader": [0, 1, 2, 3], "fork": [4, 9], "spawn": [4, 9]}

    ending = (
        "import atexit, threading; atexit.register(print, 'at exit'); threading.Timer(0.1, print, ['thread']).start()"
    )
    for one in (warm, cold):
        assert one.run(write(tmp_path, "ending.py", ending))[1].split("\n") == ["thread", "at exit"]
        child, output = one.run(write(tmp_path, "raises.py", "raise KeyError('no such')"))
        assert (child.status, child.summary) == (1, "KeyError: 'no such'") and "slurmflash/proc" not in output
        assert one.run(write(tmp_path, "exits.py", "raise SystemExit(7)"))[0].status == 7
        assert one.run("no_such_module", kind="module")[0].summary.endswith("No module named no_such_module")
    assert not warm.warnings


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "why"),
    [
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "a thread"),
        ("raise SystemExit('no licence')", "importing early failed: SystemExit('no licence')"),
    ],
    ids=["thread", "exit"],
)
def test_an_unsafe_preload_starts_workers_cold_and_says_why(parent, tmp_path, module, why):
    write(tmp_path, "early.py", module)
    script = write(tmp_path, "facts.py", FACTS)
    one = parent(warm=True, preload=["early"], script=script)
    assert not one.result(script)["warm"]
    (warning,) = one.warnings
    assert "workers start cold" in warning and why in warning


@pytest.mark.slow
@pytest.mark.further
def test_a_preload_that_reads_a_workers_variable_sees_that_workers(parent, tmp_path):
    write(tmp_path, "early.py", "import json, os\nSEEN = json.dumps(os.getenv('GIVEN'))")
    script = write(tmp_path, "script.py", "import early\nprint(early.SEEN)")
    assert parent(warm=True, preload=["early"], script=script).result(script) == "a b"


@pytest.mark.slow
def test_a_script_may_set_its_threads_before_it_imports_torch(parent, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    text = "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\nprint(torch.get_num_threads())"
    one = parent(warm=True, script=(script := write(tmp_path, "threads.py", text)))
    assert one.result(script) == 1
    assert "sets OMP_NUM_THREADS, which torch reads on import" in one.warnings[0]


@pytest.mark.parametrize(
    ("text", "variable"),
    [
        ("os.environ.setdefault('MKL_NUM_THREADS', '1')\nimport torch", "MKL_NUM_THREADS"),
        ("os.environ |= {'OMP_NUM_THREADS': '1'}\nimport torch", "OMP_NUM_THREADS"),
        ("import torchlike\nos.environ['TORCH_LOGS'] = 'x'\nfrom torch import nn", "TORCH_LOGS"),
        ("def main():\n    os.environ['OMP_NUM_THREADS'] = '1'\n    import torch", "OMP_NUM_THREADS"),
        ("for name in ['OMP_NUM_THREADS']:\n    os.environ[name] = '1'\nimport torch", "OMP_NUM_THREADS"),
        ("import os, torch.nn\nos.environ['OMP_NUM_THREADS'] = '1'", ""),
        ("def main():\n    os.environ['OMP_NUM_THREADS'] = '1'\nimport torch", ""),
        ("os.environ['TORCH_NCCL_BLOCKING_WAIT'] = '1'\nprint(os.environ['OMP_NUM_THREADS'] == '1')\nimport torch", ""),
        ("import torch\ndef main():\n    os.environ['TORCHINDUCTOR_MAX_AUTOTUNE'] = '1'", "TORCHINDUCTOR_MAX_AUTOTUNE"),
        ("os.environ['TORCH_DISTRIBUTED_DEBUG'] = 'DETAIL'\nimport torch", "TORCH_DISTRIBUTED_DEBUG"),
        ("not python (", ""),
    ],
)
def test_variables_that_torch_reads_on_import_are_found(tmp_path, text, variable):
    assert set_before_torch(write(tmp_path, "script.py", text)) == variable


def test_a_python_before_the_script_is_ours_or_a_program(tmp_path):
    script, bare = write(tmp_path, "train.py", ""), write(tmp_path, "train", "")
    (other := tmp_path / "python3").symlink_to(sys.executable)  # as in another virtual environment
    for python in ("python", sys.executable):
        assert parse([python, "-u", script, "-x"]) == Command("script", script, ("-x",))
        assert parse([python, bare]) == Command("script", bare)
        assert parse([python, "-m", "a.b", "c"]) == Command("module", "a.b", ("c",))
    assert parse([str(other), script]) == Command("program", str(other), (script,))
    for python in ("python", sys.executable, str(other)):
        with pytest.raises(UsageError, match=r"no such script or program: missing\.py"):
            parse([python, "missing.py"])


def test_a_program_gets_its_arguments_and_default_signals(parent):
    one = parent(warm=False)
    child, output = one.run(
        "sh", "-c", 'echo "$GIVEN|$0"; grep SigIgn /proc/self/status; exit 3', "x y", kind="program"
    )
    given, ignored = output.split("\n")
    assert (child.status, given) == (3, "a b|x y")
    assert not int(ignored.split()[1], 16) & sum(1 << number - 1 for number in (signal.SIGPIPE, signal.SIGXFSZ))
    child, output = one.run("no-such-program", kind="program")
    assert child.status == 127 and "cannot run no-such-program" in output


@pytest.mark.slow
def test_workers_and_their_children_die_with_their_parent_and_with_the_agent(machine):
    job = machine.run("worker.warm=false", "--", write(machine.folder, "family.py", FAMILY))

    def family(number):
        until(lambda: len(job.find("family ")) > number, lambda: f"start {number} of the worker:\n{job.console}")
        return [int(pid) for pid in job.find(r"family (\d+) (\d+) (\d+) (\d+)")[number]]

    def die(pids):
        until(lambda: all(map(gone, pids)), lambda: f"the end of {[p for p in pids if not gone(p)]} in {pids}", 20)

    os.kill(family(0)[1], signal.SIGKILL)
    die(family(0)[1:])
    os.kill(family(1)[0], signal.SIGKILL)
    die(family(1))
    job.expect("the parent process of the workers died")
    last = family(2)
    os.kill(psutil.Process(last[0]).ppid(), signal.SIGKILL)
    die(last)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "nodes", "starts"),
    [
        ("import argparse; argparse.ArgumentParser().error('no such text')", 1, 1),
        ("from slurmflash.errors import UsageError; raise UsageError('no such text')", 1, 1),
        ("print('no such text'); raise SystemExit(2)", 1, 2),
        ("import argparse; argparse.ArgumentParser().error('no such text')", 2, 2),
    ],
    ids=["argparse", "ours", "other", "several-nodes"],
)
def test_a_script_that_refuses_its_arguments_is_not_restarted(machine, text, nodes, starts):
    script = write(machine.folder, "refuses.py", text)
    job = machine.run("worker.warm=false", "worker.max_restarts=1", f"nodes.local={nodes}", "--", script).wait(1)
    assert len(job.find(rf"attempt \d: {nodes} rank")) == starts
    assert "no such text" in job.console.partition("first error")[2]


def test_under_nohup_a_worker_ignores_a_hangup_too(parent, tmp_path):
    script = write(tmp_path, "hangup.py", "import os, signal\nos.kill(os.getpid(), signal.SIGHUP)")
    statuses = []
    for disposition in (signal.SIG_IGN, signal.SIG_DFL):
        before = signal.signal(signal.SIGHUP, disposition)
        started = parent(warm=False)
        signal.signal(signal.SIGHUP, before)
        statuses.append(started.run(script)[0].status)
    assert statuses == [0, -signal.SIGHUP]
