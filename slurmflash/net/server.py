"""Answers typed requests, with a thread for each connection."""

import contextlib
import errno
import hmac
import operator
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, TypeVar, get_args, get_type_hints

from slurmflash.errors import SlurmflashError
from slurmflash.net import wire
from slurmflash.net.wire import Request
from slurmflash.store.records import printable

F = TypeVar("F", bound=Callable[..., Any])
_HANDSHAKE_S = 10
_SHORTAGE_S = 0.05


def remote(method: F) -> F:
    """Marks the method of a `Service` that answers the types of request with which its argument is annotated."""
    hint = next(iter(get_type_hints(method).values()))
    method.answers = get_args(hint) or (hint,)  # type: ignore[attr-defined]
    return method


@dataclass
class Bulk:
    """A reply of raw bytes, which stay valid while the context is open."""

    data: contextlib.AbstractContextManager[memoryview]


class Service:
    """What one connection talks to."""

    def handle(self, request: Request[Any]) -> Any:
        """Whatever goes wrong is raised as a SlurmflashError: it is the caller's to report, and the node carries on."""
        try:
            return self._methods()[type(request)](self, request)
        except SlurmflashError:
            raise
        except OSError as error:
            raise SlurmflashError(str(error)) from None
        except Exception:  # noqa: BLE001
            raise SlurmflashError(f"`{type(request).__name__}` failed:\n{traceback.format_exc()}") from None

    @classmethod
    @cache
    def _methods(cls) -> dict[type, Callable[..., Any]]:
        methods = [getattr(cls, name) for name in dir(cls)]
        return {request: method for method in methods for request in getattr(method, "answers", ())}

    def dropped(self, why: str) -> None:
        """A message was malformed or too long, and has not been acted on."""

    def disconnected(self) -> None:
        """The caller has hung up, or died."""


class RequestServer:
    """With `token`, callers must prove that they hold it. Without, the socket must be private."""

    def __init__(
        self, listener: socket.socket, service: Callable[[], Service], token: Callable[[], str] | None = None
    ) -> None:
        self._listener = listener
        self._service = service
        self._token = token
        threading.Thread(target=self._accept, name="accept", daemon=True).start()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
            except OSError as error:
                if error.errno in (errno.EBADF, errno.EINVAL):  # it was closed
                    return
                time.sleep(_SHORTAGE_S)  # as of descriptors, which passes
                continue
            threading.Thread(target=self._serve, args=(connection,), name="serve", daemon=True).start()

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            if self._token and not _admit(connection, self._token()):
                return
            service = self._service()
            known = reduce(operator.or_, service._methods())
            try:
                while True:
                    try:
                        _answer(connection, service, wire.receive(connection, known))
                    except wire.MALFORMED as error:
                        service.dropped(why := printable(f"{error}; do all nodes run the same slurmflash?"))
                        wire.send(connection, (SlurmflashError.__name__, f"the request was dropped: {why}"))
            except wire.Oversized as error:
                service.dropped(str(error))
            finally:
                service.disconnected()


def _admit(connection: socket.socket, token: str) -> bool:
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Keep-alives free the thread of a caller that lost power.
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 120_000)
    connection.settimeout(_HANDSHAKE_S)
    connection.sendall(nonce := secrets.token_bytes(wire.NONCE))
    answer = wire.receive_exactly(connection, 2 * wire.NONCE)
    if not token or not hmac.compare_digest(answer[: wire.NONCE], wire.proof(token, b"caller", nonce)):
        return False
    connection.sendall(wire.proof(token, b"server", answer[wire.NONCE :]))
    connection.settimeout(None)
    return True


def _answer(connection: socket.socket, service: Service, request: Request[Any]) -> None:
    with contextlib.ExitStack() as stack:
        try:
            result = service.handle(request)
            data = stack.enter_context(result.data) if isinstance(result, Bulk) else None
        except (SlurmflashError, OSError, ValueError) as error:
            wire.send(connection, (type(error).__name__, printable(str(error))))
            return
        wire.send(connection, ("", result if data is None else None))
        if data is not None:
            wire.send_bulk(connection, data)
