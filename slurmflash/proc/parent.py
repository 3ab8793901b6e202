"""The parent of a node's workers. It forks them, warm or cold, and ends them when the agent goes.

It talks to the agent in JSON datagrams. Each child leads a process group, which is killed when it exits.
"""

import contextlib
import ctypes
import json
import os
import select
import signal
import socket
import sys
import time
from typing import Any

import psutil

from slurmflash.bundled import module_command
from slurmflash.proc import LONGEST_MESSAGE, runner, warmth

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_IGNORED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_libc = ctypes.CDLL(None)


class Parent:
    def __init__(self, control: socket.socket, warm: bool) -> None:
        self._control = control
        self._warm = warm
        self._pid = os.getpid()
        self._children: dict[int, int] = {}  # the job id of each pid
        self._woken, self._waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._waker, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)

    def serve(self) -> dict[str, Any] | None:
        """Returns its job in a warm child, and None in the parent once the agent has gone."""
        while True:
            ready, _, _ = select.select([self._control.fileno(), self._woken], [], [])
            if self._woken in ready:
                os.read(self._woken, 4096)
                self._reap()
            if self._control.fileno() in ready:
                try:
                    data, descriptors, _, _ = socket.recv_fds(self._control, LONGEST_MESSAGE, 2)
                except ConnectionError:
                    return None
                if not data:
                    return None
                message = json.loads(data)
                if "signal" in message:
                    self._signal(message["ids"], message["signal"])
                elif self._fork(message, descriptors):
                    return dict(message)

    def tell(self, **message: Any) -> None:
        with contextlib.suppress(OSError):
            self._control.send(json.dumps(message).encode())

    def end_all(self) -> None:
        self._signal(list(self._children.values()), signal.SIGKILL)
        for process in psutil.Process().children(recursive=True):  # as a subreaper, we have the orphans too
            with contextlib.suppress(psutil.Error):
                process.kill()

    def _signal(self, ids: list[int], number: int) -> None:
        for pid, job in self._children.items():
            if job in ids:
                with contextlib.suppress(ProcessLookupError):
                    (os.killpg if number == signal.SIGKILL else os.kill)(pid, number)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            # Until it is reaped, the pid cannot be reused, so the group is surely the child's own.
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid in self._children:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(ended.si_pid, signal.SIGKILL)
                status = os.waitstatus_to_exitcode(os.waitpid(ended.si_pid, 0)[1])
                if ended.si_pid in self._children:
                    self.tell(id=self._children.pop(ended.si_pid), event="exited", status=status, time=time.time())

    def _fork(self, job: dict[str, Any], descriptors: list[int]) -> bool:
        """True in a warm child."""
        # Until the child has its own handlers, a signal for it must wait, not be ignored.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _IGNORED)
        if pid := os.fork():
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self._children[pid] = job["id"]
            self.tell(id=job["id"], event="started", pid=pid)
            for descriptor in descriptors:
                os.close(descriptor)
            return False
        self._become_child(job, descriptors)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if self._warm and job["kind"] != "program":
            warmth.reseed()
            _retitle(job["title"])
            return True
        command = [job["target"], *job["args"]]
        if job["kind"] != "program":
            self._control.set_inheritable(True)
            command = [*module_command("slurmflash.proc.runner"), str(self._control.fileno()), json.dumps(job)]
        try:
            for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
                signal.signal(number, signal.SIG_DFL)
            os.execvp(command[0], command)
        except OSError as error:
            print(f"cannot run {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
            os._exit(127)

    def _become_child(self, job: dict[str, Any], descriptors: list[int]) -> None:
        os.setpgid(0, 0)
        _libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != self._pid:
            os._exit(1)
        signal.set_wakeup_fd(-1)
        for number in (*_IGNORED, signal.SIGCHLD):
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
        output, *listener = descriptors
        os.dup2(output, 1)
        os.dup2(output, 2)
        for descriptor in (output, self._woken, self._waker):
            os.close(descriptor)
        if listener:
            os.set_inheritable(listener[0], True)
            job["listener"] = listener[0]
        os.environ.update(job.pop("env"))


def _retitle(title: str) -> None:
    """So that `ps` shows what each process is. Loading the library first changes nothing else."""
    os.environ["SPT_NOENV"] = "1"
    import setproctitle

    setproctitle.setproctitle(title)
    del os.environ["SPT_NOENV"]


def main() -> None:
    for number in _IGNORED:
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which would discard one pending for a child
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1)
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    options = json.loads(control.recv(LONGEST_MESSAGE) or "null")
    if not options:
        return
    _retitle("slurmflash: parent of the workers")
    why_cold = warmth.warm_up(options["preload"], options["script"]) if options["warm"] else ""
    parent = Parent(control, options["warm"] and not why_cold)
    parent.tell(event="ready", why_cold=why_cold)
    if job := parent.serve():
        runner.run(job, control)
    else:
        parent.end_all()
        os._exit(0)


if __name__ == "__main__":
    main()
