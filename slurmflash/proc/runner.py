"""Runs in a worker: becomes the user's command, and tells the agent at once if it fails."""

import builtins
import contextlib
import importlib.machinery
import json
import os
import runpy
import signal
import socket
import sys
import time
import traceback
import types
from typing import Any

from slurmflash.errors import UsageError
from slurmflash.proc import ATTACH

_DETAILS = 16_000


def run(job: dict[str, Any], control: socket.socket) -> None:
    """Returns or raises SystemExit, so that the interpreter ends as it would after the script."""
    kind, target, args = job["kind"], job["target"], job["args"]
    pid = os.getpid()
    try:
        if kind == "store":
            _serve_store(job["listener"])
        if module := os.environ.pop(ATTACH, ""):
            importlib.import_module(module).attach()
        run_as_main(kind, target, args)
    except SystemExit as end:
        if end.code and os.getpid() == pid:
            status = end.code % 256 if isinstance(end.code, int) else 1
            summary = f"exit status {status}" if isinstance(end.code, int) else f"exit: {end.code}"
            if status:
                _report(control, job, end, summary=summary, details="", status=status)
        raise
    except BaseException as error:  # noqa: BLE001 (what the interpreter would do with it, and a report)
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename in (__file__, "<frozen runpy>"):
            frames = frames.tb_next
        error = error.with_traceback(frames)
        sys.last_type, sys.last_value, sys.last_traceback = type(error), error, frames
        sys.excepthook(type(error), error, frames)
        if os.getpid() == pid:
            name = traceback.TracebackException(type(error), error, None).format_exception_only()
            summary = next((line for line in name if not line.startswith(" ")), repr(error))
            details = "".join(traceback.format_exception(error))
            _report(control, job, error, summary=summary.strip().partition("\n")[0], details=details, status=1)
        raise SystemExit(1) from None


def _is_usage_error(error: BaseException) -> bool:
    """Whether argparse or slurmflash has refused what the user typed."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)]
    return isinstance(error, UsageError) or (isinstance(error, SystemExit) and "argparse" in modules)


def _report(
    control: socket.socket, job: dict[str, Any], error: BaseException, *, summary: str, details: str, status: int
) -> None:
    # Shutting the interpreter down takes a while, and with NCCL may never end.
    report = {
        "id": job["id"],
        "event": "failed",
        "time": time.time(),
        "status": status,
        "usage": _is_usage_error(error),
    }
    with contextlib.suppress(OSError):
        control.send(json.dumps({**report, "summary": summary[:500], "details": details[-_DETAILS:]}).encode())


_replaced: list[object] = []  # a module's globals are cleared with its last reference


def run_as_main(kind: str, target: str, args: list[str]) -> None:
    main = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, by which spawned children name the script's classes
        sys.modules["__mp_main__"] = main
    sys.argv = [target, *args]
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
        return
    path = os.path.abspath(target)
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    loader = importlib.machinery.SourceFileLoader("__main__", path)
    vars(main).update(__file__=path, __loader__=loader, __cached__=None)
    exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), vars(main))


def _serve_store(listener: int) -> None:
    """torch's key-value store, as torchrun's agent hosts it. The socket has been listening since the
    rendezvous, so no rank ever finds the port closed and backs off."""
    from slurmflash.proc.tcp_store import serve_on

    _replaced.append(serve_on(socket.socket(fileno=listener)))
    while True:
        signal.pause()


if __name__ == "__main__":  # a cold start
    _control = socket.socket(fileno=int(sys.argv[1]))
    _control.set_inheritable(False)
    run(json.loads(sys.argv[2]), _control)
