"""What signals mean to slurmflash's own processes. It imports next to nothing, as an agent's guard uses it."""

import ctypes
import signal
from collections.abc import Callable, Iterable

CRASHES = 5  # how often in a row an agent is started again, if it dies...
HEALTHY_S = 60  # ...within this time of its start
STOP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
FOR_SCRIPTS = (signal.SIGUSR1, signal.SIGUSR2)  # as from `sbatch --signal`
_PR_SET_PDEATHSIG = 1
_libc = ctypes.CDLL(None)


def die_with_parent(number: int = signal.SIGTERM) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(number))


def not_ignored(numbers: Iterable[int]) -> list[int]:
    """A signal that the job was started to ignore, as by `nohup`, stays ignored. SIGTERM never does."""
    return [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN or number == signal.SIGTERM]


def on_stop(handler: Callable[[str], None]) -> None:
    """`handler` gets the name of a signal that asks this process to stop. Signals for scripts do not end it."""
    on_script_signal(lambda _: None)  # not SIG_IGN, which the programs that we start would inherit
    for number in not_ignored(STOP):
        signal.signal(number, lambda number, _: handler(signal.Signals(number).name))


def on_script_signal(handler: Callable[[int], None]) -> None:
    for number in FOR_SCRIPTS:
        signal.signal(number, lambda number, _: handler(number))
