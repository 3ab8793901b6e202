"""What a keeper answers to the workers of its own node."""

import contextlib
from collections.abc import Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, PeerError, Superseded
from slurmflash.net.server import Bulk, Service, remote
from slurmflash.snapshot.coordinator.cadence import Turn
from slurmflash.snapshot.coordinator.tracker import Report
from slurmflash.snapshot.format.model import Node, Place, Rewind, Seal, SessionKey, Source, Status
from slurmflash.snapshot.memory.slots import Slot
from slurmflash.snapshot.server import transfer
from slurmflash.snapshot.server.checkpoint_server import Keeper
from slurmflash.snapshot.server.client_session import Tenant
from slurmflash.snapshot.server.peers import QUICK_S


class Opened(Struct, frozen=True):
    status: Status
    neighbours: tuple[int, ...]  # the ranks on this node


class Lease(Struct, frozen=True):
    path: str
    size: int
    layout: str
    persist: bool  # false if the persist had to be given up
    owned: list[str]  # this rank's slots; it may unmap any others


class Sealed(Struct, frozen=True):
    park: bool
    next: Lease | None  # for the next save, which then takes only the call that seals it


class WorkerService(Service):
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._tenant = Tenant()
        self._anchors = ""

    @remote
    def anchor(self, tenant: str) -> None:
        """The Checkpointer of this name lives as long as this connection."""
        self._anchors, self._keeper.tenants[tenant] = tenant, self._tenant

    @remote
    def join(self, tenant: str) -> None:
        if tenant not in self._keeper.tenants:
            raise PeerError("this Checkpointer has lost its keeper; the agent may have been restarted")
        self._tenant = self._keeper.tenants[tenant]

    @remote
    def open(
        self, settings: Ckpt, key: SessionKey, rank: int, savers: tuple[int, ...], rewind: Rewind | None, guest: bool
    ) -> Opened:
        """A guest only reads, in that session or any later one."""
        node, tenant = self._keeper.node(key.generation), self._tenant
        tenant.release_ahead()
        tenant.shelf = self._keeper.shelf_for(settings)
        hub = self._keeper.peers.world.nodes[0]
        status = self._keeper.peers.call(
            hub, "open", Status, settings.timeout, settings=settings, key=key, savers=savers, rewind=rewind, guest=guest
        )
        tenant.key, tenant.rank, tenant.saves, tenant.sealed = status.key, rank, not guest, 0
        if tenant.saves and status.key != key:
            raise CheckpointError(
                f"rank {rank} opens {settings.dir} for time {key.opening + 1}, but other ranks for time "
                f"{status.key.opening + 1}; all savers must make the same Checkpointers and loads"
            )
        return Opened(status, node.ranks if node else (rank,))

    @remote
    def turn(self, call: int) -> Turn:
        return self._tenant.shelf.turn(self._tenant.key, call)

    @remote
    def tell(self, kind: str, text: str) -> None:
        self._keeper.emit(kind, text, rank=self._tenant.rank)

    @remote
    def share(self, serial: int, groups: list[str], patience: float) -> dict[str, tuple[int, ...]]:
        return self._tenant.shelf.share(self._tenant.key, self._tenant.rank, serial, groups, patience)

    @remote
    def prepare(self, url: str, rank: int, size: int, count: int) -> list[str]:
        pool = self._keeper.shelf(url).pool
        pool.prepare(size, rank, count)
        return pool.paths(rank)

    @remote
    def trim(self) -> None:
        self._tenant.shelf.pool.trim(self._tenant.rank)

    @remote
    def lease(
        self, serial: int, step: int, size: int, persist: bool, sharers: dict[str, tuple[int, ...]] | None
    ) -> Lease | None:
        """With `sharers`, those of the last save, it stands in for `share`. None if they have changed."""
        self._tenant.release_ahead()
        if not self._admit(serial, sharers):
            return None
        if persist and not self._tenant.shelf.await_turn(self._tenant.key, serial):
            persist = False
            self._keeper.emit(
                "persist_skipped",
                f"rank {self._tenant.rank} gave up persisting step {step}: storage is still busy with an earlier "
                f"step after {self._tenant.shelf.pool.settings.max_wait:g} s (ckpt.max_wait). It is saved in memory",
                step=step,
            )
        slot = self._tenant.shelf.pool.take(size, self._tenant.rank)
        assert slot
        self._tenant.pinned.append(slot)
        return self._hand_over(slot, persist=persist)

    @remote
    def seal(
        self, path: str, seal: Seal, layout: str, sharers: dict[str, tuple[int, ...]] | None, ahead: int
    ) -> Sealed | None:
        """With `ahead`, it also leases that many bytes for the next save, if a slot is free.

        Such a save has had no call of `lease`, so its `sharers` are checked here. None if they have changed.
        """
        tenant = self._tenant
        leased = tenant.ahead if any(str(slot.path) == path for slot in tenant.ahead) else tenant.pinned
        if leased is tenant.ahead and not self._admit(seal.id.serial, sharers):
            return None
        session = tenant.shelf.current(tenant.key)
        leased.remove(slot := next(slot for slot in leased if str(slot.path) == path))
        tenant.sealed = seal.id.serial
        slot.layout = layout
        tenant.shelf.pool.unpin(slot, seal)
        lease = None
        if ahead and (free := tenant.shelf.pool.take_ahead(ahead, tenant.rank)):
            tenant.ahead.append(free)
            lease = self._hand_over(free, persist=False)
        self._keeper.highest_step = max(seal.id.step, self._keeper.highest_step or 0)
        if park := self._keeper.parking:
            session.parked = min(seal.id.serial, session.parked or seal.id.serial)
        tenant.shelf.report(tenant.key, Report(tenant.rank, seal.id.serial, seal.id.step, seal.persist))
        return Sealed(park, lease)

    @remote
    def sealed(self) -> int:
        return self._tenant.sealed

    @remote
    def settle(self, serial: int, flush: bool) -> str:
        """Waits for the persists up to a save, with `flush` also of the save itself; the last failure."""
        try:
            failure = self._tenant.shelf.await_settled(self._tenant.key, serial)
            return str(self._to_hub("flush", str)) if flush else failure
        except Superseded:  # a faster rank has seen it all settled, and has opened the folder again
            return ""

    @remote
    def source(self, rewind: Rewind | None) -> Source | None:
        """`rewind` is a guest's own choice."""
        self._release()
        tenant = self._tenant
        call, more = ("source", {}) if tenant.saves else ("lend", {"rewind": rewind})
        source: Source | None = self._to_hub(call, Source | None, **more)
        tenant.source, tenant.borrowed = source, source is not None and not tenant.saves
        return source

    @remote
    def locate(self, names: list[str], fetch: bool) -> dict[str, Place]:
        """Where files of the source lie on this node. They stay until `loaded`, or the next save."""
        places = self._pin(names)
        if fetch and len(places) < len(names):
            with self._tenant.shelf.fetching:  # another rank may be fetching the same files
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
        if self._tenant.rank < 0:  # its `open` failed
            return []
        self._release()
        if self._tenant.source and origin:
            step = self._tenant.source.id.step
            where = {"memory": "memory", "peer": "a peer's memory", "storage": self._tenant.shelf.store.root}[origin]
            shown = self._tenant.rank == self._tenant.source.about.ranks[0] or origin == "peer"
            who = f"rank {self._tenant.rank} " if origin == "peer" else ""
            text = f"{who}resumed at step {step} from {where} in {seconds:.2f} s" if shown else ""
            self._keeper.emit("restore", text, rank=self._tenant.rank, step=step, source=origin, seconds=seconds)
        return self._tenant.shelf.pool.paths(self._tenant.rank)

    @remote
    def should_stop(self, told: bool) -> bool:
        self._keeper.asked = True
        self._keeper.noticed |= told
        return self._keeper.parking

    def disconnected(self) -> None:
        tenant = self._tenant
        if anchored := bool(self._keeper.tenants.pop(self._anchors, None)):
            tenant.gone = True
        if tenant.gone:  # on any of its connections, as a call in progress may have taken more since
            tenant.release_ahead()
            self._release()
        if anchored and tenant.saves:
            with contextlib.suppress(PeerError):
                tenant.shelf.report(tenant.key, Report(tenant.rank))

    def _admit(self, serial: int, sharers: dict[str, tuple[int, ...]] | None) -> bool:
        """Whether a save may go on with the sharers that it assumes."""
        if sharers is not None and self.share(serial, [*sharers], 0) != sharers:
            return False
        self._release()
        self._tenant.shelf.check(self._tenant.key)
        return True

    def _hand_over(self, slot: Slot, *, persist: bool) -> Lease:
        layout, slot.layout = slot.layout, ""
        return Lease(str(slot.path), slot.size, layout, persist, self._tenant.shelf.pool.paths(self._tenant.rank))

    def _release(self) -> None:
        tenant = self._tenant
        tenant.release()
        if tenant.borrowed and tenant.source:
            tenant.borrowed = False
            with contextlib.suppress(PeerError):  # then the hub has ended, and holds nothing
                self._to_hub("give_back", None, snapshot=tenant.source.id)

    def _pin(self, names: list[str]) -> dict[str, Place]:
        assert self._tenant.source
        places = {}
        for name in names:
            if found := self._tenant.shelf.pool.pin(self._tenant.source.history, self._tenant.source.id, name):
                slot, offset, size = found
                self._tenant.pinned.append(slot)
                copied = self._tenant.source.origin == "memory" and slot.seal is not None and slot.seal.rank is None
                places[name] = Place(str(slot.path), offset, size, fetched=copied)
        return places

    def _fetch(self, names: list[str]) -> None:
        source = self._tenant.source
        assert source
        groups: dict[str, int] = {}
        for file in source.files.values():
            groups[file.group] = groups.get(file.group, 0) + 1
        wanted = Seal(history=source.history, id=source.id, about=source.about, groups=groups, files=(), offsets=())
        wanted = replace(wanted, files=tuple(source.files[name] for name in names))
        holders = {name: self._holder(name) for name in names}
        transfer.fetch(self._tenant.shelf.pool, self._keeper.peers, wanted, holders, optional=False)

    def _holder(self, name: str) -> Node:
        assert self._tenant.source
        holders = self._tenant.source.holders[name]
        return self._tenant.source.nodes[holders[self._tenant.rank % len(holders)]]

    def _to_holder(self, name: str, call: str, returns: Any, **arguments: Any) -> Any:
        assert self._tenant.source
        where = {
            "url": self._tenant.shelf.store.root,
            "history": self._tenant.source.history,
            "snapshot": self._tenant.source.id,
        }
        return self._keeper.peers.call(self._holder(name), call, returns, QUICK_S, **where, name=name, **arguments)

    def _to_hub(self, call: str, returns: Any, **arguments: Any) -> Any:
        hub, limit = self._keeper.peers.world.nodes[0], 3 * self._tenant.shelf.pool.settings.timeout
        return self._keeper.peers.call(
            hub, call, returns, limit, url=self._tenant.shelf.store.root, key=self._tenant.key, **arguments
        )
