"""Put, create-once, get, list and delete, in a shared folder or on S3. All retrying happens here."""

from slurmflash.store.base import FOLDER, Store
from slurmflash.store.folder import FolderStore

__all__ = ["FOLDER", "Store", "open_store"]


def open_store(url: str, *, retry_for: float = 30, request_timeout: float = 60) -> Store:
    """`retry_for` is how long a failing request is tried again; `request_timeout` bounds one try on S3."""
    if url.startswith("s3://"):
        from slurmflash.store.s3 import S3Store  # botocore costs half a second and 50 MiB

        return S3Store(url, retry_for, request_timeout)
    return FolderStore(url, retry_for)
