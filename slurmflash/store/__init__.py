"""Put, create-once, get, list and delete, in a shared folder, on S3 or at an fsspec URL. All retrying happens here."""

from slurmflash.config.urls import is_url
from slurmflash.store.base import FOLDER, Store
from slurmflash.store.folder import FolderStore

__all__ = ["FOLDER", "Store", "is_url", "open_store"]


def open_store(url: str, *, retry_for: float = 30, request_timeout: float = 60, coordinates: bool = False) -> Store:
    """`retry_for` is how long a failing request is tried again; `request_timeout` bounds one try at a URL.

    Where nodes must agree through the store, pass `coordinates`: then `create` is atomic, or raises.
    """
    store: Store
    if not is_url(url):
        store = FolderStore(url, retry_for)
    elif url.startswith("s3://"):
        from slurmflash.store.s3 import S3Store  # botocore costs half a second and 50 MiB

        store = S3Store(url, retry_for, request_timeout)
    else:
        from slurmflash.store.backends import store_for

        store = store_for(url, retry_for, request_timeout)
    store.coordinates = coordinates
    return store
