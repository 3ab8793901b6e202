"""A worker that has modules imported ahead, or that learns what the next one should have."""

import contextlib
import os
import socket
import sys
from typing import NoReturn

from slurmflash.proc import ATTACH, child, effects, modules, runner, standby, warmth
from slurmflash.proc.child import Job
from slurmflash.proc.finder import Finder
from slurmflash.proc.preload import PackagePart, preloaded


class WarmWorker(runner.PlainWorker):
    current: "WarmWorker | None" = None

    def __init__(self, job: Job, control: socket.socket, *, warm: bool) -> None:
        super().__init__(job, control)
        self.past_restart_point = False
        self.finder = Finder(self.report, self._differs, job)
        self._warm = warm
        self._environment = dict(os.environ)
        self._folder = os.getcwd()
        WarmWorker.current = self

    def prepare(self) -> None:
        """Goes on in a new interpreter if what was imported ahead does not suit the script."""
        job = self.job
        sys.meta_path.insert(0, self.finder)
        if job["kind"] == "store":
            return
        with self._as_for_script() as shadowed:
            if self._warm:
                why = next((modules.describe_namesake(*pair) for pair in shadowed.items()), "")
                why = why or self.finder.shadowed() or ("" if job.get("how") == "standby" else standby.refusal(job))
                if why:
                    self._start_cold(why)
            self._begin(job.get("how", "warm") if self._warm else "cold", effects.inputs())
            self.report("sources", files=self.finder.users_files)
            self.finder.show_all(part for part in preloaded.parts if part.asked_for)

    def resume(self, job: Job, descriptors: list[int]) -> None:
        """Makes this copy of an earlier worker the one for a new job. What the script has set itself, stays."""
        before = self.job["env"]
        own = {name: os.environ[name] for name in job["env"] if os.getenv(name) not in (None, before.get(name))}
        self.job, self.pid = job, os.getpid()
        child.take_up(job, descriptors)
        os.environ.update(own)
        child.retitle(job["title"])
        initial = self.finder.initial | job["env"]
        self._begin("restart_point", initial)

    def _begin(self, how: str, inputs: effects.Inputs) -> None:
        self.report("began", how=how, why=self.job.get("why", ""))
        self.finder.initial = inputs | {ATTACH: None}
        self._attach()

    def _differs(self, why: str, part: PackagePart) -> None:
        """The script has imported a module that would be another, had it not been imported ahead."""
        own = os.getpid() == self.pid and not self.past_restart_point and self.job["kind"] != "store"
        obstacle = warmth.obstacle() if own else "the script is past its start"
        self.report("differs", why=why, entry=part.entry, learned=part.learned, obstacle=obstacle)
        if not obstacle:
            self._start_cold(why)

    def _start_cold(self, why: str) -> NoReturn:
        flush_output()
        os.chdir(self._folder)
        child.start_cold(self.job | {"why": why}, self._control, self._environment)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # the script may have put anything there
            stream.flush()


def run(job: Job, control: socket.socket, *, warm: bool) -> None:
    if job["kind"] == "standby":
        job, warm = standby.stand_by(job), True
    runner.run(WarmWorker(job, control, warm=warm))
