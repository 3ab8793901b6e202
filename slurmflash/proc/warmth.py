"""Warms the parent of the workers, and judges whether forking it is safe."""

import ast
import atexit
import contextlib
import gc
import importlib
import os
import random
import re
import signal
import sys
import threading
from collections.abc import Sequence

# `import torch` is not enough: a first training step imports these, which takes longer than torch itself.
_MODULES = (
    "torch",
    "torch._dynamo",
    "torch.distributed",
    "torch.utils.data",
    "slurmflash.ckpt.checkpointer",
    "slurmflash.ckpt.notice",
    "slurmflash.data.accumulate",
    "slurmflash.proc.tcp_store",
    "slurmflash.watch.meter",
    "slurmflash.watch.worker",
)
_WHERE_PRESENT = ("torch.profiler._cupti_monitor", "torch.utils.serialization", "numpy.random")
_READ_AT_IMPORT = re.compile(r"(PYTORCH|TORCH(?!_NCCL|_DISTRIBUTED|_HOME)|OMP|MKL|OPENBLAS)[A-Z]*_[A-Z_]+")
_READ_BY_COMPILER = re.compile(r"TORCH(INDUCTOR|DYNAMO|_COMPILE)_(?!CACHE_DIR)[A-Z_]+")
_PROBE_S = 10


def warm_up(preload: Sequence[str], script: str) -> str:
    """Imports what workers will need. Returns why forking is unsafe, or nothing."""
    if script and (variable := set_before_torch(script)):
        return f"{script} sets {variable}, which torch reads on import (set it with worker.env.{variable} instead)"
    gc.disable()
    try:
        for name in _MODULES:
            importlib.import_module(name)
        for name in _WHERE_PRESENT:
            with contextlib.suppress(ImportError):
                importlib.import_module(name)
        sys.path.insert(0, folder := os.path.dirname(os.path.realpath(script)) if script else os.getcwd())
        for name in preload:
            importlib.import_module(name)
        sys.path.remove(folder)  # a module may have put its own before it
    except (Exception, SystemExit) as error:  # noqa: BLE001 (importing runs anyone's code)
        return f"importing {name} failed: {error!r}"
    finally:
        gc.freeze()  # or each worker's first collection would copy every page
        gc.enable()
    if "triton" in sys.modules:
        atexit.register(_unfreeze)
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized() or torch.xpu.is_initialized():
        return "a module in worker.preload has initialised the GPU"
    if others := [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]:
        return f"a module in worker.preload has started a thread ({others[0]})"
    if preload and not _child_can_compute():
        return "a module in worker.preload has run a parallel operation or probed the GPU"
    return ""


def _unfreeze() -> None:
    """At exit, triton's bindings print each object that was never collected as a leak, and frozen ones never are.

    Collecting them takes a second, which a restart after an uncaught exception should not wait for.
    """
    if not hasattr(sys, "last_value"):
        gc.unfreeze()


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
        variable = variable or _sets(text, _READ_AT_IMPORT)
    return variable, False


def _sets(statement: str, names: re.Pattern[str]) -> str:
    assigns = re.search(r"environ(\[.*\] = |\.setdefault|\.update| \|= )|putenv", statement)
    return match[0] if assigns and (match := names.search(statement)) else ""


def reseed() -> None:
    """A fresh process draws its seeds from the system, and so must a forked one."""
    random.seed()
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def _child_can_compute() -> bool:
    if not (pid := os.fork()):
        signal.alarm(_PROBE_S)
        torch = sys.modules["torch"]
        try:
            torch.ones(1 << 20).sum()
            if torch.cuda.is_available():
                torch.cuda.init()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
