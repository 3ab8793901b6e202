"""Runs the coordinator's procedures side by side without threads, I/O or a clock.

A procedure, such as a persist, is a generator. It yields what it waits for: the answers to some requests, or a
condition. Between two yields nothing else runs, so there are no locks. The scheduler turns requests into `Send`
actions, and an answer that has not come by its deadline into an error like any other.
"""

import itertools
import math
from collections.abc import Callable, Collection, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from slurmflash.errors import PeerError, SlurmflashError, StoreError, Superseded
from slurmflash.net.wire import R, Request
from slurmflash.snapshot.coordinator.messages import (
    QUICK_S,
    CommitPersist,
    DownloadFiles,
    StorageRequest,
    WriteFiles,
)
from slurmflash.snapshot.format.model import Peer, World

T = TypeVar("T")
SPARE_S = 10  # for the answer of a node without workers, which may be gone without the job's noticing
Errors = dict[Peer, SlurmflashError]


class Send(NamedTuple):
    """Action: deliver the request, and give the coordinator an `Answered` with this id."""

    id: int
    node: Peer
    request: Request[Any]
    deadline: float


class Respond(NamedTuple):
    """Action: answer whoever asked with this token. The result may be an error."""

    token: Any
    result: Any


class Announce(NamedTuple):
    """Action: record an event."""

    kind: str
    text: str
    fields: dict[str, Any]


class Until(NamedTuple):
    """Yielded to wait for a condition. The yield gives whether it came true in time."""

    condition: Callable[[], object]
    seconds: float = math.inf  # only a loop that waits for work does so without a limit


Action = Send | Respond | Announce
Task = Generator[Until | list[Send], Any, T]


@dataclass(eq=False)
class _Suspended:
    task: Task[Any]
    owner: object
    token: object
    deadline: float = -math.inf
    since: float = 0
    condition: Callable[[], object] | None = None
    sends: dict[int, Send] = field(default_factory=dict)  # that await their answers
    results: dict[int, Any] | None = None


