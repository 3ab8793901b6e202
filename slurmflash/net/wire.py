"""Messages on a socket: a length, JSON, and for bulk data the raw bytes and their checksum."""

import functools
import hmac
import socket
import struct
from typing import Any, Generic, TypeVar, get_args

import msgspec
import xxhash

_LENGTH = struct.Struct("<I")
LONGEST = 1 << 28
_CHUNK = 4 << 20
NONCE = 32
MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)  # what decoding raises
R = TypeVar("R")


class Request(msgspec.Struct, Generic[R], frozen=True, tag=True):
    """A message to another process. `class Double(Request[int])` declares one that is answered with an `int`."""


class Oversized(ConnectionError):
    """The message is not read, so its connection is of no more use."""


@functools.cache
def reply_type(kind: Any) -> Any:
    return get_args(kind.__orig_bases__[0])[0]


@functools.cache
def decoder(kind: Any) -> msgspec.json.Decoder[Any]:
    """Making one takes longer than a small message does."""
    return msgspec.json.Decoder(kind)


def send(connection: socket.socket, message: Any) -> None:
    data = msgspec.json.encode(message)
    connection.sendall(_LENGTH.pack(len(data)) + data)


def receive(connection: socket.socket, kind: Any) -> Any:
    (length,) = _LENGTH.unpack(receive_exactly(connection, _LENGTH.size))
    if length > LONGEST:
        raise Oversized(f"it has {length} bytes, and the limit is {LONGEST}")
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
