"""Warms the parent of the workers, and judges whether forking a process is safe."""

import ast
import contextlib
import ctypes
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Callable, Sequence

import psutil

from slurmflash import progress
from slurmflash.proc import effects, modules
from slurmflash.proc.preload import READ_NATIVELY, preloaded

# `import torch` is not enough: a first training step imports these, which takes longer than torch itself.
_MODULES = (
    "slurmflash.watch.worker",
    "torch",
    "slurmflash.watch.meter",
    "slurmflash.proc.tcp_store",
    "torch._dynamo",
    "slurmflash.compile_cache.worker",
    "slurmflash.ckpt.checkpointer",
    "slurmflash.ckpt.notice",
    "slurmflash.data.accumulate",
)
_WHERE_PRESENT = ("torch.profiler._cupti_monitor", "torch.utils.serialization", "numpy.random")
_READ_BY_COMPILER = re.compile(r"TORCH(INDUCTOR|DYNAMO|_COMPILE)_(?!CACHE_DIR)[A-Z_]+")
_PROBE_S = 10
_OMP_PAUSE_SOFT = 1


def warm_up(preload: Sequence[str], script: str) -> str:
    """Imports what workers will need. Returns why forking is unsafe, or nothing."""
    if script and (variable := set_before_torch(script)):
        return f"{script} sets {variable}, which torch reads on import (set it with worker.env.{variable} instead)"
    try:
        for name in _MODULES:
            preloaded.load(name)
        for name in _WHERE_PRESENT:
            with contextlib.suppress(ImportError):
                preloaded.load(name)
        folder = modules.first_folder("script" if script else "module", script)
        preloaded.set_inputs({effects.PATH: effects.as_text([folder, *sys.path])})
        for name in preload:
            for part in preloaded.load(name):
                part.asked_for = part.package == modules.package_of(name)
        preloaded.set_inputs({effects.PATH: effects.as_text([entry for entry in sys.path if entry != folder])})
    except (Exception, SystemExit) as error:  # noqa: BLE001 (importing runs anyone's code)
        return f"importing {name} failed: {error!r}"
    if holds_device():
        return "a module in worker.preload has initialised the GPU"
    if others := other_threads():
        return f"a module in worker.preload has started a thread ({others[0]})"
    if preload and not child_can_compute():
        return "a module in worker.preload has run a parallel operation or probed the GPU"
    return ""


def holds_device() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and hasattr(torch, "xpu") and (torch.cuda.is_initialized() or torch.xpu.is_initialized()))


def other_threads() -> list[str]:
    """But for tqdm's monitor, which it starts again when it is missed."""
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return [thread.name for thread in others if type(thread).__name__ != "TMonitor"]


def obstacle() -> str:
    """What this process has that neither a fork nor a new start of the script could take over."""
    distributed = sys.modules.get("torch.distributed")
    if holds_device():
        return "a GPU is in use"
    if distributed and getattr(distributed, "is_initialized", bool)():
        return "a process group is open"
    if others := other_threads():
        return f"a thread is running ({others[0]})"
    if getattr(sys.modules.get("slurmflash.ckpt.link"), "_clients", None):
        return "a Checkpointer is open"
    if progress.board().cells[progress.STEPS]:
        return "training has begun"
    for other in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if other.status() != psutil.STATUS_ZOMBIE and "resource_tracker" not in " ".join(other.cmdline()):
                return f"a child process is running ({other.name()})"
    return ""


def end_thread_pool() -> None:
    """GNU OpenMP hangs in a fork of a process that has its threads. It starts them again when it needs them."""
    for library in {mapping.path for mapping in psutil.Process().memory_maps() if "libgomp" in mapping.path}:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(library).omp_pause_resource_all(_OMP_PAUSE_SOFT)


def renew_thread_pool() -> None:
    """A fork would hang at its exit, waiting for the threads of torch's other pool, unless it makes a new one."""
    if (torch := sys.modules.get("torch")) and torch.get_num_threads() > 1:
        torch.set_num_threads(torch.get_num_threads())


def set_before_torch(script: str) -> str:
    """A variable that torch reads on import, and that the script means to set ahead of that."""
    try:
        with open(script, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return ""  # the worker reports it
    # A script's `import torch` leaves the compiler for later, but the warm parent has read its settings.
    for line in ast.unparse(ast.Module(statements, [])).splitlines():
        if variable := _sets(line, _READ_BY_COMPILER):
            return variable
    variable, imports = _scan(statements)
    if variable or imports:
        return variable
    bodies = [_scan(function.body) for function in statements if isinstance(function, ast.FunctionDef)]
    return next((variable for variable, imports in bodies if variable and imports), "")


def _scan(statements: list[ast.stmt]) -> tuple[str, bool]:
    """The first such variable that these statements set, and whether they import torch."""
    variable = ""
    for statement in statements:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            continue
        text = ast.unparse(statement)
        if re.match(r"(from |import (.*, )?)torch\b", text):
            return variable, True
        variable = variable or _sets(text, READ_NATIVELY["torch"])
    return variable, False


def _sets(statement: str, names: re.Pattern[str]) -> str:
    assigns = re.search(r"environ(\[.*\] = |\.setdefault|\.update| \|= )|putenv", statement)
    return match[0] if assigns and (match := names.search(statement)) else ""


def reseed() -> None:
    """A fresh process draws its seeds from the system, and so must a forked one."""
    random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def child_can_compute(prepare: Callable[[], None] = lambda: None) -> bool:
    if not (torch := sys.modules.get("torch")):
        return True
    if not (pid := os.fork()):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_PROBE_S)
        try:
            prepare()
            torch.ones(1 << 20).sum()
            if torch.cuda.is_available():
                torch.cuda.init()
            ctypes.CDLL(None).exit(0)  # with the libraries' destructors, which may wait for threads too
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
