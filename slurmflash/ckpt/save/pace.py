"""A worker's side of `ckpt.every` and `ckpt.persist_every`. The coordinator makes the decisions."""

from collections.abc import Mapping
from typing import Any

from slurmflash.ckpt.state.hooks import StepHooks
from slurmflash.config.ckpt import Ckpt
from slurmflash.net.client import Client
from slurmflash.snapshot.coordinator.cadence import Turn
from slurmflash.snapshot.coordinator.messages import QUICK_S
from slurmflash.snapshot.server import messages


class SavePace:
    """For one session."""

    def __init__(self, client: Client, settings: Ckpt) -> None:
        self.passed_over: Mapping[Any, Any] | None = None  # the state of the last call, if that saved nothing
        self.trained_on = False  # an optimizer has stepped since then
        self._client = client
        self._settings = settings
        self._calls = 0
        self._turn = Turn()
        self._hooks = StepHooks()

    def due(self) -> tuple[bool, bool]:
        """Whether this call of `save` is to save, and to persist."""
        if not (self._settings.every or self._settings.persist_every):
            return True, False
        self._calls += 1
        if not self._turn.covers(self._calls):
            self._turn = self._client.call(messages.AskTurn(self._calls), 2 * QUICK_S)
        first = self._turn.first == self._calls
        return not self._settings.every or (first and self._turn.save), first and self._turn.persist

    def pass_over(self, state: Mapping[Any, Any]) -> None:
        if self.passed_over is None:
            self._hooks.at_each_step(state, lambda: setattr(self, "trained_on", True))
        self.passed_over, self.trained_on = state, False

    def forget(self) -> None:
        self.passed_over = None
        self._hooks.remove()
