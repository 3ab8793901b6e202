"""A rank's standby: what it imports ahead, that no script can tell, and restart_point()."""

import contextlib
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest
from harness import ROOT, until

from slurmflash.agent.standbys import RankStandbys
from slurmflash.proc.output import Pump
from slurmflash.proc.spawner import Spawner

pytestmark = pytest.mark.slow

SLOW = "import os, time\ntime.sleep(0.26)\nPID = os.getpid()\n"  # which makes a package worth a standby
# A package that reads and changes all that it can, and a script that looks before and after importing it.
NOSY = """
import atexit, logging, random, signal, sys, warnings
SEEN = [os.environ.get("RANK"), os.getenv("MODE"), "--fast" in sys.argv, logging.getLogger().hasHandlers()]
SEEN.append({name: value for name, value in os.environ.items() if name.startswith("NOSY_")})
random.randbytes(10_000)
os.environ["SET_BY_PACKAGE"] = "1"
sys.path.append("/added/by/package")
warnings.filterwarnings("error", "by package")
logging.basicConfig(level=logging.INFO, format="package's %(message)s")
signal.signal(signal.SIGUSR1, signal.SIG_IGN)
sys.excepthook = print
atexit.register(print, "package's exit")
print("package's banner")
"""
LOOKS = """
import atexit, importlib.util, json, logging, os, random, signal, sys, threading, warnings

def look():
    print(json.dumps([
        sorted(name for name in sys.modules if name.startswith("nosy") or name in ("torch", "numpy")),
        dict(sorted(os.environ.items())), sys.argv, sys.path, os.getcwd(), repr(warnings.filters),
        [logging.root.level, len(logging.root.handlers)], sys.excepthook.__name__, threading.active_count(),
        [str(signal.getsignal(number)) for number in signal.Signals], list(signal.pthread_sigmask(0, [])),
        os.nice(0), os.sched_getscheduler(0), open("/proc/self/oom_score_adj").read(), signal.alarm(0),
    ]))

assert importlib.util.find_spec("nosy").origin.endswith("nosy/__init__.py")
look()
atexit.register(print, "script's exit")
warnings.filterwarnings("ignore", "by script")
os.environ["MODE"] = "quick"
import nosy
look()
os.environ["MODE"] = "later"
random.seed(1)
from nosy import late
look()
logging.info("log")
print(nosy.SEEN, late.MODE, random.random(), type(nosy.__loader__), type(nosy.__spec__))
"""
SET_UP = """
import os, random, signal, torch, slurmflash, helper
with open(__file__ + ".runs", "a") as runs:
    runs.write("x")
random.seed(1), torch.manual_seed(1), torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # on a pool of threads
data = open(__file__, "r+b", buffering=0)
data.read(1)
slurmflash.restart_point({})
print(helper.VALUE, os.environ["RANK"], os.environ["MASTER_PORT"])
print(data.read(6), random.random(), torch.rand(1 << 20).sum().item(), os.nice(0), signal.pthread_sigmask(0, []))
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    (site := tmp_path_factory.mktemp("python") / "site-packages").mkdir()
    (editable := site.parent / "project").mkdir()  # on the path, as `pip install -e` puts it
    path = os.pathsep.join(map(str, [ROOT, site, editable]))
    env = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    with contextlib.chdir(site.parent):
        spawner = Spawner(env, warm=True, preload=(), script="", warn=print, changed=lambda: None)
    yield spawner, site, editable, env
    spawner.close()


class Rank:
    def __init__(self, node, folder, memory=1 << 30):
        self.spawner, self.site, self.editable, self.env = node
        self.folder, self.script = folder, folder / "train.py"
        self.events, self.ports = [], itertools.count(1000)
        self.standbys = RankStandbys(self.spawner, 0, memory, {}, self.emit)

    def emit(self, kind, text="", **fields):
        self.events.append({"kind": kind, "text": text, **fields})

    @property
    def warnings(self):
        return [event["text"] for event in self.events if event["kind"] == "warning"]

    def install(self, name, text=""):
        write(self.site / name / "__init__.py", SLOW + textwrap.dedent(text))

    def run(self, *args, **env):
        """How the worker was started and why, and its output."""
        env = {"RANK": "3", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "MASTER_PORT": str(next(self.ports))} | env
        job = {"kind": "script", "target": str(self.script), "args": list(args), "env": env, "title": "worker"}
        child, lines = self.standbys.spawn(job), []
        Pump(child.output, None, lines.append).finish(60)
        until(lambda: child.status is not None, "the worker to end")
        assert child.status == 0, lines
        return *self.standbys.began, b"\n".join(lines).decode()

    def fill(self):
        count = len(self.events)
        self.standbys.fill(self.standbys.job)
        until(lambda: self.events[count:], "the standby to be ready, or to give up")

    def processes(self, title):
        found = []
        for one in psutil.Process(self.spawner._process.pid).children():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [one] * (title in " ".join(one.cmdline()))
        return found


@pytest.fixture
def rank(node, tmp_path):
    yield (one := Rank(node, tmp_path))
    one.standbys.close()
    until(lambda: not one.processes("standby of"), "the standbys to end")


def test_a_script_sees_the_same_in_a_plain_python_and_in_every_kind_of_start(rank):
    rank.install("nosy", NOSY)
    write(rank.site / "nosy/late.py", "import os\nMODE = os.environ['MODE']")
    write(rank.script, LOOKS)
    env = {"RANK": "3", "LOCAL_RANK": "0", "WORLD_SIZE": "4", "MASTER_PORT": "9", "NOSY_SIZE": "1"}
    command = [sys.executable, rank.script, "--fast"]
    plain = subprocess.run(
        command, env=rank.env | env, cwd=rank.site.parent, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    expected = plain.stdout.strip()
    assert "['3', 'quick', True, False, {'NOSY_SIZE': '1'}] later" in expected
    for how in ("warm", "standby", "standby"):
        *began, output = rank.run("--fast", **env)
        assert began == [how, ""] and output.split(", ") == expected.split(", ")
    assert not rank.warnings

    how, why, output = rank.run("--fast", **env | {"RANK": "1"})
    assert how == "warm" and "nosy read RANK" in why and "['1', 'quick'" in output
    assert rank.run("--fast", **env)[0] == "standby"
    how, why, output = rank.run(**env)
    assert how == "warm" and "nosy read sys.argv" in why and "'quick', False" in output


def test_an_edit_takes_effect_at_the_next_start_and_the_users_code_never_runs_ahead(rank):
    rank.install("heavy")
    for version in "123":
        for path in (rank.folder / "helper.py", rank.editable / "mine/__init__.py"):
            write(path, f"import heavy, os\nVERSION, PID = {version}, os.getpid()")
        looks = "helper.VERSION, mine.VERSION, {helper.PID, mine.PID} == {os.getpid()}, heavy.PID == os.getpid()"
        write(rank.script, f"import os, helper, mine, heavy\nprint({version}, {looks})")
        first = version == "1"
        assert rank.run() == ("warm" if first else "standby", "", f"{version} {version} {version} True {first}")

    write(rank.script, "import heavy\nprint(heavy.VERSION)")
    rank.install("heavy", "VERSION = 'upgraded'")
    how, why, output = rank.run()
    assert (how, output) == ("warm", "upgraded") and why.endswith("heavy/__init__.py has changed")
    assert rank.run() == ("standby", "", "upgraded") and not rank.warnings


@pytest.mark.parametrize(
    ("edit", "why", "output"),
    [
        ("os.environ['SIZE'] = 'large'", "the script sets SIZE before it imports sized", "large 1"),
        ("sys.path.insert(0, sys.path[0] + '/vendor')", "vendor/sized.py takes the place of sized", "vendored 0"),
        ("base.value = lambda: 2", "the script replaces base.value before sized is imported", "None 2"),
    ],
    ids=["variable", "path", "patch"],
)
def test_a_script_that_is_edited_to_change_what_an_import_does_starts_cold(rank, edit, why, output):
    write(rank.site / "base.py", "def value(): return 1")
    rank.install("sized", "from base import value\nSIZE = os.getenv('SIZE')")
    write(rank.folder / "vendor/sized.py", "SIZE, value = 'vendored', int")
    text = "import os, sys, base\n{}\nimport sized\nprint(sized.SIZE, sized.value())"
    write(rank.script, text.format(""))
    assert [rank.run()[::2] for _ in range(2)] == [("warm", "None 1"), ("standby", "None 1")]
    write(rank.script, text.format(edit))
    how, said, printed = rank.run()
    assert (how, printed) == ("cold", output) and why in said
    how, _, printed = rank.run()
    assert printed == output and how == ("standby" if "SIZE" in edit else "warm")


@pytest.mark.parametrize("name", ["statistics", "random"], ids=["of-torch", "of-ours"])
def test_a_module_beside_the_script_wins_over_one_that_was_imported_ahead(rank, name):
    write(rank.folder / f"{name}.py", "ANSWER = 42")
    write(rank.script, f"print('top')\nfrom {name} import ANSWER\nprint(ANSWER)")
    how, why, output = rank.run()
    assert (how, output) == ("cold", "top\n42") and f"{name}.py takes the place of {name}" in why


@pytest.mark.further
def test_a_module_that_sets_torchs_threads_costs_one_cold_start(rank):
    write(rank.folder / "settings.py", "import os\nos.environ['OMP_NUM_THREADS'] = '1'")
    write(rank.script, "import settings, torch\nprint(torch.get_num_threads())")
    how, why, output = rank.run()
    assert (how, output) == ("cold", "1") and "sets OMP_NUM_THREADS before it imports torch" in why
    assert rank.run() == ("standby", "", "1")


AHEAD = "if 'standby' in open('/proc/self/cmdline').read(): "


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (AHEAD + "raise OSError('no licence')", "it raised OSError('no licence')"),
        (AHEAD + "os._exit(3)", "it exits (exit status 3)"),
        pytest.param(AHEAD + "time.sleep(600)", "it hangs", marks=pytest.mark.further),
        ("import plugin", "plugin.py, which is your own code and never runs ahead"),
        ("os.environ['MASTER_PORT']", "it reads MASTER_PORT, which is new at each start"),
        pytest.param("import random; random.seed(0)", "it seeds a global generator", marks=pytest.mark.further),
        pytest.param("BIG = b'x' * (300 << 20)", "more than its 200 MiB", marks=pytest.mark.further),
    ],
    ids=["raises", "exits", "hangs", "users-code", "port", "seeds", "memory"],
)
def test_a_package_that_cannot_be_imported_ahead_is_dropped_once_by_name(node, rank, text, why):
    rank.standbys = RankStandbys(rank.spawner, 0, 200 << 20, {}, rank.emit)
    rank.install("bad", text)
    rank.install("good")
    write(rank.folder / "plugin.py", "")
    write(rank.script, "import os, bad, good\nprint(bad.PID == os.getpid(), good.PID == os.getpid())")
    assert rank.run()[::2] == ("warm", "True True")
    rank.fill()
    assert rank.run()[::2] == ("standby", "True False")
    (warning,) = rank.warnings
    assert warning.startswith("bad is no longer imported ahead") and why in warning


def test_a_package_with_a_thread_is_not_forked_and_a_killed_standby_is_replaced(rank):
    rank.install(
        "busy", "import threading\n(THREAD := threading.Thread(target=time.sleep, args=[99], daemon=True)).start()"
    )
    write(rank.script, "import busy\nprint(busy.THREAD.is_alive())")
    assert [rank.run()[::2] for _ in range(3)] == [("warm", "True"), ("standby", "True"), ("standby", "True")]
    rank.fill()
    (standby,) = rank.processes("standby of")
    standby.kill()
    until(lambda: rank.warnings, "the standby to be missed")
    assert rank.warnings[0].startswith("the standby of local rank 0 died: killed by SIGKILL")
    assert rank.run()[2] == "True"


def test_a_second_fault_while_the_standby_still_imports_recovers(rank):
    gate = rank.folder / "gate"
    rank.install("gated", f"while os.path.exists({str(gate)!r}):\n    open({str(gate)!r} + '-reached', 'w').close()")
    write(rank.script, "import gated\nprint('trains')")
    rank.run()
    gate.touch()
    rank.standbys.fill(rank.standbys.job)
    until(gate.with_name("gate-reached").exists, "the standby to be inside its import")
    threading.Timer(0.3, gate.unlink).start()
    assert not rank.events and rank.run()[2] == "trains" and not rank.warnings


def test_a_change_that_comes_too_late_for_a_cold_start_is_warned_of_and_right_at_the_next(rank):
    rank.install("tardy", "SIZE = os.getenv('SIZE')")
    text = "import os, threading as t\nt.Thread(target=t.Event().wait, daemon=True).start()\n{}\nimport tardy"
    write(rank.script, text.format("") + "\nprint(tardy.SIZE)")
    assert rank.run()[::2] == ("warm", "None")
    write(rank.script, text.format("os.environ['SIZE'] = 'large'") + "\nprint(tardy.SIZE)")
    assert [rank.run()[::2] for _ in range(3)] == [("standby", "None"), ("warm", "large"), ("standby", "large")]
    (warning,) = rank.warnings
    assert "sets SIZE before it imports tardy" in warning and "a thread is running" in warning


def test_a_script_with_light_imports_gets_no_standby(rank, monkeypatch):
    monkeypatch.setattr("slurmflash.agent.standbys._WORTHWHILE_S", 10)  # on a slow disk, nothing is quick
    write(rank.script, "import argparse, torch, slurmflash\nslurmflash.Checkpointer, slurmflash.ElasticSampler")
    assert [rank.run()[0] for _ in range(2)] == ["warm", "warm"] and not rank.processes("standby of")
    assert not {"torch", "slurmflash.ckpt.checkpointer"} & rank.standbys.imports.keys(), "the parent has them"


def test_an_import_that_was_removed_patches_nothing_after_an_update(rank):
    write(rank.site / "patched.py", "VALUE = 'plain'")
    rank.install("patcher", "import patched\npatched.VALUE = 'patched'")
    write(rank.folder / "helper.py", "import patcher")
    write(rank.script, "import patched, helper\nprint(patched.VALUE)")
    assert [rank.run()[::2] for _ in range(2)] == [("warm", "patched"), ("standby", "patched")]
    assert rank.standbys.sources.keys() == {str(rank.script), str(rank.folder / "helper.py")}
    write(rank.folder / "helper.py", "")
    rank.standbys.forget_code()
    assert rank.run()[2] == "plain" and "patcher" not in rank.standbys.imports


@pytest.mark.parametrize("order", ["import {0}; point()", "point(); import {0}"], ids=["above", "below"])
def test_a_restart_point_with_a_module_that_does_not_suit_is_given_up(rank, order):
    rank.install(name := f"late{order.index('point')}", "SIZE = os.getenv('SIZE')")
    write(rank.script, f"import {name}")
    rank.run()
    text = f"""
    import os, threading, slurmflash
    (thread := threading.Thread(target=(end := threading.Event()).wait)).start()
    def point(): end.set(), thread.join(), slurmflash.restart_point()
    os.environ["SIZE"] = "large"
    {order.format(name)}
    print({name}.SIZE)
    """
    write(rank.script, text)
    assert [rank.run()[2] for _ in range(2)] == ["None", "large"]


def test_a_worker_is_not_stuck_on_the_tqdm_lock_that_an_earlier_one_held(rank):
    pytest.importorskip("tqdm")
    text = "import os, tqdm, slurmflash\nlock = tqdm.tqdm.get_lock().locks[0]\nslurmflash.restart_point()\n"
    write(rank.script, text + "print(lock.acquire(False))\nos._exit(0)")
    assert [rank.run()[::2] for _ in range(2)] == [("warm", "True"), ("restart_point", "True")]


@pytest.mark.parametrize("any_rank", [False, True])
def test_what_stands_above_the_restart_point_runs_once_until_the_code_or_the_rank_changes(rank, any_rank):
    write(rank.folder / "helper.py", "VALUE = 'old'")
    write(rank.script, SET_UP.format(f"any_rank={any_rank}"))

    def start(*args, **env):
        how, why, output = rank.run(*args, **env)
        first, rest = output.split("\n")
        return how, why, first, rest, len((rank.folder / "train.py.runs").read_text())

    *_, rest, _ = start()
    assert start() == ("restart_point", "", "old 3 1001", rest, 1)
    rank.standbys.fill(rank.standbys.job)
    for process in until(lambda: rank.processes("slurmflash: "), "the standby"):  # as Slurm signals a whole job
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGUSR1)
    assert start() == ("restart_point", "", "old 3 1002", rest, 1)
    changed = "RANK has changed, and the script does not say restart_point(any_rank=True)"
    expected = ("restart_point", "", "old 2 1003", rest, 1) if any_rank else ("warm", changed, "old 2 1003", rest, 2)
    assert start(RANK="2") == expected
    write(rank.folder / "helper.py", "VALUE = 'newer'")
    assert start(RANK="2")[:3] == ("warm", f"{rank.folder}/helper.py has changed", "newer 2 1004")
    assert start("--resume", RANK="2")[:2] == ("warm", "the script's arguments have changed")
    assert not rank.warnings


@pytest.mark.parametrize(
    ("text", "why"),
    [
        (
            "import torch.distributed as d; d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1)",
            "a process group is open",
        ),
        (
            "import threading as t; t.Thread(target=t.Event().wait, name='feeder', daemon=True).start()",
            "a thread is running (feeder)",
        ),
        ("import subprocess; subprocess.Popen(['sleep', '60'])", "a child process is running (sleep)"),
    ],
    ids=["group", "thread", "child"],
)
def test_a_restart_point_names_what_cannot_be_forked_and_falls_back(rank, text, why):
    write(rank.script, f"{text}\nprint('top')\nimport slurmflash\nslurmflash.restart_point()")
    assert [rank.run(GLOO_SOCKET_IFNAME="lo")[2].endswith("top") for _ in range(2)] == [True, True]
    assert rank.warnings[0].startswith(f"restart_point() has no effect, as {why}")


def test_a_connection_from_above_the_restart_point_is_closed_in_later_workers(rank):
    with socket.create_server(("127.0.0.1", 0)) as server:
        text = f"import slurmflash, socket\nlink = socket.create_connection({server.getsockname()})\n"
        write(rank.script, text + "slurmflash.restart_point()\nprint(link.recv(1))")
        answering = threading.Thread(target=lambda: accepted.append(link := server.accept()[0]) or link.send(b"ab"))
        accepted = []
        answering.start()
        assert [rank.run()[::2] for _ in range(2)] == [("warm", "b'a'"), ("restart_point", "b''")]
        answering.join()
        accepted[0].close()


def test_a_restart_point_does_nothing_without_an_agent():
    text = "import psutil, slurmflash, sys; slurmflash.restart_point()"
    text += "; print(psutil.Process().children(), 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", text], text=True) == "[] False\n"


TRAINS = """
import os, time, heavy, torch, slurmflash
import torch.distributed as dist
with open(f"set-up-{os.environ['SLURMFLASH_NODE']}", "a") as runs:
    runs.write("x")
