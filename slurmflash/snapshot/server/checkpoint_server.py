"""A node's checkpoint server. The agent runs one; without an agent, a saver process does."""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import PeerError, SlurmflashError, Superseded
from slurmflash.events import Emit
from slurmflash.net.client import short_path
from slurmflash.net.server import RequestServer, Service
from slurmflash.net.wire import Request
from slurmflash.snapshot.coordinator.driver import CoordinatorDriver
from slurmflash.snapshot.coordinator.messages import QUICK_S, ExamineSession, FinalFlush, StorageRequest
from slurmflash.snapshot.format.model import Halt, Peer, World
from slurmflash.snapshot.memory.home import Home, digest
from slurmflash.snapshot.memory.pool import SETTINGS, Pool
from slurmflash.snapshot.server.cache import LocalCache
from slurmflash.snapshot.server.client_session import ClientSession
from slurmflash.snapshot.server.messages import REPAIR_S
from slurmflash.snapshot.server.peer_service import PeerService
from slurmflash.snapshot.server.peers import Peers
from slurmflash.snapshot.server.storage_service import StorageService
from slurmflash.snapshot.server.worker_service import WorkerService
from slurmflash.store import Store, open_store


class CheckpointServer:
    def __init__(self, home: Home, name: str, emit: Emit, changed: Callable[[], None]) -> None:
        """`changed` is called, from any thread, when `parked` may have changed or a session is over."""
        self.name = name
        self.emit = emit
        self.peers = Peers(name, self._answer)
        self.coordinator = CoordinatorDriver(name, self.peers.call, emit)
        self.parking = False  # workers stop after their next save
        self.asked = False  # the script calls `should_stop`
        self.noticed = False  # and has been told to
        self.highest_step: int | None = None
        self.own_save: int | None = None  # the last generation in which the script has saved by its own means
        self.clients: dict[str, ClientSession] = {}
        self._home = home
        self._changed = changed
        self._lock = threading.RLock()
        self._opening = threading.Lock()
        self._stores: dict[str, Store] = {}
        self._caches: dict[str, LocalCache] = {}
        self._own_services = PeerService(self), StorageService(self.store_for, emit)
        self._worker_service: Callable[[], Service] = lambda: WorkerService(self)
        self._worker_port: RequestServer | None = None
        for file in home.path.glob(f"*/{SETTINGS}"):
            with contextlib.suppress(OSError, msgspec.DecodeError):
                self.cache_for(msgspec.json.decode(file.read_bytes(), type=Ckpt))

    def serve_peers(self, listener: socket.socket) -> RequestServer:
        return RequestServer(listener, lambda: PeerService(self), lambda: self.peers.token)

    def serve_workers(self, service: Callable[[], Service] | None = None) -> None:
        self._worker_service = service or self._worker_service
        self._listen()
        threading.Thread(target=self._watch, name="shm", daemon=True).start()

    def close(self) -> None:
        """Takes no more workers."""
        with self._lock:
            if self._worker_port:
                self._worker_port.close()
            self._worker_port = None

    def enter(self, world: World) -> None:
        """Call it before the workers of that world start."""
        self.repair()
        with self._lock:
            self.parking = self.noticed = False
            for cache in self.caches() if any(node.ranks for node in world.nodes) else ():
                cache.trained = None
            self.coordinator.post(world)
            self.peers.enter(world)

    def new_job(self, token: str) -> None:
        """A saver process may outlive its job and serve the next, whose generations start over."""
        self.enter(World(generation=-1, nodes=()))
        self.peers.token = token
        for cache in self.caches():
            cache.session = None

    def flush(self, generation: int) -> str:
        """On the first node of a world without workers: commits the newest saves. Returns what went wrong."""
        try:
            return self.coordinator.ask(FinalFlush(generation))
        except SlurmflashError as error:
            return str(error)

    @property
    def used(self) -> bool:
        """Whether the current workers checkpoint through slurmflash."""
        generation = self.peers.world.generation
        return any(cache.session and cache.session.key.generation == generation for cache in self.caches())

    @property
    def saved(self) -> bool:
        """Whether all ranks have made a save in this generation."""
        sessions, now = [cache.session for cache in self.caches()], self.peers.world.generation
        own = self.own_save == now
        return own or any(s and s.key.generation == now and s.status and s.status.seen for s in sessions)

    @property
    def parked(self) -> bool:
        """Whether a worker here has parked at a save that all ranks have made."""
        for session in [cache.session for cache in self.caches()]:
            if session and session.status and session.key.generation == self.peers.world.generation:
                if session.parked is not None and session.parked <= session.status.seen:
                    return True
        return False

    @property
    def mirroring(self) -> bool:
        """Whether peers have copies of saves, but not yet of the newest."""
        sessions = [cache.session for cache in self.caches()]
        return any(s and s.status and s.status.mirror_holds not in ((), (s.status.newest,)) for s in sessions)

    @property
    def flushing(self) -> bool:
        """A `flush`, on whichever node, is persisting from this one."""
        sessions = [cache.session for cache in self.caches() if cache.session and not cache.session.savers]
        now = self.peers.world.generation
        return any(s.key.generation == now and s.status and s.status.settled < 0 for s in sessions)

    def examine(self) -> None:
        """Waits for the numeric guard's word on the last saves of workers that have exited."""
        for cache in self.caches():
            with contextlib.suppress(SlurmflashError):  # the final flush examines them too
                if cache.trained:
                    self.peers.to_coordinator(ExamineSession(cache.url, cache.trained.key), QUICK_S)

    def halts(self) -> list[tuple[int, Halt]]:
        """What the numeric guard has told the latest workers, with their generation."""
        sessions = filter(None, [cache.trained for cache in self.caches()])
        return [(s.key.generation, s.status.halt) for s in sessions if s.status and s.status.halt]

    def caches(self) -> list[LocalCache]:
        return list(self._caches.values())

    def store_for(self, settings: Ckpt) -> Store:
        with self._opening:
            if settings.dir not in self._stores:
                self._stores[settings.dir] = open_store(settings.dir, retry_for=settings.retry_for)
            self._stores[settings.dir].retry_for = settings.retry_for
            return self._stores[settings.dir]

    def cache_for(self, settings: Ckpt) -> LocalCache:
        with self._lock:
            self.repair()
            if settings.dir not in self._caches:
                (folder := self._home.path / digest(settings.dir)).mkdir(exist_ok=True)
                self._caches[settings.dir] = LocalCache(Pool(folder, settings, self.emit), self.peers, self._changed)
            return self._caches[settings.dir]

    def cache(self, url: str) -> LocalCache:
        if url not in self._caches:
            raise PeerError(f"{self.name} has nothing of {url}; its agent may have been restarted")
        return self._caches[url]

    def node(self, generation: int) -> Peer | None:
        """This node in a generation, which other nodes may have heard of first."""
        with self.peers.changed:
            if not self.peers.changed.wait_for(lambda: self.peers.world.generation >= generation, QUICK_S / 2):
                raise PeerError(f"{self.name} has not heard of generation {generation} in {QUICK_S / 2:g} s")
            if self.peers.world.generation > generation:
                raise Superseded("a newer start of the workers has replaced this one")
            return next((node for node in self.peers.world.nodes if node.name == self.name), None)

    def repair(self) -> None:
        """Makes again what was deleted in shared memory, and forgets the slots that went with it."""
        with self._lock, contextlib.suppress(OSError, SlurmflashError):  # it is still being deleted: the next call
            if not self._worker_port:
                return
            if deleted := not os.path.exists(self._home.socket):
                self._home.claim_again()
                self._listen()
            if sum(cache.pool.forget_deleted() for cache in self.caches()) or deleted:
                self.emit(
                    "warning",
                    f"files in {self._home.path} were deleted, as systemd's RemoveIPC does when you log out of a "
                    "node. The saves in this node's memory are lost; later ones work. ckpt.shm_dir moves the folder",
                )

    def _watch(self) -> None:
        while self._worker_port:
            time.sleep(REPAIR_S)
            self.repair()

    def _listen(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self._home.socket)
        listener = socket.socket(socket.AF_UNIX)
        with short_path(self._home.socket) as path:
            listener.bind(path)
        listener.listen(256)
        if self._worker_port:
            self._worker_port.close()
        self._worker_port = RequestServer(listener, self._worker_service)

    def _answer(self, request: Request[Any]) -> Any:
        return self._own_services[isinstance(request, StorageRequest)].handle(request)
