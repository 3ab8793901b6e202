"""Carries out the requests of the decision code, against a real store, network and clock."""

import contextlib
import os
import queue
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

from slurmflash.errors import StoreError
from slurmflash.rendezvous.core import Local, Participant
from slurmflash.rendezvous.log import StateLog
from slurmflash.rendezvous.records import MARKS, Mark, Member, Phase, State
from slurmflash.rendezvous.requests import Call, Clock, Notify, Ping, Request, Steps, Try, Warn
from slurmflash.rendezvous.retry import Retrier
from slurmflash.store import Store

T = TypeVar("T")
_PING_S = 0.5
_QUICK_S = 0.002
_PROPOSALS = 20
_PARALLEL, _MOST_IDLE = 16, 4  # threads
_LOOK, _WHO = b"look", b"who?"


class UdpListener:
    """A UDP port for hints. Nothing that arrives on it is believed, except that the sender is alive."""

    def __init__(self, address: str, port: int = 0) -> None:
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.bind((address, port))
        self.port: int = self._socket.getsockname()[1]

    def listen(self, me: Member, notified: Callable[[], None]) -> None:
        def answer() -> None:
            while True:
                with contextlib.suppress(OSError):
                    message, sender = self._socket.recvfrom(512)
                    if message == _LOOK + me.id.encode():
                        notified()
                    elif message.startswith(_WHO):
                        self._socket.sendto(b"1" if message == _WHO + me.id.encode() else b"0", sender)

        threading.Thread(target=answer, name="udp", daemon=True).start()


_idle: list[queue.SimpleQueue[Callable[[], None]]] = []  # the inboxes of threads that have nothing to do
os.register_at_fork(after_in_child=_idle.clear)


def _in_background(work: Callable[[], None]) -> None:
    """Reuses threads, as starting one costs more than a request. A ThreadPoolExecutor's would hold up the exit."""

    def serve(inbox: queue.SimpleQueue[Callable[[], None]]) -> None:
        while True:
            inbox.get()()
            if len(_idle) >= _MOST_IDLE:
                return
            _idle.append(inbox)

    try:
        inbox = _idle.pop()
    except IndexError:
        threading.Thread(target=serve, args=(inbox := queue.SimpleQueue(),), name="rdzv", daemon=True).start()
    inbox.put(work)


class Executor:
    def __init__(self, store: Store, warn: Callable[[str], None]) -> None:
        self._store = store
        self._warn = warn

    def run(self, steps: Steps[T]) -> T:
        try:
            request = next(steps)
            while True:
                try:
                    answer = self._answer(request)
                except StoreError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(answer)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def _answer(self, request: Request) -> Any:
        match request:
            case Clock():
                return time.monotonic()
            case Call(method, key, data):
                return getattr(self._store, method)(key, *([] if data is None else [data]))
            case Try(calls, patience):
                return self._try(calls, patience)
            case Notify(members):
                with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
                    for member in members:
                        with contextlib.suppress(OSError):
                            to = (member.address, member.udp_port)
                            sender.sendto(_LOOK + member.id.encode(), socket.MSG_DONTWAIT, to)
            case Ping(member):
                return ping(member)
            case Warn(text):
                self._warn(text)
        return None

    def _try(self, calls: Sequence[Call], patience: float | None) -> list[Any]:
        """A call that hangs holds up neither later calls nor the exit.

        Switching threads costs more than a quick request. So one thread makes them all, and others join it only if
        it is slow.
        """
        unstarted = deque(enumerate(calls))
        ended: dict[int, Any] = {}
        last_end = time.monotonic()
        all_ended = threading.Event()

        def work() -> None:
            nonlocal last_end
            with contextlib.suppress(IndexError):  # none is left
                while True:
                    index, call = unstarted.popleft()
                    try:
                        ended[index] = self._answer(call)
                    except Exception as error:  # noqa: BLE001 (the caller raises it)
                        ended[index] = error
                    last_end = time.monotonic()
                    if len(ended) == len(calls):
                        all_ended.set()

        _in_background(work)
        if len(calls) > 1 and not all_ended.wait(_QUICK_S):
            for _ in range(min(len(unstarted), _PARALLEL - 1)):
                _in_background(work)
        if patience is None:
            all_ended.wait()
        else:
            while (left := last_end + patience - time.monotonic()) > 0 and not all_ended.wait(left):
                pass
        unstarted.clear()
        results = [ended.get(index, StoreError("no answer in time")) for index in range(len(calls))]
        for result in results:
            if isinstance(result, Exception) and not isinstance(result, StoreError):
                raise result
        return results


def ping(member: Member) -> bool | None:
    """Whether that life of an agent is there; None if nothing answers."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((member.address, member.udp_port))
            probe.send(_WHO + member.id.encode())
            probe.settimeout(_PING_S)
            return probe.recv(1) == b"1"
        except ConnectionRefusedError:
            return False
        except OSError:
            return None


class RendezvousDriver:
    """Runs a participant on a thread of its own, so that a store that hangs holds up nothing else."""

    def __init__(self, participant: Participant, executor: Executor, changed: Callable[[], None]) -> None:
        self.local = Local()
        self.last_round = time.monotonic()
        self._participant = participant
        self._executor = executor
        self._changed = changed
        self._wake = threading.Event()

    def tell(self, local: Local) -> None:
        if local != self.local:
            self.local = local
            self.wake()

    def wake(self) -> None:
        self._wake.set()

    def _news(self) -> tuple[object, ...]:
        participant = self._participant
        return participant.state, participant.verdict, participant.away, participant.all_finished

    def run(self) -> None:
        participant = self._participant
        while not participant.verdict and not (participant.state and participant.state.phase is Phase.CLOSED):
            self._wake.wait(max(0, participant.wake_at - time.monotonic()))
            self._wake.clear()
            before = self._news()
            self._executor.run(participant.round(self.local))
            if not participant.away:
                self.last_round = time.monotonic()
            if before != self._news():
                self._changed()


def impatient(store: Store, patience: float) -> Store:
    """A view of a store for one thread's small requests, which are made again when overdue, as an agent's are.

    It serves the methods that take a key and perhaps data, and only where a request may take effect twice or late.
    """
    executor, retrier = Executor(store, lambda text: None), Retrier(patience)

    def steps(call: Call) -> Steps[Any]:
        return (yield call)

    class View:
        def __getattr__(self, method: str) -> Callable[..., Any]:
            return lambda key, data=None: executor.run(retrier.run(steps(Call(method, key, data))))

    return cast(Store, View())


def newest_state(store: Store) -> State | None:
    return Executor(store, lambda text: None).run(StateLog().look())


def standing_by(store: Store, state: State) -> dict[str, str]:
    """The id and name of each agent that has asked to become a member in this generation. It may have died since."""
    marks = (name.rpartition(".") for name in store.list(f"{MARKS}/{state.generation}"))
    return {agent: agent.rpartition("@")[0] for agent, _, mark in marks if mark == Mark.WAITING}


def propose(store: Store, change: Callable[[State | None], State]) -> State:
    """For commands: appends `change(newest)`, asking again if an agent gets in first."""
    log, executor = StateLog(), Executor(store, lambda text: None)
    for _ in range(_PROPOSALS):
        proposal = change(executor.run(log.look()))
        if recorded := executor.run(log.append(proposal, None)):
            return recorded
    raise StoreError(f"the job's state changed {_PROPOSALS} times in a row under this request; try again")
