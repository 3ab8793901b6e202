"""A node's checkpoint service. The agent runs one; without an agent, a saver process does."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Sequence

import msgspec

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, PeerError, SlurmflashError, Superseded
from slurmflash.events import Emit
from slurmflash.net.client import short_path
from slurmflash.snapshot.coordinator.persister import Persister
from slurmflash.snapshot.coordinator.session import Hub
from slurmflash.snapshot.coordinator.tracker import Report
from slurmflash.snapshot.format.model import Node, Rewind, SessionKey, SnapshotId, Status, World
from slurmflash.snapshot.memory.home import Home, digest
from slurmflash.snapshot.server.cache import SETTINGS, Shelf
from slurmflash.snapshot.server.client_session import Tenant
from slurmflash.snapshot.server.peers import QUICK_S, Peers
from slurmflash.store import Store, open_store


class Keeper:
    def __init__(self, home: Home, name: str, emit: Emit, changed: Callable[[], None]) -> None:
        """`changed` is called, from any thread, when `parked` or `over` may have changed."""
        self.name = name
        self.emit = emit
        self.changed = changed
        self.peers = Peers(name, {"report": self.report, "obey": self.obey})
        self.parking = False  # workers stop after their next save
        self.asked = False  # the script calls `should_stop`
        self.noticed = False  # and has been told to
        self.highest_step: int | None = None
        self.tenants: dict[str, Tenant] = {}
        self._home = home
        self._lock = threading.RLock()
        self._opening = threading.Lock()
        self._stores: dict[str, Store] = {}
        self._shelves: dict[str, Shelf] = {}
        self._hubs: dict[str, Hub] = {}
        self._persisters: dict[str, Persister] = {}
        for file in home.path.glob(f"*/{SETTINGS}"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self.shelf_for(msgspec.json.decode(file.read_bytes(), type=Ckpt))

    def local_listener(self) -> socket.socket:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._home.socket)
        listener = socket.socket(socket.AF_UNIX)
        with short_path(self._home.socket) as path:
            listener.bind(path)
        listener.listen(256)
        return listener

    def enter(self, world: World) -> None:
        """Call it before the workers of that world start."""
        with self._lock:
            for url in [url for url, hub in self._hubs.items() if hub.key.generation != world.generation]:
                self._hubs.pop(url).stop()
            if not world.nodes or world.nodes[0].name != self.name:
                for persister in self._persisters.values():
                    persister.drop(unless=lambda _: False)  # the new hub finds them in memory
            self.parking = self.noticed = False
        self.peers.enter(world)

    def new_job(self, token: str) -> None:
        """A saver process may outlive its job and serve the next, whose generations start over."""
        self.enter(World(generation=-1, nodes=()))
        self.peers.token = token
        for shelf in self.shelves():
            shelf.session = None

    def shelves(self) -> list[Shelf]:
        with self._lock:
            return list(self._shelves.values())

    def store_for(self, settings: Ckpt) -> Store:
        with self._opening:
            if settings.dir not in self._stores:
                self._stores[settings.dir] = open_store(settings.dir, retry_for=settings.retry_for)
            return self._stores[settings.dir]

    def shelf_for(self, settings: Ckpt) -> Shelf:
        store = self.store_for(settings)
        with self._lock:
            if settings.dir not in self._shelves:
                folder = self._home.path / digest(settings.dir)
                self._shelves[settings.dir] = Shelf(folder, settings, store, self.peers, self.emit, self.changed)
            return self._shelves[settings.dir]

    def shelf(self, url: str) -> Shelf:
        with self._lock:
            if url not in self._shelves:
                raise PeerError(f"{self.name} has nothing of {url}; its agent may have been restarted")
            return self._shelves[url]

    def node(self, generation: int) -> Node | None:
        """This node in a generation, which other nodes may have heard of first."""
        with self.peers.changed:
            if not self.peers.changed.wait_for(lambda: self.peers.world.generation >= generation, QUICK_S / 2):
                raise PeerError(f"{self.name} has not heard of generation {generation} in {QUICK_S / 2:g} s")
            if self.peers.world.generation > generation:
                raise Superseded("a newer start of the workers has replaced this one")
            return next((node for node in self.peers.world.nodes if node.name == self.name), None)

    def open_hub(
        self,
        settings: Ckpt,
        key: SessionKey,
        savers: tuple[int, ...],
        rewind: Rewind | None = None,
        *,
        guest: bool = False,
    ) -> Hub:
        """The hub of that session or, for a rank that only loads and may lag, of a later one."""
        self.node(key.generation)
        with self._lock:
            hub = self._hubs.get(settings.dir)
            if hub and hub.key == key and hub.savers != savers:
                raise CheckpointError(f"the ranks disagree on Checkpointer(ranks=...): {hub.savers}, {savers}")
            if hub and hub.key == key and not guest and _wish(hub.rewind) != _wish(rewind):
                raise CheckpointError(f"the ranks disagree on what to load: {_wish(hub.rewind)}, and {_wish(rewind)}")
            if hub is None or hub.key < key:
                if hub:
                    hub.stop()
                store = self.shelf_for(settings).store
                if settings.dir not in self._persisters:
                    self._persisters[settings.dir] = Persister(self.peers, store, settings, self.emit)
                persister = self._persisters[settings.dir]
                persister.settings = settings
                hub = self._hubs[settings.dir] = Hub(key, savers, rewind, self.peers, store, persister, self.emit)
            return hub

    def hub(self, url: str, key: SessionKey) -> Hub:
        with self._lock:
            if (hub := self._hubs.get(url)) is None or hub.key != key:
                raise Superseded(f"a newer Checkpointer for {url} has replaced this one")
            return hub

    def report(self, url: str, key: SessionKey, reports: list[Report]) -> None:
        self.hub(url, key).report(reports)

    def obey(self, url: str, status: Status, asked: Sequence[SnapshotId]) -> list[SnapshotId]:
        return self.shelf(url).obey(status, asked)

    @property
    def used(self) -> bool:
        """Whether the current workers checkpoint through slurmflash."""
        generation = self.peers.world.generation
        return any(shelf.session and shelf.session.key.generation == generation for shelf in self.shelves())

    @property
    def parked(self) -> bool:
        """Whether a worker here has parked at a save that all ranks have made."""
        for session in [shelf.session for shelf in self.shelves()]:
            if session and session.status and session.key.generation == self.peers.world.generation:
                if session.parked is not None and session.parked <= session.status.seen:
                    return True
        return False

    @property
    def flushing(self) -> bool:
        """A `flush`, on whichever node, is persisting from this one."""
        sessions = [shelf.session for shelf in self.shelves() if shelf.session and not shelf.session.savers]
        now = self.peers.world.generation
        return any(s.key.generation == now and s.status and s.status.settled < 0 for s in sessions)

    def flush(self, generation: int) -> str:
        """On the first node of a world without workers: persists all that is newer than its last commit."""
        answers, _ = self.peers.each(self.peers.world.nodes, "folders", list[Ckpt], QUICK_S)
        failures = []
        for settings in {settings.dir: settings for found in answers.values() for settings in found}.values():
            try:
                failures.append(self.open_hub(settings, SessionKey(generation, 0), ()).flush())
            except SlurmflashError as error:
                failures.append(str(error))
        return "; ".join(filter(None, failures))


def _wish(rewind: Rewind | None) -> str:
    return f"{rewind.kind} {rewind.target}".strip() if rewind else "the newest step"
