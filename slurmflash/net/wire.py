"""Messages on a socket: a length, JSON, and for bulk data the raw bytes and their checksum."""

import functools
import hmac
import socket
import struct
from typing import Any

import msgspec
import xxhash

_LENGTH = struct.Struct("<I")
_LONGEST = 1 << 30
_CHUNK = 4 << 20
NONCE = 32


@functools.cache
def decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Making one takes longer than a small message does."""
    return msgspec.json.Decoder(kind)


def send(connection: socket.socket, message: Any) -> None:
    data = msgspec.json.encode(message)
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive(connection: socket.socket, kind: Any) -> Any:
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length > _LONGEST:
        raise ConnectionError(f"a message of {length} bytes is over the limit of {_LONGEST}")
    return decoder(kind).decode(receive_exactly(connection, length))


def receive_exactly(connection: socket.socket, length: int) -> bytearray:
    data = bytearray(length)
    _fill(connection, memoryview(data))
    return data


def send_bulk(connection: socket.socket, data: memoryview) -> None:
    for start in range(0, len(data), _CHUNK):  # the socket's timeout then bounds a stall, not the whole
        connection.sendall(data[start : start + _CHUNK])
    connection.sendall(xxhash.xxh3_64_digest(data))


def receive_bulk(connection: socket.socket, target: memoryview) -> None:
    _fill(connection, target)
    if receive_exactly(connection, 8) != xxhash.xxh3_64_digest(target):
        raise ConnectionError("the data changed on the way (checksum mismatch)")


def proof(token: str, role: bytes, nonce: bytes | bytearray) -> bytes:
    """Shows that we hold the token without sending it."""
    return hmac.digest(token.encode(), role + nonce, "sha256")


def _fill(connection: socket.socket, target: memoryview) -> None:
    done = 0
    while done < len(target):
        if not (count := connection.recv_into(target[done:])):
            raise ConnectionError("the connection was closed")
        done += count
