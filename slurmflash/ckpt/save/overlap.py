"""`ckpt.overlap`: what only an optimizer changes is copied beside the next forward and backward pass.

Which tensors those are is shown, not assumed. The first save of a layout blocks. At the next optimizer step, the
optimizers' parameters and state are compared with that copy, and only those that nothing has touched are ever put off.
"""

from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from slurmflash import progress
from slurmflash.ckpt import memory
from slurmflash.ckpt.state.objects import state_of
from slurmflash.ckpt.state.walk import Walk
from slurmflash.errors import CheckpointError, StateError


@dataclass(frozen=True)
class Copy:
    """One save's pieces. The lists run in parallel."""

    step: int
    token: str  # of the arrangement
    walk: Walk
    leaves: list[int]
    targets: list[torch.Tensor]
    sources: list[torch.Tensor]
    devices: list[torch.device]
    seal: Callable[[], bool]  # true if the worker is to park

    def versions(self, pieces: list[int]) -> list[int]:
        tensors, leaves = self.walk.tensors, self.leaves
        return [tensors[leaves[piece]]._version for piece in pieces]

    def only(self, pieces: list[int]) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        return [self.targets[piece] for piece in pieces], [self.sources[piece] for piece in pieces]


class Overlap:
    def __init__(self, timeout: float, park: Callable[[int], None]) -> None:
        self._timeout = timeout
        self._park = park
        self._thread = futures.ThreadPoolExecutor(1, "slurmflash-copy")
        self._hook = register_optimizer_step_pre_hook(torch.compiler.disable(self._before_step))
        self._trial: tuple[Copy, list[int], list[int]] | None = None  # with the pieces to compare, and their versions
        self._token = ""
        self._now: list[int] = []
        self._later: list[int] = []
        self._stepped = False  # since the last save; where no hook runs, as in a CUDA graph, nothing would wait
        self._running: tuple[int, futures.Future[bool]] | None = None

    def begin(self, copy: Copy) -> bool:
        """False if the caller is to copy and seal."""
        stepped, self._stepped = self._stepped, False
        if copy.token != self._token:
            pieces = _of_optimizers(copy)
            self._trial = (copy, pieces, copy.versions(pieces))
            return False
        if not (stepped and self._later):
            return False
        memory.enqueue(*copy.only(self._now))
        streams = memory.side_streams(copy.devices)
        versions = copy.versions(self._later)
        self._running = (copy.step, self._thread.submit(_complete, copy, self._later, versions, streams))
        return True

    def finish(self) -> None:
        """Waits until the last save is sealed. If it has failed, so does every later call."""
        self._trial = None  # the caller may change anything now, which says nothing about ordinary steps
        if self._running:
            step, future = self._running
            if not future.done():
                with progress.board().resting():
                    if not futures.wait([future], self._timeout).done:
                        raise CheckpointError(f"step {step} was not copied within {self._timeout:g} s (ckpt.timeout)")
            park, self._running = future.result(), None
            if park:
                self._park(step)

    def close(self) -> None:
        """A copy in progress is still worth having."""
        self._hook.remove()
        if self._running:
            futures.wait([self._running[1]], self._timeout)
        self._thread.shutdown(wait=False)

    def _before_step(self, *_: Any) -> None:
        trial = self._trial
        self.finish()
        self._stepped = True
        if trial:
            copy, pieces, versions = trial
            with progress.phase("checkpoint"):
                # The version misses a change through `.data`, and the content one that happened to change nothing.
                self._later = [
                    piece
                    for piece, then, now in zip(pieces, versions, copy.versions(pieces), strict=True)
                    if then == now and torch.equal(copy.sources[piece].detach().cpu(), copy.targets[piece])
                ]
            self._now = sorted(set(range(len(copy.leaves))).difference(self._later))
            self._token = copy.token


def _of_optimizers(copy: Copy) -> list[int]:
    owned = set()
    for optimizer in copy.walk.optimizers:
        owned |= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        owned |= set(map(id, state_of(optimizer)))
    return [piece for piece, leaf in enumerate(copy.leaves) if id(copy.walk.tensors[leaf]) in owned]


def _complete(copy: Copy, pieces: list[int], versions: list[int], streams: list[torch.Stream]) -> bool:
    if streams:  # else this thread would open a context on device 0
        torch.get_device_module(streams[0].device).set_device(streams[0].device)
    memory.copy_on(streams, *copy.only(pieces))
    for piece, then, now in zip(pieces, versions, copy.versions(pieces), strict=True):
        if then != now:
            raise StateError(
                f"{copy.walk.keys[copy.leaves[piece]]} was changed while step {copy.step} was being copied, so that "
                "step is not saved. With ckpt.overlap, call ckpt.wait_for_copy() before changing it"
            )
    return copy.seal()
