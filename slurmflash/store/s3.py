"""A store on S3.

It makes single requests and avoids s3fs's file objects, which publish a partial object when an exception
passes through them. What a server lacks, it learns from the first refusal and does another way.
"""

import contextlib
import errno
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import aiohttp
import tenacity
import urllib3
from botocore import exceptions

from slurmflash.errors import SlurmflashError, StoreDenied
from slurmflash.store.base import FOLDER, NoCreateOnce, Store
from slurmflash.store.pipeline import Ready, in_pieces, pipelined
from slurmflash.store.s3_client import S3Client, code_of, status_of

T = TypeVar("T")
U = TypeVar("U")
_PART = 16 << 20
_COPIED_PART = 256 << 20
_PIECE = 32 << 20
_BULK_FROM = 1 << 20
_MOST_PARTS = 10_000
_PARALLEL = 4
_STREAMS = 8  # of downloads, which need no memory of their own
# Stands beside an object during its upload. Else a dead writer's upload could not be found: its folder might
# not show in a listing, and MinIO lists uploads only by their whole key.
_UPLOADING = ".slurmflash-uploading"
_LARGEST_COPY = 5 << 30  # in one request
_CONFLICT_TRIES = 6
_FINAL = (exceptions.NoCredentialsError, exceptions.PartialCredentialsError, exceptions.ParamValidationError)
_UNSUPPORTED = ("NotImplemented", "InvalidArgument", "InvalidRequest", "MethodNotAllowed")