os.environ.setdefault("MASTER_PORT", "1")
open("scratch", "a").close()
torch.manual_seed(0)
model, data = torch.nn.Linear(4, 1), torch.randn(8, 4)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
if "NO_POINT" not in os.environ:
    slurmflash.restart_point(any_rank=True)
assert os.environ["MASTER_PORT"] not in ("0", "1") and os.path.exists("scratch")
dist.init_process_group("gloo")
ckpt, state = slurmflash.Checkpointer(), {"model": model}
step = ckpt.load(state) or 0
while step < 9:
    model(data + torch.randn(4)).square().mean().backward()
    optimizer.step(), optimizer.zero_grad()
    ckpt.save(step := step + 1, state)
    print("attempt", os.environ["SLURMFLASH_ATTEMPT"], "step", step)
    while step % 3 == 0 and not os.path.exists("go"):
        time.sleep(0.05)
print("weights", model.weight.tolist())
"""


def starts(job, attempt):
    found = until(lambda: [e for e in job.events("start") if e["attempt"] == attempt], lambda: job.console)
    return found[-1]["how"]


def train(machine, *settings, **env):
    write(
        machine.folder / "site-packages/heavy.py", SLOW + "import os\nos.getenv('HEAVY_MODE'), os.getenv('HEAVY_TOKEN')"
    )
    text = "import os\nos.environ |= {'HEAVY_MODE': 'a', 'HEAVY_TOKEN': 'hush'}" * ("SETS" in env) + TRAINS
    if not (script := machine.folder / "train.py").exists() or script.read_text() != text:
        script.write_text(text)
    path = {"PYTHONPATH": f"{ROOT}:{machine.folder}/site-packages"}
    return machine.run(*settings, "--", "train.py", env=path | env)


def test_a_job_goes_on_from_the_restart_point_and_so_does_a_spare_that_has_run_up_to_it(machine):
    job = train(machine, "nodes.local=2", "nodes.spares=1", "rdzv.dead_after=5")
    job.expect("attempt 0 step 3")
    os.kill(job.worker_pid(0), signal.SIGKILL)
    job.expect("attempt 1 step 6")
    assert (starts(job, 0), starts(job, 1)) == ("warm", "restart_point")
    (first,) = {event["node"] for event in job.events("workers")}
    until(lambda: len({e["node"] for e in job.events("standby") if e["restart_point"]}) == 2, lambda: job.console)
    os.kill(job.agent_pid(first), signal.SIGSTOP)
    os.kill(job.worker_pid(0, 1), signal.SIGKILL)
    job.expect("attempt 2 step")
    (machine.folder / "go").touch()
    os.kill(job.agent_pid(first), signal.SIGCONT)
    job.wait()
    assert starts(job, 2) == "restart_point"
    assert [path.read_text() for path in machine.folder.glob("set-up-*")] == ["x", "x"]
    assert any(event["steps"] for event in job.events("progress") if event["attempt"] == 2)  # so it is watched


@pytest.mark.further
def test_a_spoiled_restart_point_is_given_up_and_the_list_serves_until_an_edit(machine):
    (script := machine.folder / "train.py").write_text(TRAINS.replace("any_rank=True", ""))
    write(machine.folder / "site-packages/heavy.py", SLOW)
    env = {"PYTHONPATH": f"{ROOT}:{machine.folder}/site-packages"}
    job = machine.run("--", "train.py", env=env)
    job.expect("attempt 0 step 3")
    (record,) = until(lambda: list(machine.run_dir.glob("imports/[!.]*")), lambda: job.console)
    until(lambda: '"heavy"' in record.read_text(), "the list to be stored")
    (machine.folder / "scratch").unlink()
    os.kill(job.worker_pid(0), signal.SIGKILL)
    job.expect("attempt 2 step")
    (machine.folder / "go").touch()
    assert job.wait().find("so they start from the top")
    assert (starts(job, 1), starts(job, 2)) == ("restart_point", "standby")

    script.write_text("import heavy")
    assert starts(machine.run("--", "train.py", env=env).wait(), 3) == "warm"


@pytest.mark.further
def test_a_spare_fills_its_standby_from_the_runs_list(machine):
    job = train(machine, "nodes.local=2", "nodes.spares=1", "rdzv.dead_after=5", NO_POINT="1")
    until(lambda: len({event["node"] for event in job.events("standby")}) == 2, lambda: job.console)
    (first,) = {event["node"] for event in job.events("workers")}
    assert [path.name for path in machine.folder.glob("set-up-*")] == [f"set-up-{first}"]
    os.kill(job.agent_pid(first), signal.SIGSTOP)
    os.kill(job.worker_pid(0), signal.SIGKILL)
    assert starts(job, 1) == "standby" and job.events("start")[-1]["node"] != first


@pytest.mark.further
def test_the_list_is_kept_for_the_next_job_without_secrets_and_restarts_end_bit_equal(machine):
    job = train(machine, NO_POINT="1")
    job.expect("attempt 0 step 3")
    until(lambda: list(machine.run_dir.glob("imports/[!.]*")), lambda: job.console)
    os.kill(job.worker_pid(0), signal.SIGKILL)
    job.expect("attempt 1 step 6")
    assert starts(job, 1) == "standby"
    job.process.terminate()
    job.process.wait()
    (machine.folder / "go").touch()
    again = train(machine, NO_POINT="1").wait()
    assert starts(again, 2) == "standby"

    (record,) = machine.run_dir.glob("imports/[!.]*")
    record.write_text(record.read_text().replace('seconds":0', 'seconds":1'))
    assert starts(train(machine, NO_POINT="1").wait(), 3) == "warm"

    (machine.folder / "go").unlink()
    machine.run_dir = machine.folder / "undisturbed"
    other = train(machine, NO_POINT="1", SETS="1")
    (record,) = until(lambda: list(machine.run_dir.glob("imports/[!.]*")), lambda: other.console)
    assert [
        one["inputs"] for one in json.loads(record.read_text().split("\n")[0])["imports"][0] if one["name"] == "heavy"
    ] == [{"HEAVY_MODE": "a"}]
    (machine.folder / "go").touch()
    assert other.wait().find("weights .*") == again.find("weights .*")
