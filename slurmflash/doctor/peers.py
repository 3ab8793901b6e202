"""The tasks of one `srun` find each other in `run.dir`, call each other, and pool their results."""

import secrets
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from slurmflash.doctor.findings import Diagnosis
from slurmflash.errors import SlurmflashError
from slurmflash.net import address
from slurmflash.net.client import Client
from slurmflash.net.server import RequestServer, Service, remote
from slurmflash.net.wire import Request
from slurmflash.store import Store
from slurmflash.store.records import Record, decode, encode

R = TypeVar("R", bound=Record)
_NEIGHBOURS = 8
_CALL_S = 5
_POLL_S = 0.1


class Hello(Record, frozen=True, kw_only=True):
    address: str
    port: int
    token: str


class PingNode(Request[None], frozen=True):
    pass


class WriteMark(Request[None], frozen=True):
    number: int


class _Host(Service):
    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder

    @remote
    def ping(self, _: PingNode) -> None:
        """Being able to call it is the test."""

    @remote
    def write(self, request: WriteMark) -> None:
        self._store.put(f"{self._folder}/seen/{request.number}", b"\n")


class PeerGroup:
    def __init__(self, store: Store, folder: str, me: str, names: Sequence[str], wait: float) -> None:
        self.present: dict[str, Hello] = {}
        self._store, self._folder, self._me, self._names, self._wait = store, folder, me, names, wait

    def open(self, own_address: str) -> None:
        listener, token = address.listen(own_address), secrets.token_hex(16)
        RequestServer(listener, lambda: _Host(self._store, self._folder), lambda: token)
        hello = Hello(address=own_address, port=listener.getsockname()[1], token=token)
        self._store.create(f"{self._folder}/hello/{self._me}", encode(hello), private=True)
        self.present = self.gather("hello", Hello, self._names)

    def gather(self, topic: str, kind: type[R], names: Sequence[str]) -> dict[str, R]:
        """The records of those that write one in time, in the order of their names."""
        folder, deadline = f"{self._folder}/{topic}", time.monotonic() + self._wait
        while not set(names) <= (there := self._store.list(folder).keys()) and time.monotonic() < deadline:
            time.sleep(_POLL_S * (1 + len(names) / 50))
        return {n: decode(kind, self._store.get(f"{folder}/{n}"), f"{folder}/{n}") for n in names if n in there}

    def await_end(self) -> None:
        """Others may still call this node, until the one that prints has cleared the folder away."""
        deadline = time.monotonic() + 2 * self._wait
        while self._store.list(f"{self._folder}/hello") and time.monotonic() < deadline:
            time.sleep(_POLL_S * (1 + len(self._names) / 50))

    def call_neighbours(self) -> dict[str, str]:
        """For each of the next few nodes, the error or nothing."""
        names = [*self.present]
        place = names.index(self._me)
        neighbours = (names[place + 1 :] + names[:place])[:_NEIGHBOURS]

        def call(name: str) -> str:
            try:
                self._client(name).call(PingNode(), _CALL_S)
            except SlurmflashError as error:
                return str(error).replace(f"no answer to `PingNode` from {name} ", "")
            return ""

        with ThreadPoolExecutor(_NEIGHBOURS) as threads:
            return dict(zip(neighbours, threads.map(call, neighbours), strict=True))

    def visibility(self, peer: str, dead_after: float) -> Diagnosis:
        """The worst case: a record that this node has just looked for in vain."""
        number = self._names.index(self._me)
        self._store.get(key := f"{self._folder}/seen/{number}")
        self._client(peer).call(WriteMark(number), self._wait)
        began, limit = time.monotonic(), min(dead_after, self._wait / 2)
        while not (seen := str(number) in self._store.list(f"{self._folder}/seen") and self._store.get(key)):
            if time.monotonic() - began > limit:
                break
            time.sleep(_POLL_S / 10)
        delay = time.monotonic() - began
        text = f"another node's record in run.dir {'shows after' if seen else 'stayed unseen for'} {delay:.3f} s"
        if seen and delay < dead_after / 10:
            return Diagnosis("ok", "visibility", text)
        remedy = "raise rdzv.dead_after to ten times that, or move run.dir (on NFS, try lookupcache=positive)"
        return Diagnosis("warning" if seen else "problem", "visibility", text, remedy)

    def _client(self, name: str) -> Client:
        hello = self.present[name]
        return Client(name, (hello.address, hello.port), hello.token)
