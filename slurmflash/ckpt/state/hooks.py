"""Notices optimizer steps, for the two things that a Checkpointer must time by them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from slurmflash.ckpt.state.objects import find, local_optimizer


class StepHooks:
    def __init__(self) -> None:
        self._handles: list[Any] = []

    def when_complete(self, state: Mapping[Any, Any], action: Callable[[], None]) -> None:
        """Acts now, or once every optimizer has made its state."""
        fresh = {optimizer for optimizer in _optimizers(state) if not getattr(local_optimizer(optimizer), "state", 1)}

        def stepped(optimizer: Any, *_: Any) -> None:
            was_last = fresh == {optimizer}
            fresh.discard(optimizer)
            if was_last:
                action()

        self._hook(fresh, stepped)
        if not fresh:
            action()

    def at_each_step(self, state: Mapping[Any, Any], action: Callable[[], None]) -> None:
        """Of the state's optimizers. Without one, of any: a rank that saves `{}` must see what the others see."""
        self._hook(optimizers := _optimizers(state), lambda *_: action())
        if not optimizers:
            self._handles = [register_optimizer_step_post_hook(torch.compiler.disable(lambda *_: action()))]

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _hook(self, optimizers: set[torch.optim.Optimizer], hook: Callable[..., None]) -> None:
        self.remove()
        hookable = [optimizer for optimizer in optimizers if hasattr(optimizer, "_optimizer_step_post_hooks")]
        self._handles = [optimizer.register_step_post_hook(torch.compiler.disable(hook)) for optimizer in hookable]


def _optimizers(state: Mapping[Any, Any]) -> set[torch.optim.Optimizer]:
    return {optimizer for _, optimizer in find(state, torch.optim.Optimizer)}
