"""A run's bundles of compile caches in its store. They are code, so each is signed with a key that only its user has.

    compile/<user>/node-<group rank>.json    the name of each local rank's bundle
    compile/<user>/<name>                    a signature, and the bundle

`<user>` is derived from the key. In a folder, the key is a private file of the run. Other stores have no private
files, so there it is kept in the user's home.
"""

import contextlib
import hashlib
import hmac
import os
import secrets
import stat
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from slurmflash.errors import DamagedError, StoreDenied
from slurmflash.store import Store, open_store
from slurmflash.store.folder import FolderStore
from slurmflash.store.records import Record, decode, encode

_KEY_BYTES = _SIGNATURE_BYTES = 32


class BundleNames(Record, frozen=True, kw_only=True):
    names: dict[int, Annotated[str, Meta(pattern="^[0-9a-f]{32}$")]]  # by local rank


class Bundles:
    def __init__(self, store: Store, run_id: str, key: bytes) -> None:
        self._store = store
        self._key = hmac.digest(key, run_id.encode(), "sha256")
        self._folder = f"compile/{hashlib.sha256(self._key).hexdigest()[:16]}"

    def names(self, group_rank: int) -> dict[int, str]:
        key = f"{self._folder}/node-{group_rank}.json"
        with contextlib.suppress(DamagedError):  # or missing
            return decode(BundleNames, self._store.get(key), key).names
        return {}

    def get(self, name: str) -> memoryview:
        key = f"{self._folder}/{name}"
        data = memoryview(self._store.get(key) or b"")
        if not hmac.compare_digest(data[:_SIGNATURE_BYTES], self._sign(name, data[_SIGNATURE_BYTES:])):
            self._store.delete(key)  # or it would never be stored again
            raise DamagedError(f"{self._store.url(key)} is missing, damaged, or not written by you in this run")
        return data[_SIGNATURE_BYTES:]

    def put(self, name: str, file: Path) -> None:
        """Unless another node has."""
        if self._store.size(key := f"{self._folder}/{name}") is None:
            bundle = file.read_bytes()
            self._store.put(key, self._sign(name, bundle) + bundle)

    def name(self, group_rank: int, names: dict[int, str]) -> None:
        if (before := self.names(group_rank)) != before | names:
            self._store.put(f"{self._folder}/node-{group_rank}.json", encode(BundleNames(names=before | names)))

    def prune(self) -> None:
        """Deletes the bundles that no node names. Call it while none is being stored."""
        files = self._store.list(self._folder).keys()
        nodes = {file: number for file in files if (number := file[5:-5]).isdecimal() and file.endswith(".json")}
        named = {name for number in nodes.values() for name in self.names(int(number)).values()}
        for file in files - nodes.keys() - named:
            self._store.delete(f"{self._folder}/{file}")

    def _sign(self, name: str, bundle: bytes | memoryview) -> bytes:
        signature = hmac.new(self._key, name.encode(), "sha256")
        signature.update(bundle)
        return signature.digest()


def read_key(store: Store) -> bytes:
    """Empty if there is none that is this user's and closed to all others."""
    root, name = _key_place(store)
    try:
        with open(os.open(f"{root}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            found = os.fstat(file.fileno())
            private = found.st_uid == os.getuid() and not found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
            return file.read() if private and found.st_size == _KEY_BYTES else b""
    except OSError:
        return b""


def make_key(store: Store) -> bytes:
    """The key. One that others could read is replaced, which leaves its bundles unused."""
    root, name = _key_place(store)
    keys = store if isinstance(store, FolderStore) else open_store(root, retry_for=0)
    if keys is not store:
        keys.ensure()
    if not read_key(store):
        if not keys.create(name, secrets.token_bytes(_KEY_BYTES), private=True) and not read_key(store):
            keys.delete(name)
            keys.create(name, secrets.token_bytes(_KEY_BYTES), private=True)
    if not (key := read_key(store)):
        raise StoreDenied(f"{keys.url(name)} cannot be kept private to you")
    return key


def _key_place(store: Store) -> tuple[str, str]:
    if isinstance(store, FolderStore):
        return store.root, f"tokens/compile-{os.getuid()}"
    return os.path.expanduser(f"{os.environ.get('XDG_STATE_HOME') or '~/.local/state'}/slurmflash"), "compile-key"
