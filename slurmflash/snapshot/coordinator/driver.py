"""Does the coordinator's I/O. One thread feeds it inputs and the time; its requests are carried out on others."""

import contextlib
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from slurmflash.errors import SlurmflashError
from slurmflash.events import Emit
from slurmflash.net.wire import R, Request
from slurmflash.snapshot.coordinator.core import Answered, Asked, Coordinator, Input
from slurmflash.snapshot.coordinator.messages import Hold
from slurmflash.snapshot.coordinator.tasks import Respond, Send
from slurmflash.snapshot.format.model import Peer

_LONGEST_SLEEP_S = 3600
_GRACE_S = 1  # a socket outlasts its request's deadline, so that it is the coordinator that names the cause


class CoordinatorDriver:
    def __init__(self, name: str, call: Callable[[Peer, Request[Any], float], Any], emit: Emit) -> None:
        self._name = name
        self._call = call
        self._emit = emit
        self._inputs: queue.SimpleQueue[Input] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(4096, "peers")  # they start only when needed
        threading.Thread(target=self._run, name="coordinator", daemon=True).start()

    def post(self, message: Input) -> None:
        self._inputs.put(message)

    def ask(self, request: Request[R]) -> R:
        """Needs no timeout: the coordinator answers once the deadlines of its own requests have passed."""
        answer: Future[R] = Future()
        self.post(Asked(answer, request))
        return answer.result()

    def _run(self) -> None:
        core = Coordinator(self._name, lambda: secrets.token_hex(4))
        while True:
            message = None
            with contextlib.suppress(queue.Empty):
                message = self._inputs.get(timeout=min(max(core.deadline - time.monotonic(), 0), _LONGEST_SLEEP_S))
            for action in core.step(message, time.monotonic()):
                if isinstance(action, Send):
                    self._start(action)
                elif isinstance(action, Respond):
                    answer, result = action
                    (answer.set_exception if isinstance(result, SlurmflashError) else answer.set_result)(result)
                else:
                    self._emit(action.kind, action.text, **action.fields)

    def _start(self, send: Send) -> None:
        if send.node.name != self._name:
            with contextlib.suppress(RuntimeError):  # the interpreter is shutting down
                self._threads.submit(self._send, send)
        elif isinstance(send.request, Hold):  # twice for each save, and it waits for nothing
            self._send(send)
        else:  # a call to storage that hangs cannot be interrupted, so its thread is left behind
            threading.Thread(target=self._send, args=(send,), name="request", daemon=True).start()

    def _send(self, send: Send) -> None:
        try:
            result = self._call(send.node, send.request, max(send.deadline - time.monotonic(), 0) + _GRACE_S)
        except SlurmflashError as error:
            result = error
        self.post(Answered(send.id, result))
