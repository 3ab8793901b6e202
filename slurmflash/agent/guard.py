"""The first process of a node's job step. It starts the agent again when that crashes.

This is done on the node, so it works without the batch host and without Slurm's commands. It imports
next to nothing, as it stays for the whole job.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable

from slurmflash.errors import Status

CRASHES = 5  # of one agent, each within HEALTHY_S of its start
HEALTHY_S = 60
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
_FOR_SCRIPTS = (signal.SIGUSR1, signal.SIGUSR2)  # `sbatch --signal` sends them to every process of a step
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def die_with_parent(number: int = signal.SIGTERM) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(number))


def on_stop(handler: Callable[[str], None]) -> None:
    """`handler` gets the name of a signal that asks this process to stop."""
    _outlive_others()
    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM:  # nohup
            signal.signal(number, lambda number, _: handler(signal.Signals(number).name))


def _outlive_others() -> None:
    for number in _FOR_SCRIPTS:
        signal.signal(number, lambda *_: None)  # not SIG_IGN, which the programs that we start would inherit


def fork_agent(name: str) -> None:
    """Returns in a child that is to be the agent, and again in a new child after each crash."""
    _outlive_others()
    watched = {*_SIGNALS, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, lambda *_: None)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, watched)
    crashes, told = 0, False
    while True:
        began = time.monotonic()
        if not (pid := os.fork()):
            die_with_parent(signal.SIGKILL)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            return
        while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
            if (number := signal.sigwait(watched)) != signal.SIGCHLD:
                told = True
                os.kill(pid, number)
        status = os.waitstatus_to_exitcode(ended[1])
        if status in tuple(Status) or told:
            sys.exit(status if status in tuple(Status) else Status.STOPPED)
        crashes = 1 if time.monotonic() - began > HEALTHY_S else crashes + 1
        then = "starting it again" if crashes <= CRASHES else f"giving up after {crashes} crashes in a row"
        text = f"[slurmflash {time.strftime('%H:%M:%S')}] the agent on {name} died (status {status}); {then}\n"
        with contextlib.suppress(OSError):
            os.write(2, text.encode())  # stdout is full, and blocks, once the batch host is gone
        if crashes > CRASHES:
            sys.exit(Status.FAILED)
