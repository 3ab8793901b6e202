"""Finds out, before anything starts, whether a store will do."""

import secrets

from slurmflash.errors import StoreError, UsageError
from slurmflash.store import open_store


def probe(key: str, url: str, *, coordinates: bool) -> None:
    """Raises UsageError, naming the setting `key`, unless we can write there."""
    store = open_store(url, retry_for=3, request_timeout=5)
    name = f".probe-{secrets.token_hex(8)}"
    try:
        store.ensure()
        store.create(name, b"first")
        overwrites = coordinates and store.create(name, b"second")
        store.delete(name)
    except StoreError as error:
        hint = "; check the AWS credentials, endpoint and bucket" if url.startswith("s3://") else ""
        raise UsageError(f"{key} is not usable: {str(error).replace('/' + name, '')}{hint}") from None
    if overwrites:
        raise UsageError(
            f"{key}={url} ignores conditional writes, which the agents need to agree; "
            f"use a shared folder or another server for {key} (ckpt.dir may stay on this one)"
        )
