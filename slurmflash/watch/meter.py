"""Hooks a stopwatch into torch: optimizer steps, waits for collectives, and DDP's wait at the end of backward.

It adds no collective and no device synchronisation. On a device, the host only queues work. A rank then waits where
its training stream does: for another stream's event, as under FSDP, or in a collective that runs on that very stream.
"""

import contextlib
import re
import weakref
import zlib
from types import MethodType
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import unserializable_hook

from slurmflash.progress import REPLICAS, STEPS, Board
from slurmflash.watch.stopwatch import HostClock, Stopwatch

# The methods of a process group that queue a collective, in all supported versions of torch.
_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|send|recv|barrier)")


class DeviceClock(HostClock):
    """Marks are events on the training stream, as the host runs ahead of the device and does not see it wait."""

    def __init__(self, stream: torch.cuda.Stream) -> None:
        self.stream = stream

    def is_trainer(self, thread: int) -> bool:
        """Backward runs on a thread of autograd's."""
        return super().is_trainer(thread) or torch._C._current_graph_task_id() != -1

    def mark(self) -> Any:
        if torch.cuda.is_current_stream_capturing():
            return None
        event = torch.cuda.Event(enable_timing=True)
        event.record(self.stream)
        return event

    def reached(self, mark: Any) -> bool:
        return bool(mark.query())

    def between(self, first: Any, second: Any) -> float:
        try:
            return max(0.0, float(first.elapsed_time(second)) / 1000)
        except RuntimeError:  # a mark on another stream has not been reached
            return 0.0


class TimedMethod:
    """Takes the place of a method of one of torch's C++ classes. A Python subclass still gets the plain method.

    pybind11 would take a wrapper for that subclass's override, and call it again from within itself.
    """

    def __init__(self, kind: type, name: str, stopwatch: Stopwatch) -> None:
        self._kind, self._plain = kind, getattr(kind, name)
        self._timed = stopwatch.timing(self._plain)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._plain
        return MethodType(self._timed if type(instance) is self._kind else self._plain, instance)


class Meter:
    def __init__(self, board: Board) -> None:
        self.stopwatch = Stopwatch(board)
        self._board = board
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        self._work: list[object] = []  # what tells this rank's work from other work

    def module_added(self, parent: torch.nn.Module, name: str, child: object) -> None:
        if isinstance(parent, DistributedDataParallel):
            self._wrappers.add(parent)

    def stepped(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._board.cells[STEPS] or self._wrappers:
            self._survey(optimizer)
        self.stopwatch.stepped(id(optimizer))

    def time_on(self, stream: torch.cuda.Stream) -> None:
        self.stopwatch.clock = DeviceClock(stream)
        wait = type(stream).wait_event  # which `wait_stream` calls too
        timed = self.stopwatch.timing(wait)

        def wait_event(waiter: torch.cuda.Stream, event: Any) -> Any:
            return (timed if waiter == stream else wait)(waiter, event)

        type(stream).wait_event = wait_event  # type: ignore[method-assign,assignment]
        for name in filter(_COLLECTIVE.match, dir(dist.ProcessGroup) if dist.is_available() else ()):
            setattr(dist.ProcessGroup, name, TimedMethod(dist.ProcessGroup, name, self.stopwatch))

    def _survey(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not self._board.cells[STEPS] and parameters and parameters[0].is_cuda:
            self.time_on(torch.cuda.current_stream(parameters[0].device))
        while self._wrappers:
            wrapper = self._wrappers.pop()
            trained = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
            for parameter in trained[:1] + trained[1:][-1:]:  # either may be unused
                parameter.register_hook(unserializable_hook(lambda _: self._in_backward()))
            with contextlib.suppress(AttributeError, KeyError, ValueError):  # it failed to start, or its group ended
                self._work.append(dist.get_process_group_ranks(wrapper.process_group))
        if meshes := {parameter.device_mesh for parameter in parameters if hasattr(parameter, "device_mesh")}:
            self._work += [mesh.mesh.flatten().tolist() for mesh in meshes]
        if self._work:
            described = (sorted(map(str, self._work)), sum(parameter.numel() for parameter in parameters))
            self._board.cells[REPLICAS] = 1 + zlib.crc32(str(described).encode())

    def _in_backward(self) -> None:
        """Autograd runs its callbacks in order, once all gradients are computed. DDP waits in one that it
        queues after this, and a callback that is queued by a callback comes last."""
        if torch.compiler.is_compiling():
            return
        queue = torch.autograd.Variable._execution_engine.queue_callback

        def computed() -> None:
            self.stopwatch.wait(True)
            queue(lambda: self.stopwatch.wait(False))

        queue(computed)


def install(board: Board) -> None:
    meter = Meter(board)
    register_module_module_registration_hook(meter.module_added)
    # Unlike torch.compiler.disable, this does not import the compiler before an optimizer does.
    register_optimizer_step_post_hook(torch._disable_dynamo(lambda optimizer, *_: meter.stepped(optimizer)))
    if dist.is_available():
        dist.Work.wait = TimedMethod(dist.Work, "wait", meter.stopwatch)  # type: ignore[method-assign,assignment]
        if broadcast := getattr(dist, "_broadcast_coalesced", None):  # of DDP's buffers, before each forward pass
            vars(dist)["_broadcast_coalesced"] = torch._disable_dynamo(meter.stopwatch.timing(broadcast))
