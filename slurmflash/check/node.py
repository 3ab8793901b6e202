"""One node's whole part in one check, as the agent and the command both run it."""

import dataclasses
import os
from collections.abc import Callable

from slurmflash.check import history, plugins
from slurmflash.check.records import Verdict
from slurmflash.check.rounds import Abandoned, CheckGroup, CheckParticipant
from slurmflash.check.work import Work
from slurmflash.config.schema import Config
from slurmflash.config.values import location
from slurmflash.errors import UsageError
from slurmflash.proc.spawner import Spawner
from slurmflash.store import open_store


def settled(config: Config) -> Config:
    """The settings with whole paths. Raises UsageError for those that no check could run with."""
    settings = config.check
    plugins.accelerator(settings.accelerator)
    out = settings.out and location("check.out", settings.out)
    if os.path.isdir(out):
        raise UsageError(f"check.out={settings.out} is a folder; name a file")
    kept = settings.history and location("check.history", settings.history)
    return dataclasses.replace(config, check=dataclasses.replace(settings, out=out, history=kept))


class NodeCheck:
    def __init__(self, config: Config, check_group: CheckGroup, name: str, address: str, spawner: Spawner) -> None:
        self._config = config
        self._name = name
        store = open_store(config.run.dir, retry_for=config.rdzv.dead_after, request_timeout=10)
        self.participant = CheckParticipant(store, check_group, name, config.check)
        self._work = Work(config, name, address, spawner, self.participant.pause)

    def run(self, warn: Callable[[str], None]) -> tuple[Verdict, bool]:
        """The verdict, and whether this node proposed it. Raises `Abandoned`, or what the store raises."""
        try:
            verdict, proposed = self.participant.run(self._work)
        except Abandoned:
            if not (late := self.participant.overtaken()):
                raise
            verdict, proposed = late, False
        finally:
            self._work.probes.close()
        if trouble := history.add(self._config, self._name, verdict):
            warn(trouble)
        return verdict, proposed

    def abandon(self) -> None:
        """Safe on any thread, and never blocks."""
        if not self.participant.abandoned.is_set():
            self.participant.abandoned.set()
            self._work.probes.kill()
