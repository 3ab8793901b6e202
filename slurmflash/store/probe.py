"""Finds out, before anything starts, whether a store will do."""

import errno
import secrets
import threading
from concurrent.futures import ThreadPoolExecutor

from slurmflash.errors import StoreError, UsageError
from slurmflash.store import Store, is_url, open_store
from slurmflash.store.base import NoCreateOnce

_RACERS = 4
_RACE_S = 60
_ROUNDS = 3


def probe(key: str, url: str, *, coordinates: bool) -> None:
    """Raises UsageError, naming the setting `key`, unless we can write there, and nodes can agree there if asked."""
    store = open_store(url, retry_for=3, request_timeout=5, coordinates=coordinates)
    name = f".probe-{secrets.token_hex(8)}"
    try:
        store.ensure()
        store.create(name, b"first")
        try:
            if coordinates:
                _check_create_once(store, name)
            else:
                store.put(name, b"second")
        finally:
            store.delete(name)
    except NoCreateOnce as error:
        raise UsageError(
            f"{key}={error}, which the agents need to agree; "
            f"use a shared folder such as NFS, or another server, for {key} (ckpt.dir may stay on this one)"
        ) from error
    except StoreError as error:
        raise UsageError(f"{key} is not usable: {str(error).replace('/' + name, '')}{_hint(url, error)}") from None


def race(store: Store, keys: list[str]) -> list[str]:
    """Has several threads create each key at the same moment. Gives each key as often as it was won."""
    line = threading.Barrier(_RACERS, timeout=_RACE_S)

    def attempt(key: str) -> bool:
        line.wait()
        return store.create(key, secrets.token_hex(8).encode())

    tries = [key for key in keys for _ in range(_RACERS)]
    with ThreadPoolExecutor(_RACERS) as threads:
        return [key for key, won in zip(tries, threads.map(attempt, tries), strict=True) if won]


def _check_create_once(store: Store, name: str) -> None:
    if store.create(name, b"second"):
        raise NoCreateOnce(f"{store.root} ignores conditional writes")
    if is_url(store.root) and not store.root.startswith("s3://"):  # an fsspec back end may just look and then write
        for _ in range(_ROUNDS):
            store.delete(name)
            if len(race(store, [name])) != 1:
                raise NoCreateOnce(f"{store.root} has no atomic way to create a file only once")


def _hint(url: str, error: StoreError) -> str:
    if not is_url(url) and getattr(error.__cause__, "errno", None) == errno.ENOSYS:
        return "; if this mount of a bucket cannot rename files, give the bucket's own URL, such as s3://..."
    if url.startswith("s3://"):
        return "; check the AWS credentials, endpoint and bucket"
    return "; check the URL, and the credentials in fsspec's settings" if is_url(url) else ""
