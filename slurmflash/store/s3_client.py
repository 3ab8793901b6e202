"""Single requests to S3, with credentials that are read again when the server refuses them.

The retries of s3fs and botocore are off, because the layers would multiply.
"""

import threading
import time
from typing import Any

import fsspec.config
import s3fs
from botocore import exceptions
from fsspec.asyn import sync

from slurmflash.store.s3_bulk import BulkClient

_RENEWED_AT_MOST_EVERY_S = 1
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# The reply to a HEAD request has no body, so its status stands in for the code.
_BAD_KEYS = ("InvalidAccessKeyId", "InvalidToken", "InvalidTokenId", "SignatureDoesNotMatch", "400", "403")
_NO_KEYS = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ConfigParseError)


class S3Client:
    """botocore reads a credentials file once for each session, so new credentials take a new session."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._session = _Session(timeout)
        self._lock = threading.Lock()
        self._renewed = -float("inf")
        self._has_worked = False

    def connect(self) -> None:
        self._session.connect()

    def call(self, method: str, bulk: bool, into: memoryview | None, **arguments: Any) -> Any:
        """Raises what s3fs would. With `bulk`, `get_object` may return the part of `into` that has the bytes."""
        session = self._session
        try:
            return self._call(session, method, bulk, into, arguments)
        except (OSError, exceptions.BotoCoreError) as error:
            refused = _about_credentials(error) or code_of(error) == "AccessDenied"
            if not refused or not self._renew(session):
                raise
        return self._call(self._session, method, bulk, into, arguments)

    def awaits_credentials(self, error: BaseException) -> bool:
        """Whether this may be the gap between the end of the old credentials and the arrival of new ones."""
        return code_of(error) in _EXPIRED or (self._has_worked and _about_credentials(error))

    def _call(self, session: "_Session", *request: Any) -> Any:
        try:
            reply = session.call(*request)
        except FileNotFoundError:
            self._has_worked = True
            raise
        self._has_worked = True
        return reply

    def _renew(self, refused: "_Session") -> bool:
        with self._lock:
            if self._session is refused and time.monotonic() - self._renewed > _RENEWED_AT_MOST_EVERY_S:
                self._session, self._renewed = _Session(self._timeout), time.monotonic()
            return self._session is not refused


class _Session:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._options = {
            "retries": {"total_max_attempts": 1},
            "connect_timeout": min(timeout, 10),
            "read_timeout": timeout,
            "max_pool_connections": 32,
            # Checkpoint files carry their own checksums; hashing them twice more halves the rate.
            "request_checksum_calculation": "when_required",
            "response_checksum_validation": "when_required",
            "s3": {"payload_signing_enabled": False},
        }
        self._fs = s3fs.S3FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=self._options)
        self._fs.retries = 1
        self._bulk: BulkClient | None = None
        self._making = threading.Lock()

    def connect(self) -> None:
        self._fs.connect(timeout=self._timeout)

    def call(self, method: str, bulk: bool, into: memoryview | None, arguments: dict[str, Any]) -> Any:
        if bulk and not fsspec.config.conf.get("s3"):  # an endpoint or keys from there are known only to s3fs
            with self._making:
                self._bulk = self._bulk or BulkClient(self._options, self._fs.session)
            return self._bulk.call(method, into, **arguments)
        if "Body" in arguments:
            arguments = {**arguments, "Body": bytes(arguments["Body"])}
        # botocore's timeouts do not cover a server that stops reading what we send.
        reply = self._fs.call_s3(method, timeout=2 * self._timeout, **arguments)
        return sync(self._fs.loop, _read, reply["Body"], timeout=2 * self._timeout) if method == "get_object" else reply


async def _read(body: Any) -> Any:
    try:
        return await body.read()
    finally:
        body.close()


def code_of(error: BaseException) -> str:
    """The server's name for an error."""
    return str(_response(error).get("Error", {}).get("Code", ""))


def status_of(error: BaseException) -> int:
    """The HTTP status of an error, or 0."""
    return int(_response(error).get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def _response(error: BaseException) -> dict[str, Any]:
    response = getattr(error.__cause__ or error, "response", None)  # s3fs keeps it only in the cause
    return response if isinstance(response, dict) else {}


def _about_credentials(error: BaseException) -> bool:
    return code_of(error) in _EXPIRED + _BAD_KEYS or isinstance(error, _NO_KEYS)
