"""The parent of a node's workers. It forks them, warm or cold, and ends them when the agent goes.

It talks to the agent in JSON datagrams. Each child leads a process group, which is killed when it exits.
Forking a process with torch in it takes up to 25 ms, so a warm parent forks the next children ahead of time.
It also adopts the workers that a rank's standby has forked (`proc/standby.py`).
"""

import contextlib
import ctypes
import json
import os
import re
import select
import signal
import socket
import sys
import time
from pathlib import Path
from typing import Any

import psutil

from slurmflash.proc import LONGEST_MESSAGE, child, warm_worker, warmth
from slurmflash.proc.child import FOR_WORKERS, retitle
from slurmflash.proc.preload import preloaded
from slurmflash.proc.signals import FOR_SCRIPTS, die_with_parent, not_ignored, on_script_signal

_PR_SET_CHILD_SUBREAPER = 36
_QUIET_S = 1  # by then the children have started, and have CPU to spare
_SAME_SIGNAL_S = 1  # within this time, a signal counts as one that came by two ways
_libc = ctypes.CDLL(None)


class Parent:
    def __init__(self, control: socket.socket, why_cold: str) -> None:
        self._control = control
        self._warm = not why_cold
        self._why_cold = why_cold
        self._pid = os.getpid()
        self._children: dict[int, int] = {}  # the job id of each pid
        self._own: set[int] = set()  # the children that we have forked for a job, not adopted
        self._waiting: dict[int, socket.socket] = {}  # by pid: where each waits for its job
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._signalled: dict[int, float] = {}  # when the workers last got each of the signals for scripts
        on_script_signal(self._note_signal)

    def serve(self) -> dict[str, Any] | None:
        """Returns its job in a warm child, and None in the parent once the agent has gone."""
        while True:
            short = len(self._own) - len(self._waiting) if self._warm else 0
            ready, _, _ = select.select([self._control.fileno(), self._woken], [], [], _QUIET_S if short > 0 else None)
            for _ in range(0 if ready else short):
                if job := self._fork_ahead():
                    return job
            if self._woken in ready:
                os.read(self._woken, 4096)
                self._reap()
            if self._control.fileno() in ready:
                message, descriptors = child.receive(self._control)
                if not message:
                    return None
                if "signal" in message:
                    self._signal(message["ids"], message["signal"])
                elif not self._hand_over(message, descriptors) and self._fork(message, descriptors):
                    return message

    def tell(self, **message: Any) -> None:
        child.send(self._control, message)

    def end_all(self) -> None:
        self._signal(list(self._children.values()), signal.SIGKILL)
        for process in psutil.Process().children(recursive=True):  # as a subreaper, we have the orphans too
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _signal(self, ids: list[int], number: int) -> None:
        if number in FOR_SCRIPTS and not self._must_relay(number):
            return
        for pid, job in self._children.items():
            if job in ids:
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if number == signal.SIGKILL else os.kill)(pid, number)

    def _must_relay(self, number: int) -> bool:
        """Some sites have Slurm signal every process of a step. Then we get the signal too, as the workers did."""
        time.sleep(_SAME_SIGNAL_S / 4)
        if time.monotonic() < self._signalled.get(number, -_SAME_SIGNAL_S) + _SAME_SIGNAL_S:
            return False
        self._note_signal(number)
        return True

    def _note_signal(self, number: int) -> None:
        self._signalled[number] = time.monotonic()

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            # Until it is reaped, the pid cannot be reused, so the group is surely the child's own.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in self._children:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(ended.si_pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
                if line := self._waiting.pop(ended.si_pid, None):
                    line.close()
                    self.tell(event="waiting_died", status=status)
                self._own.discard(ended.si_pid)
                if ended.si_pid in self._children:
                    self.tell(id=self._children.pop(ended.si_pid), event="exited", status=status, time=time.time())
                else:  # the agent may be waiting for this orphan of a worker
                    self.tell(event="reaped")

    def _fork(self, job: dict[str, Any], descriptors: list[int]) -> bool:
        """True in a warm child."""
        try:
            pid = self._bear()
        except OSError as error:
            summary = f"could not be started: {error.strerror} (too little memory, or too many processes)"
            self.tell(id=job["id"], event="exited", status=1, time=time.time(), summary=summary)
            for descriptor in descriptors:
                os.close(descriptor)
            return False
        if pid:
            self._started(pid, job, descriptors)
            self._own |= set() if job["kind"] == "standby" else {pid}
            return False
        if job["kind"] != "standby" or job.get("cold") or not self._warm:
            self._hide()
        return self._take_up(job, descriptors)

    def _fork_ahead(self) -> dict[str, Any] | None:
        """Returns its job in the child, once that has one."""
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            pid = self._bear()
        except OSError:  # out of memory or processes; a later try may do
            return None
        if pid:
            self._waiting[pid] = ours
            theirs.close()
            return None
        ours.close()
        retitle(child.WAITING_TITLE)
        self._hide()
        with theirs:
            job, descriptors = child.receive(theirs)
        if not job:
            os._exit(0)
        self._take_up(job, descriptors)
        return job

    def _hand_over(self, job: dict[str, Any], descriptors: list[int]) -> bool:
        """To the worker that the agent has named, or else to one of ours."""
        if pid := job.pop("pid", 0):
            if self._give(job, pid, socket.socket(fileno=descriptors.pop()), descriptors):
                return True
            job |= {"how": "warm", "why": "the standby's worker has died"}
        while self._waiting and job["kind"] != "standby":
            pid, line = self._waiting.popitem()
            if self._give(job, pid, line, descriptors):
                self._own.add(pid)
                return True
        return False

    def _give(self, job: dict[str, Any], pid: int, line: socket.socket, descriptors: list[int]) -> bool:
        with line, contextlib.suppress(OSError):  # it has died
            if _undisturbed(pid):
                socket.send_fds(line, [json.dumps(job).encode()], descriptors)
                if pid in self._children:  # a standby that cannot fork
                    self.tell(id=self._children[pid], event="exited", status=0)
                self._started(pid, job, descriptors)
                return True
        return False

    def _bear(self) -> int:
        """Forks. Until the child has its own handlers, a signal for it must wait, not be ignored."""
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, FOR_WORKERS)
        pid = -1
        try:
            pid = os.fork()
        finally:
            if pid:
                signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if not pid:
            os.setpgid(0, 0)
            die_with_parent(signal.SIGKILL)
            if os.getppid() != self._pid:
                os._exit(1)
            for line in self._waiting.values():
                line.close()
            signal.set_wakeup_fd(-1)
            os.close(self._woken)
            os.close(self._waker)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        return pid

    def _started(self, pid: int, job: dict[str, Any], descriptors: list[int]) -> None:
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
        self._children[pid] = job["id"]
        self.tell(id=job["id"], event="started", pid=pid)
        for descriptor in descriptors:
            os.close(descriptor)

    def _hide(self) -> None:
        if self._warm:
            warmth.reseed()
        preloaded.hide()

    def _take_up(self, job: dict[str, Any], descriptors: list[int]) -> bool:
        child.take_up(job, descriptors)
        for number in not_ignored(FOR_WORKERS):
            default = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
            signal.signal(number, signal.SIG_IGN if job["kind"] == "store" else default)  # workers need it to the last
        if job["kind"] != "standby":
            signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)
        if job["kind"] == "program" or job.get("cold") or not self._warm:
            child.start_cold(job | {"why": job.get("cold") or self._why_cold}, self._control, dict(os.environ))
        retitle(job["title"])
        return True


def _undisturbed(pid: int) -> bool:
    """Slurm signals all processes of a job. What was meant for the workers before must not end the next one."""
    status = Path(f"/proc/{pid}/status").read_bytes()
    return bool(re.search(rb"^State:\s+[RSD].*^ShdPnd:\s+0+$", status, re.MULTILINE | re.DOTALL))


def main() -> None:
    for number in not_ignored(FOR_WORKERS):
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which would discard one pending for a child
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with socket.socket(fileno=int(sys.argv[1])) as inherited:
        control = inherited.dup()  # the agent's number for it may be too high for `select`
    options = json.loads(control.recv(LONGEST_MESSAGE) or "null")
    if not options:
        return
    retitle("slurmflash: parent of the workers")
    why_cold = warmth.warm_up(options["preload"], options["script"]) if options["warm"] else ""
    parent = Parent(control, why_cold if options["warm"] else "worker.warm is false")
    parent.tell(event="ready", why_cold=why_cold)
    if job := parent.serve():
        warm_worker.run(job, control, warm=True)
    else:
        parent.end_all()
        os._exit(0)


if __name__ == "__main__":
    main()
