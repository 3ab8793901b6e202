"""Says in words how a process ended."""

import signal


def describe_exit(status: int) -> str:
    """`status` is as `subprocess` gives it: negative for a signal."""
    if status >= 0:
        return f"exit status {status}"
    name = signal.Signals(-status).name if -status in signal.Signals.__members__.values() else f"signal {-status}"
    return f"killed by {name}" + (" (out of memory, if nobody sent it)" if name == "SIGKILL" else "")
