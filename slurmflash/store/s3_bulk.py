"""The requests to S3 that carry large parts, on the calling thread.

s3fs moves all bytes through one event loop, in small pieces that it copies several times. Blocking sockets take half
the CPU, and send a part straight from its slot.
"""

from http.client import HTTPResponse
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError
from s3fs.errors import translate_boto_error

from slurmflash.store.seekable import Seekable

_IN_CACHE = 512 << 10


class BulkClient:
    def __init__(self, options: dict[str, Any], beside: botocore.session.Session | None) -> None:
        session = botocore.session.Session()
        if beside:  # it has parsed the description of S3 already, which takes longer than all the rest
            session.register_component("data_loader", beside.get_component("data_loader"))
        self._client = session.create_client("s3", config=Config(**options))

    def call(self, method: str, into: memoryview | None = None, **arguments: Any) -> Any:
        """Raises what s3fs would. `get_object` returns the bytes, or the part of `into` that has them."""
        if "Body" in arguments:
            arguments["Body"] = _Part(memoryview(arguments["Body"]))
        try:
            reply = getattr(self._client, method)(**arguments)
        except ClientError as error:
            raise translate_boto_error(error) from error
        if method != "get_object":
            return reply
        try:
            return reply["Body"].read() if into is None else _receive(reply["Body"], into)
        finally:
            reply["Body"].close()


def _receive(body: Any, target: memoryview) -> memoryview:
    """Into the slot itself where it can be done, as botocore and urllib3 offer only to copy it there."""
    stream: Any = getattr(body, "_raw_stream", None)
    response = getattr(stream, "_fp", None)
    if not (isinstance(response, HTTPResponse) and response.length and response.length <= len(target)):
        return _copy(body, target)
    target = target[: response.length]
    if (count := response.readinto(target)) < len(target):
        raise ConnectionError(f"the reply ended after {count} of {len(target)} bytes")
    stream.release_conn()
    return target


def _copy(body: Any, target: memoryview) -> memoryview:
    done = 0
    while data := body.read(_IN_CACHE):  # to its end, where botocore checks the length
        data = data[: len(target) - done]
        target[done : (done := done + len(data))] = data
    return target[:done]


class _Part(Seekable):
    """A file whose reads are views, not copies."""

    def __init__(self, view: memoryview) -> None:
        super().__init__(len(view))
        self._view = view

    def read(self, size: int = -1) -> memoryview:
        block = self._view[self.at :][: None if size < 0 else size]
        self.at += len(block)
        return block
