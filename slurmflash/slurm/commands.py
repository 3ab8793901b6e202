"""Slurm's commands. Each call has a deadline, as a busy controller may answer late or never."""

import os
import re
import subprocess
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TypeVar

import tenacity

from slurmflash.errors import SlurmflashError
from slurmflash.proc.limits import restore_file_limit
from slurmflash.slurm.allocation import expand_hosts
from slurmflash.slurm.site import parse_config

T = TypeVar("T")
_TRIES = 6  # with pauses of 1, 2, 4, 8 and 16 s
_NO_LIMIT = ("UNLIMITED", "365-00:00:00")  # the backfill scheduler turns the first into the second
_FINAL = re.compile(r"disabled|denied|not permitted|Invalid (user|job id|node name)|Only batch jobs", re.IGNORECASE)


class SlurmError(SlurmflashError):
    """A command failed or did not answer. It may have taken effect all the same."""


class SlurmRefused(SlurmError):
    """Trying again is pointless."""


@dataclass(frozen=True, kw_only=True)
class JobInfo:
    state: str = "RUNNING"
    reason: str = "None"
    batch: bool = True
    may_requeue: bool = True
    requeues: int = 0
    start: float | None = None
    end: float | None = None  # None without a time limit
    preempted: bool = False  # and now in its grace time
    partition: str = ""
    nodes: tuple[str, ...] = ()  # without those that Slurm has marked down
    required: tuple[str, ...] = ()
    excluded: tuple[str, ...] = ()

    @property
    def timed_out(self) -> bool:
        return self.state == "TIMEOUT" or (self.state == "COMPLETING" and self.reason == "TimeLimit")

    @classmethod
    def parse(cls, shown: str) -> "JobInfo":
        """From `scontrol show job`, with times in seconds since the epoch."""
        # The user's own text is on the first line, which has the name, and after all that we read.
        fields = dict(reversed(re.findall(r"(?<!\S)(\w+)=(\S*)", shown.partition("\n")[2])))
        if "JobState" not in fields:
            raise SlurmError(f"scontrol show job gave no job: {shown.strip()[:200]!r}")

        def number(name: str) -> int | None:
            return int(fields[name]) if fields.get(name, "").isdecimal() else None

        def hosts(name: str) -> tuple[str, ...]:
            return expand_hosts(fields.get(name, "").replace("(null)", ""))

        return cls(
            state=fields["JobState"],
            reason=fields.get("Reason", ""),
            batch=bool(number("BatchFlag")),
            may_requeue=bool(number("Requeue")),
            requeues=number("Restarts") or 0,
            start=number("StartTime"),
            end=None if fields.get("TimeLimit") in _NO_LIMIT else number("EndTime"),
            preempted=(number("PreemptTime") or -1) >= (number("StartTime") or 0),
            partition=fields.get("Partition", ""),
            nodes=hosts("NodeList"),
            required=hosts("ReqNodeList"),
            excluded=hosts("ExcNodeList"),
        )


class Slurm:
    def __init__(self, timeout: float, warn: Callable[[str], None]) -> None:
        self._timeout = timeout
        self._warn = warn

    def call(self, *words: str, env: Mapping[str, str] | None = None, cwd: str | None = None) -> str:
        """One try."""
        if env is None:  # these would change what is shown, or which jobs are meant
            env = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SCANCEL_"))}
            env["SLURM_TIME_FORMAT"] = "%s"
        name = " ".join(words[: 1 if words[0] != "scontrol" else 2])
        try:
            done = subprocess.run(
                words,
                env=env,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=self._timeout,
                preexec_fn=restore_file_limit,
            )
        except subprocess.TimeoutExpired:
            raise SlurmError(f"`{name}` did not answer in {self._timeout:g} s (slurm.command_timeout)") from None
        except OSError as error:
            raise SlurmRefused(f"cannot run {words[0]}: {error.strerror}") from None
        if done.returncode:
            why = " ".join((done.stderr or done.stdout).decode(errors="replace").split()) or "no message"
            raise (SlurmRefused if _FINAL.search(why) else SlurmError)(f"`{name}` failed: {why}")
        return done.stdout.decode(errors="replace")

    def insist(self, request: Callable[[], T], tries: int = _TRIES) -> T:
        """Tries again, and says so each time."""
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception(lambda error: type(error) is SlurmError),
            wait=tenacity.wait_exponential(),
            stop=tenacity.stop_after_attempt(tries),
            before_sleep=lambda tried: self._warn(f"{tried.outcome and tried.outcome.exception()}; trying again"),
            reraise=True,
        )(request)

    def job(self, label: str) -> JobInfo:
        return JobInfo.parse(self.call("scontrol", "show", "job", label))

    def cluster(self) -> str:
        return self.config().get("ClusterName", "")

    def config(self) -> dict[str, str]:
        return parse_config(self.call("scontrol", "show", "config"))

    def nodes(self, partition: str) -> set[str]:
        """Up or down; of all partitions if none is named."""
        which = f"--partition={partition}" if partition else "--all"
        return set(self.call("sinfo", "--noheader", "--Node", "--format=%N", which).split())

    def requeue(self, label: str) -> None:
        self.call("scontrol", "requeue", label)

    def cancel(self, label: str) -> None:
        self.call("scancel", label)

    def exclude(self, label: str, nodes: Collection[str]) -> None:
        """Slurm allows it only while the job is pending."""
        self.call("scontrol", "update", f"JobId={label}", f"ExcNodeList={','.join(sorted(nodes))}")