class S3Store(Store):
    faults = (
        OSError,
        exceptions.BotoCoreError,
        exceptions.ClientError,
        aiohttp.ClientError,
        urllib3.exceptions.HTTPError,
    )

    def __init__(self, root: str, retry_for: float, request_timeout: float) -> None:
        super().__init__(root, retry_for)
        self._bucket, _, prefix = root.removeprefix("s3://").partition("/")
        self._prefix = prefix + "/" if prefix else ""
        self._client = S3Client(request_timeout)
        self._lacks: set[str] = set()
        self._parts = ThreadPoolExecutor(_PARALLEL, "s3")  # shared by all files, which bounds the memory
        self._pieces = ThreadPoolExecutor(_STREAMS, "s3-get")

    def start(self) -> None:
        with contextlib.suppress(*self.faults, ValueError):  # the first request meets the same fault, and reports it
            self._client.connect()

    def ensure(self, *, parents: bool = True) -> None:
        """S3 has no folders, and making a bucket is the user's decision."""

    def put_from(self, key: str, size: int, chunks: Callable[[int], Iterable[bytes | memoryview]]) -> None:
        if size <= _PART:
            whole = b"".join(chunks(_PART))
            self._retried("write", key, lambda: self._call("put_object", key, Body=whole))
            return

        def send(part: dict[str, Any], chunk: bytes | memoryview) -> Any:
            return self._call("upload_part", key, bulk=True, Body=chunk, **part)

        self._in_parts(key, size, chunks(max(_PART, -(-size // _MOST_PARTS))), send)

    def link(self, source: str, key: str, size: int) -> bool:
        origin: dict[str, Any] = {"CopySource": {"Bucket": self._bucket, "Key": self._prefix + source}}
        length = max(_COPIED_PART, -(-size // _MOST_PARTS))

        def send(part: dict[str, Any], start: int) -> Any:
            span = f"bytes={start}-{min(start + length, size) - 1}"
            return self._call("upload_part_copy", key, CopySourceRange=span, **origin, **part)["CopyPartResult"]

        def in_parts() -> None:
            self._in_parts(key, size, range(0, size, length), send)

        def whole() -> None:
            self._retried("write", key, lambda: self._call("copy_object", key, **origin))

        if size > length and self._supported("part copies", in_parts):
            return True
        return size <= _LARGEST_COPY and self._supported("copies", whole)

    def _supported(self, feature: str, use: Callable[[], None]) -> bool:
        """Uses a feature that some servers lack. False if this is one of them."""
        if feature not in self._lacks:
            try:
                use()
            except StoreDenied as error:
                if not _unsupported(error.__cause__ or error):
                    raise
                self._lacks.add(feature)
        return feature not in self._lacks

    def keeps_deleted(self) -> bool:
        def ask(method: str) -> Any:
            with contextlib.suppress(StoreDenied):  # few users may ask, and not every server answers
                return self._retried("examine", "", lambda: self._call(method, None))
            return {}

        def frees(rule: dict[str, Any]) -> bool:
            chosen = rule.get("Filter", rule)
            prefix = chosen.get("And", chosen).get("Prefix", "")
            expires = rule["Status"] == "Enabled" and "NoncurrentVersionExpiration" in rule
            return expires and self._prefix.startswith(prefix)

        if ask("get_bucket_versioning").get("Status") != "Enabled":
            return False
        return not any(map(frees, ask("get_bucket_lifecycle_configuration").get("Rules", [])))

    def _in_parts(self, key: str, size: int, tasks: Iterable[U], request: Callable[[dict[str, Any], U], Any]) -> None:
        self.put(key + _UPLOADING, b"")
        tries = 0

        def begin() -> str:
            nonlocal tries
            tries += 1
            return str(self._call("create_multipart_upload", key)["UploadId"])

        upload = self._retried("write", key, begin)

        def send(numbered: tuple[int, U]) -> dict[str, Any]:
            part = {"PartNumber": numbered[0]}
            reply = self._retried("write", key, lambda: request({**part, "UploadId": upload}, numbered[1]))
            return {**part, "ETag": reply["ETag"]}

        def complete() -> None:
            try:
                self._call("complete_multipart_upload", key, UploadId=upload, MultipartUpload={"Parts": parts})
            except OSError as error:  # after a lost reply, the upload is gone and the object is there
                if code_of(error) != "NoSuchUpload" or self._size(key) != size:
                    raise

        try:
            parts = self._each(send, enumerate(tasks, 1))
            self._retried("write", key, complete)
        except SlurmflashError:
            with contextlib.suppress(*self.faults):  # discard_folder gets another chance at it
                self._call("abort_multipart_upload", key, UploadId=upload)
                if tries == 1:
                    self._call("delete_object", key + _UPLOADING)
            raise
        if tries > 1:  # a request whose reply was lost has begun an upload too
            self._abort_uploads(key)
        self.delete(key + _UPLOADING)

    def modified(self, key: str) -> float | None:
        def request() -> float | None:
            try:
                return float(self._call("head_object", key)["LastModified"].timestamp())
            except FileNotFoundError:
                return None

        return self._retried("read", key, request)

    def _create(self, key: str, data: bytes, private: bool) -> bool:
        won = False

        # AWS answers 409 while another conditional write is in flight. That is no fault, so `retry_for` has no say.
        @tenacity.retry(
            retry=tenacity.retry_if_exception(lambda error: status_of(error) == 409),
            wait=tenacity.wait_random_exponential(multiplier=0.02),
            stop=tenacity.stop_after_attempt(_CONFLICT_TRIES),
            reraise=True,
        )
        def request() -> None:
            nonlocal won
            try:
                self._call("put_object", key, Body=data, IfNoneMatch="*")
                won = True
            except OSError as error:
                if status_of(error) != 412:
                    raise
                won = self._get(key) == data  # a request that was sent twice loses to itself

        if not self._supported("conditional writes", lambda: self._retried("write", key, request)):
            raise NoCreateOnce("has no conditional writes")
        return won

    def get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        return self._retried("read", key, lambda: self._get(key, start, length))

    def size(self, key: str) -> int | None:
        return self._retried("read", key, lambda: self._size(key))

    def fill(self, key: str, target: memoryview, ready: Ready = None) -> Generator[memoryview, None, None]:
        def receive(start: int, piece: memoryview) -> memoryview:
            return self._retried("read", key, lambda: self._get_into(key, start, piece))

        return in_pieces(self._pieces, receive, target, ready, _PIECE, _STREAMS)

    def list(self, folder: str = "", *, sizes: bool = False) -> dict[str, int]:
        return {name: size for name, size in sorted(self._list(folder).items()) if not name.endswith(_UPLOADING)}

    def _list(self, folder: str) -> dict[str, int]:
        prefix = f"{self._prefix}{folder}/" if folder else self._prefix
        found: dict[str, int] = {}
        query: dict[str, Any] = {"Prefix": prefix, "Delimiter": "/"}
        while True:
            page = self._retried("list", folder, lambda: self._call("list_objects_v2", None, **query))
            found |= {item["Prefix"][len(prefix) : -1]: FOLDER for item in page.get("CommonPrefixes", [])}
            found |= {item["Key"][len(prefix) :]: item["Size"] for item in page.get("Contents", [])}
            if not page.get("IsTruncated"):
                return {name: size for name, size in found.items() if name}
            query["ContinuationToken"] = page["NextContinuationToken"]

    def delete(self, key: str) -> None:
        self._retried("delete", key, lambda: self._call("delete_object", key))

    def discard_folder(self, folder: str) -> None:
        for name in self._list(folder):
            if name.endswith(_UPLOADING):
                self._abort_uploads(f"{folder}/{name.removesuffix(_UPLOADING)}")
                self.delete(f"{folder}/{name}")

    def _abort_uploads(self, key: str) -> None:
        def abort(prefix: str) -> None:
            for upload in self._call("list_multipart_uploads", None, Prefix=prefix).get("Uploads", []):
                if upload["Key"] == whole:
                    with contextlib.suppress(FileNotFoundError):
                        self._call("abort_multipart_upload", key, UploadId=upload["UploadId"])

        def under(prefix: str) -> None:
            self._retried("abort the upload of", key, lambda: abort(prefix))

        whole = self._prefix + key
        # Listing uploads takes a permission that many users lack; a lifecycle rule does the same job.
        with contextlib.suppress(StoreDenied):
            if not self._supported("uploads by key", lambda: under(whole)):  # directory buckets take only folders
                under(whole[: whole.rfind("/") + 1])

    def _each(self, work: Callable[[U], T], tasks: Iterable[U]) -> tuple[T, ...]:
        return tuple(pipelined(self._parts, work, tasks, _PARALLEL))

    def _call(
        self, method: str, key: str | None, *, bulk: bool = False, into: memoryview | None = None, **arguments: Any
    ) -> Any:
        if key is not None:
            arguments["Key"] = self._prefix + key
        try:
            return self._client.call(method, bulk, into, Bucket=self._bucket, **arguments)
        except FileNotFoundError as error:
            if code_of(error) == "NoSuchBucket":
                raise OSError(errno.ENOTDIR, f"there is no bucket {self._bucket!r}") from error
            raise
        except ValueError as error:
            if str(error).startswith("Invalid endpoint"):
                raise PermissionError(errno.EACCES, f"{error}; it must begin with http:// or https://") from error
            raise

    def _get(self, key: str, start: int = 0, length: int | None = None) -> bytes | None:
        data = self._receive(key, start, length)
        return None if data is None else bytes(data)[:length]

    def _get_into(self, key: str, start: int, target: memoryview) -> memoryview:
        data = self._receive(key, start, len(target), target) or b""
        if isinstance(data, bytes):  # it came by s3fs
            target[: len(data)] = data[: len(target)]
        return target[: len(data)]

    def _receive(self, key: str, start: int, length: int | None, into: memoryview | None = None) -> Any:
        end = "" if length is None else start + length - 1
        try:
            span = {"Range": f"bytes={start}-{end}"} if start or length else {}
            return self._call("get_object", key, bulk=(length or 0) >= _BULK_FROM, into=into, **span)
        except FileNotFoundError:
            return None
        except OSError as error:
            if code_of(error) == "InvalidRange":
                return b""
            raise

    def _size(self, key: str) -> int | None:
        try:
            return int(self._call("head_object", key)["ContentLength"])
        except FileNotFoundError:
            return None

    def _may_pass(self, error: BaseException) -> bool:
        if code_of(error) == "RequestTimeout" or self._client.awaits_credentials(error):
            return True
        final = isinstance(error, _FINAL) or _unsupported(error) or code_of(error) == "NoSuchLifecycleConfiguration"
        return super()._may_pass(error) and not final


def _unsupported(error: BaseException) -> bool:
    return status_of(error) == 501 or code_of(error) in _UNSUPPORTED
