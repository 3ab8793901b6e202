"""What a keeper answers to the workers of its own node. One connection serves one Checkpointer."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, PeerError, Superseded
from slurmflash.net.server import Bulk, Service, remote
from slurmflash.snapshot import transfer
from slurmflash.snapshot.keeper import Keeper
from slurmflash.snapshot.ledger import Report
from slurmflash.snapshot.model import Node, Place, Seal, SessionKey, Source, Status
from slurmflash.snapshot.peers import QUICK_S
from slurmflash.snapshot.shelf import Shelf
from slurmflash.snapshot.slots import Slot


class Opened(Struct, frozen=True):
    status: Status
    neighbours: tuple[int, ...]  # the ranks on this node


class Lease(Struct, frozen=True):
    path: str
    layout: str
    persist: bool  # false if the persist had to be given up
    owned: list[str]  # this rank's slots; it may unmap any others


class WorkerService(Service):
    _shelf: Shelf
    _key: SessionKey

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._rank = -1
        self._saves = False
        self._source: Source | None = None
        self._writing: Slot | None = None
        self._reading: list[Slot] = []

    @remote
    def open(self, settings: Ckpt, key: SessionKey, rank: int, savers: tuple[int, ...]) -> Opened:
        node = self._keeper.node(key.generation)
        self._shelf = self._keeper.shelf_for(settings)
        hub = self._keeper.peers.world.nodes[0]
        status = self._keeper.peers.call(
            hub, "open", Status, settings.timeout, settings=settings, key=key, savers=savers
        )
        self._key, self._rank, self._saves = status.key, rank, rank in savers
        if self._saves and status.key != key:
            raise CheckpointError(
                f"rank {rank} opens {settings.dir} for time {key.opening + 1}, but other ranks for time "
                f"{status.key.opening + 1}; all savers must make the same Checkpointers and loads"
            )
        return Opened(status, node.ranks if node else (rank,))

    @remote
    def share(self, serial: int, groups: list[str], patience: float) -> dict[str, tuple[int, ...]]:
        return self._shelf.share(self._key, self._rank, serial, groups, patience)

    @remote
    def prepare(self, url: str, rank: int, size: int, count: int) -> list[str]:
        pool = self._keeper.shelf(url).pool
        pool.prepare(size, rank, count)
        return pool.paths(rank)

    @remote
    def lease(self, serial: int, step: int, size: int, persist: bool) -> Lease:
        self._release()
        self._shelf.check(self._key)
        if persist and not self._shelf.await_turn(self._key, serial):
            persist = False
            self._keeper.emit(
                "persist_skipped",
                f"rank {self._rank} gave up persisting step {step}: storage is still busy with an earlier "
                f"step after {self._shelf.pool.settings.max_wait:g} s (ckpt.max_wait). It is saved in memory",
                step=step,
            )
        slot = self._writing = self._shelf.pool.take(size, self._rank)
        assert slot
        layout, slot.layout = slot.layout, ""
        return Lease(str(slot.path), layout, persist, self._shelf.pool.paths(self._rank))

    @remote
    def seal(self, seal: Seal, layout: str) -> bool:
        """True if the worker is to park."""
        session = self._shelf.current(self._key)
        slot, self._writing = self._writing, None
        assert slot
        slot.layout = layout
        self._shelf.pool.unpin(slot, seal)
        self._keeper.highest_step = max(seal.id.step, self._keeper.highest_step or 0)
        if park := self._keeper.parking:
            session.parked = min(seal.id.serial, session.parked or seal.id.serial)
        self._shelf.report(self._key, Report(self._rank, seal.id.serial, seal.id.step, seal.persist))
        return park

    @remote
    def settle(self, serial: int, flush: bool) -> str:
        """Waits for the persists up to a save, with `flush` also of the save itself; the last failure."""
        try:
            failure = self._shelf.await_settled(self._key, serial)
            return str(self._to_hub("flush", str)) if flush else failure
        except Superseded:  # a faster rank has seen it all settled, and has opened the folder again
            return ""

    @remote
    def source(self) -> Source | None:
        source: Source | None = self._to_hub("source", Source | None)
        self._source = source
        return source

    @remote
    def locate(self, names: list[str], fetch: bool) -> dict[str, Place]:
        """Where files of the source lie on this node. They stay until `loaded`, or the next save."""
        places = self._pin(names)
        if fetch and len(places) < len(names):
            with self._shelf.fetching:  # another rank may be fetching the same files
                places |= self._pin([name for name in names if name not in places])
                if missing := [name for name in names if name not in places]:
                    self._fetch(missing)
                    places |= self._pin(missing)
        return places

    @remote
    def read(self, name: str, start: int, length: int) -> Bulk:
        @contextlib.contextmanager
        def relayed() -> Iterator[memoryview]:
            data = memoryview(bytearray(length))
            self._to_holder(name, "read", None, into=data, start=start, length=length)
            yield data

        return Bulk(relayed())

    @remote
    def digests(self, name: str, spans: list[tuple[int, int]]) -> list[str]:
        return list(self._to_holder(name, "digests", list[str], spans=spans))

    @remote
    def loaded(self, origin: str, seconds: float) -> list[str]:
        """Returns this rank's own slots, which are worth keeping mapped."""
        self._release()
        if self._source and origin:
            step = self._source.id.step
            where = {"memory": "memory", "peer": "a peer's memory", "storage": self._shelf.store.root}[origin]
            shown = self._rank == self._source.about.ranks[0] or origin == "peer"
            who = f"rank {self._rank} " if origin == "peer" else ""
            text = f"{who}resumed at step {step} from {where} in {seconds:.2f} s" if shown else ""
            self._keeper.emit("restore", text, rank=self._rank, step=step, source=origin, seconds=seconds)
        return self._shelf.pool.paths(self._rank)

    @remote
    def should_stop(self, told: bool) -> bool:
        self._keeper.asked = True
        self._keeper.noticed |= told
        return self._keeper.parking

    def disconnected(self) -> None:
        self._release()
        if self._saves:
            with contextlib.suppress(PeerError):
                self._shelf.report(self._key, Report(self._rank))

    def _release(self) -> None:
        for slot in [*self._reading, *filter(None, [self._writing])]:
            self._shelf.pool.unpin(slot)
        self._reading, self._writing = [], None

    def _pin(self, names: list[str]) -> dict[str, Place]:
        assert self._source
        places = {}
        for name in names:
            if found := self._shelf.pool.pin(self._source.history, self._source.id, name):
                slot, offset, size = found
                self._reading.append(slot)
                copied = self._source.origin == "memory" and slot.seal is not None and slot.seal.rank is None
                places[name] = Place(str(slot.path), offset, size, fetched=copied)
        return places

    def _fetch(self, names: list[str]) -> None:
        source = self._source
        assert source
        groups: dict[str, int] = {}
        for file in source.files.values():
            groups[file.group] = groups.get(file.group, 0) + 1
        wanted = Seal(history=source.history, id=source.id, about=source.about, groups=groups, files=(), offsets=())
        wanted = replace(wanted, files=tuple(source.files[name] for name in names))
        holders = {name: self._holder(name) for name in names}
        transfer.fetch(self._shelf.pool, self._keeper.peers, wanted, holders, optional=False)

    def _holder(self, name: str) -> Node:
        assert self._source
        holders = self._source.holders[name]
        return self._source.nodes[holders[self._rank % len(holders)]]

    def _to_holder(self, name: str, call: str, returns: Any, **arguments: Any) -> Any:
        assert self._source
        where = {"url": self._shelf.store.root, "history": self._source.history, "snapshot": self._source.id}
        return self._keeper.peers.call(self._holder(name), call, returns, QUICK_S, **where, name=name, **arguments)

    def _to_hub(self, call: str, returns: Any) -> Any:
        hub, limit = self._keeper.peers.world.nodes[0], 3 * self._shelf.pool.settings.timeout
        return self._keeper.peers.call(hub, call, returns, limit, url=self._shelf.store.root, key=self._key)