class Scheduler:
    def __init__(self, name: str) -> None:
        self.now = 0.0
        self.world = World(generation=-1, nodes=())
        self.silent: set[str] = set()  # nodes of this world, without workers, that have failed to answer
        self.here = Peer(name=name, address="", port=0)
        self.numbers = itertools.count(1)
        self.actions: list[Action] = []
        self._suspended: list[_Suspended] = []
        self._by_send: dict[int, _Suspended] = {}

    @property
    def deadline(self) -> float:
        return min([suspended.deadline for suspended in self._suspended], default=math.inf)

    def spawn(self, task: Task[Any], owner: object = None, token: object = None) -> None:
        """Its result, or its error, is the response to `token`."""
        self._suspended.append(_Suspended(task, owner, token))

    def cancel(self, owner: object, why: str) -> None:
        for suspended in [suspended for suspended in self._suspended if suspended.owner is owner]:
            suspended.task.close()
            self._end(suspended, Superseded(why))

    def enter(self, world: World) -> None:
        """Ends the waits for nodes that are no longer there."""
        self.world, self.silent = world, set()
        present = {node.process for node in world.nodes}
        for number, suspended in list(self._by_send.items()):
            if (node := suspended.sends[number].node).name != self.here.name and node.process not in present:
                self.answer(number, PeerError(f"{node.name} has left the job"))

    def answer(self, number: int, result: Any) -> None:
        """One that comes late, or twice, is ignored."""
        if (suspended := self._by_send.pop(number, None)) and suspended.results is not None:
            del suspended.sends[number]
            suspended.results[number] = result

    def run(self) -> None:
        """Resumes tasks until all are waiting."""
        resumed = True
        while resumed:
            resumed = False
            for suspended in self._suspended.copy():
                if suspended.condition:
                    if (met := bool(suspended.condition())) or self.now >= suspended.deadline:
                        resumed |= self._resume(suspended, met)
                    continue
                if suspended.sends and self.now >= suspended.deadline:
                    self._expire(suspended)
                if not suspended.sends:
                    resumed |= self._resume(suspended, suspended.results)

    def emit(self, kind: str, text: str = "", /, **fields: Any) -> None:
        self.actions.append(Announce(kind, text, fields))

    def call(self, requests: Mapping[Peer, Request[R]], seconds: float) -> Task[tuple[dict[Peer, R], Errors]]:
        """Sends each node its request, all at once."""
        return self._gather([self._send(node, request, seconds) for node, request in requests.items()])

    def ask(self, nodes: Collection[Peer], request: Request[R]) -> Task[tuple[dict[Peer, R], Errors]]:
        """Sends all a request that touches no storage, and notes which spares are `silent`."""
        sends = [self._send(node, request, QUICK_S if node.ranks else SPARE_S) for node in nodes]
        answers, errors = yield from self._gather(sends)
        if self.silent or errors:
            self.silent -= {node.name for node in answers}
            self.silent |= {node.name for node in errors if not node.ranks and node in self.world.nodes}
        return answers, errors

    def answering(self) -> list[Peer]:
        return [node for node in self.world.nodes if node.name not in self.silent]

    def storage(self, request: StorageRequest[R], deadline: float = math.inf) -> Task[R]:
        """Waits for `ckpt.timeout` at most, and raises the request's error."""
        seconds = min(request.settings.timeout, max(deadline - self.now, 1))
        answers, errors = yield from self.call({self.here: request}, seconds)
        if errors:
            raise errors[self.here]
        return answers[self.here]

    def post(self, request: StorageRequest[None]) -> None:
        """For a request whose outcome does not matter."""
        self.actions.append(self._send(self.here, request, request.settings.timeout))

    def _send(self, node: Peer, request: Request[Any], seconds: float) -> Send:
        return Send(next(self.numbers), node, request, self.now + seconds)

    def _gather(self, sends: list[Send]) -> Task[tuple[dict[Peer, Any], Errors]]:
        results = yield sends
        answers, errors = {}, {}
        for send in sends:
            if isinstance(result := results[send.id], SlurmflashError):
                errors[send.node] = result
            else:
                answers[send.node] = result
        return answers, errors

    def _expire(self, suspended: _Suspended) -> None:
        for send in [send for send in suspended.sends.values() if self.now >= send.deadline]:
            self.answer(send.id, _overdue(send, send.deadline - suspended.since))
        suspended.deadline = min([send.deadline for send in suspended.sends.values()], default=math.inf)

    def _resume(self, suspended: _Suspended, value: Any) -> bool:
        if suspended not in self._suspended:  # another task has just cancelled it
            return False
        try:
            wait = suspended.task.send(value)
        except StopIteration as stop:
            self._end(suspended, stop.value)
        except SlurmflashError as error:
            self._end(suspended, error)
        else:
            if isinstance(wait, Until):
                suspended.condition, suspended.deadline = wait.condition, self.now + wait.seconds
            else:
                suspended.condition, suspended.since, suspended.results = None, self.now, {}
                suspended.sends = {send.id: send for send in wait}
                suspended.deadline = min([send.deadline for send in wait], default=self.now)
                self._by_send |= dict.fromkeys(suspended.sends, suspended)
                self.actions += wait
        return True

    def _end(self, suspended: _Suspended, result: Any) -> None:
        self._suspended.remove(suspended)
        for number in suspended.sends:
            del self._by_send[number]
        suspended.sends, suspended.condition = {}, None
        if suspended.token is not None:
            self.actions.append(Respond(suspended.token, result))


def _overdue(send: Send, seconds: float) -> SlurmflashError:
    within = f"within {round(seconds, 1):g} s"
    match send.request:
        case CommitPersist(settings, folder):
            what = f"the commit of {settings.dir}/{folder}"
        case StorageRequest(settings):
            what = f"a request to {settings.dir}"
        case WriteFiles(url):
            what = f"writing to {url}"
        case DownloadFiles(url):
            what = f"reading from {url} on {send.node.name}"
        case request:
            return PeerError(f"node {send.node.name} did not answer `{type(request).__name__}` {within}")
    return StoreError(f"{what} did not end {within} (ckpt.timeout)")
