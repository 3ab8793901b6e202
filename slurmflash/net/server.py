"""Answers calls, with a thread for each connection."""

import contextlib
import errno
import hmac
import secrets
import socket
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar, get_type_hints

import msgspec

from slurmflash.errors import SlurmflashError
from slurmflash.net import wire
from slurmflash.store.records import printable

F = TypeVar("F", bound=Callable[..., Any])
_HANDSHAKE_S = 10
_SHORTAGE_S = 0.05
_CALL = tuple[str, dict[str, msgspec.Raw]]


def remote(method: F) -> F:
    """Marks a method that may be called over a socket. Its arguments are checked against its hints."""
    method.remote = True  # type: ignore[attr-defined]
    return method


@dataclass
class Bulk:
    """A reply of raw bytes, which stay valid while the context is open."""

    data: contextlib.AbstractContextManager[memoryview]


class Service:
    """What one connection talks to."""

    def disconnected(self) -> None:
        """The caller has hung up, or died."""


class Server:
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
        with connection, contextlib.suppress(OSError, msgspec.DecodeError):
            if self._token and not _admit(connection, self._token()):
                return
            service = self._service()
            try:
                while True:
                    name, arguments = wire.receive(connection, _CALL)
                    _answer(connection, service, name, arguments)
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


@cache
def _decoders(method: Callable[..., Any]) -> dict[str, msgspec.json.Decoder[Any]]:
    return {name: wire.decoder(kind) for name, kind in get_type_hints(method).items() if name != "return"}


def _answer(connection: socket.socket, service: Service, name: str, raw: dict[str, msgspec.Raw]) -> None:
    with contextlib.ExitStack() as stack:
        try:
            method = getattr(type(service), name, None)
            if method is None or not hasattr(method, "remote"):
                raise SlurmflashError(f"unknown call {name!r}; do all nodes run the same slurmflash?")
            decoders = _decoders(method)
            result = method(service, **{key: decoders[key].decode(raw[key]) for key in raw})
            data = stack.enter_context(result.data) if isinstance(result, Bulk) else None
        except (SlurmflashError, OSError) as error:
            wire.send(connection, (type(error).__name__, printable(str(error))))
            return
        except Exception:  # noqa: BLE001 (a fault in one call is its caller's to report; the node carries on)
            wire.send(connection, ("SlurmflashError", printable(f"`{name}` failed:\n{traceback.format_exc()}")))
            return
        wire.send(connection, ("", result if data is None else None))
        if data is not None:
            wire.send_bulk(connection, data)
