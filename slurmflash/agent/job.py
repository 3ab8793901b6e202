"""Everything that all agents of a launch are told, and how it reaches them."""

import json
import os

import msgspec

from slurmflash.config.schema import Config
from slurmflash.proc.command import Command
from slurmflash.rendezvous.records import Launch, Policy
from slurmflash.slurm.submission import Submission

VARIABLE = "SLURMFLASH_JOB"


class Job(msgspec.Struct, frozen=True, kw_only=True):
    config: Config
    command: Command
    launch: Launch
    policy: Policy
    one_host: bool  # all agents are on this machine, so nothing listens beyond loopback
    shared_console: bool  # only one agent then tells the news of the whole job
    supervised: bool  # another process prints the opening and closing lines
    signals_job: bool  # SIGTERM to one agent ends the job; otherwise only that node leaves
    submission: Submission | None = None  # if `slurmflash submit` queued it
    folder: str = "."  # the working folder of the user's command
    began: float = 0  # when the user's command was started
    token: str = ""  # admits to the peer ports. Empty if the agents start separately, and must agree on one

    def to_environment(self) -> dict[str, str]:
        # By the standard library, which can carry arguments that are not UTF-8.
        return {VARIABLE: json.dumps(msgspec.to_builtins(self))}

    @classmethod
    def from_environment(cls) -> "Job":
        return msgspec.convert(json.loads(os.environ.pop(VARIABLE)), cls)
