"""Writes to the job's output and to the event log, for a process that is no agent."""

import contextlib
from typing import Any

from slurmflash.agent.job import Job
from slurmflash.agent.main import say
from slurmflash.events import EventLog
from slurmflash.slurm.allocation import node_name
from slurmflash.store import open_store


class Reporter:
    def __init__(self, job: Job) -> None:
        self.events = EventLog(open_store(job.config.run.dir, retry_for=5, request_timeout=5), node_name())

    def emit(self, kind: str, text: str = "", /, **fields: Any) -> None:
        self.events.emit(kind, text, **fields)
        if text:
            with contextlib.suppress(OSError):  # a full disk must not end the process
                say(f"warning: {text}" if kind == "warning" else text)
