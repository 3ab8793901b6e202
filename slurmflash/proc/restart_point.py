"""`slurmflash.restart_point()`: makes a copy of the worker that stays at that line, as its rank's standby."""

import contextlib
import fcntl
import os
import random
import signal
import socket
import stat
import sys

import psutil

from slurmflash.proc import child, modules, standby, warmth
from slurmflash.proc.child import Job
from slurmflash.proc.warm_worker import WarmWorker, flush_output

_PLACE = ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")


def restart_point(*, any_rank: bool = False) -> None:
    """What stands above this call runs once for each rank, and each restart goes on from here.

    Put it below imports and work on data, and above the first use of a GPU, a process group or a Checkpointer.
    The script starts from the top if it was edited, or if its rank or the world's size has changed. With `any_rank`
    you say that what stands above depends on neither, which also lets spares run up to here ahead of need.
    Without an agent it does nothing.
    """
    worker = WarmWorker.current
    if not (worker and worker.pid == os.getpid()) or worker.past_restart_point:
        return
    worker.past_restart_point = True
    before = worker.job
    files = worker.finder.users_files
    if why := warmth.obstacle():
        worker.report("restart_point", obstacle=why)
    else:
        flush_output()
        ours, theirs = child.pair()
        with theirs:
            worker.report("restart_point", theirs.fileno(), obstacle="", files=files if any_rank else {})
        generator, offsets = random.getstate(), _offsets()  # a fork seeds Python's generator anew
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, child.FOR_WORKERS)
        warmth.end_thread_pool()
        try:
            is_standby = standby.fork_away(os.getppid())
        except OSError:  # the agent sees that by the closed socket
            is_standby = False
        if is_standby:
            job, descriptors = _stand_by(ours, before, files, any_rank)
            random.setstate(generator)
            for descriptor, offset in offsets.items():
                os.lseek(descriptor, offset, os.SEEK_SET)
            worker.resume(job, descriptors)
            _renew_tqdm_lock()
        ours.close()
        warmth.renew_thread_pool()  # in the first worker too, so that all compute alike
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if worker.job.get("ahead"):
        os._exit(0)


def _stand_by(line: socket.socket, before: Job, files: modules.Stamps, any_rank: bool) -> tuple[Job, list[int]]:
    child.retitle(f"slurmflash: standby of local rank {before['env']['LOCAL_RANK']}, at the restart point")
    with open(os.devnull, "wb") as nowhere:  # the worker's pipe must end with the worker
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    _cut_connections()
    installed = [module for name, module in list(sys.modules.items()) if "." not in name]
    origins = filter(None, map(modules.origin, installed))
    files = modules.stamp(file for file in origins if modules.holds_installed(os.path.dirname(file))) | files

    def refusal(job: Job) -> str:
        if job["args"] != before["args"]:
            return "the script's arguments have changed"
        if not any_rank and (names := [name for name in _PLACE if job["env"].get(name) != before["env"].get(name)]):
            return f"{names[0]} has changed, and the script does not say restart_point(any_rank=True)"
        return modules.changed(files) or standby.refusal(job)

    with child.first_to_go():
        if not warmth.child_can_compute(warmth.renew_thread_pool):
            child.send(line, {"event": "failed", "why": "a library's threads or a GPU's driver do not survive a fork"})
            os._exit(0)
        child.send(line, {"event": "ready", "count": 0, "forks": True, "read": [], "memory": standby.memory()})
        return standby.await_job(standby.serve(line, os.getppid()), refusal)


def _cut_connections() -> None:
    """The worker goes on using its TCP connections. Later ones find theirs closed, and a pool then opens another."""
    for connection in psutil.Process().net_connections("tcp"):
        if connection.raddr:
            ours, theirs = socket.socketpair()
            with ours, theirs:
                os.dup2(ours.fileno(), connection.fd, inheritable=False)


def _renew_tqdm_lock() -> None:
    """All forks share it, and a worker may have been killed while it held it. Each class of bars refers to it."""
    locks = getattr(sys.modules.get("tqdm.std"), "TqdmDefaultWriteLock", None)
    if lock := getattr(locks, "mp_lock", None):
        lock.__init__(ctx=sys.modules["multiprocessing"].get_context())


def _offsets() -> dict[int, int]:
    """Of the files that are open for reading. All forks share one position in each, which a worker moves."""
    offsets = {}
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
            if reads and stat.S_ISREG(os.fstat(descriptor).st_mode):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets
