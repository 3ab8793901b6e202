"""What a keeper answers on the peer port, to holders of the run's token."""

from slurmflash.config.ckpt import Ckpt
from slurmflash.net.server import Bulk, Service, remote
from slurmflash.snapshot.coordinator.cadence import Turn
from slurmflash.snapshot.coordinator.tracker import Report
from slurmflash.snapshot.format.model import Node, Rewind, Seal, SessionKey, SnapshotId, Source, Status
from slurmflash.snapshot.server import transfer
from slurmflash.snapshot.server.checkpoint_server import Keeper
from slurmflash.snapshot.storage.catalog import Marker, checksum


class PeerService(Service):
    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper

    # From the shelves to the hub.

    @remote
    def open(
        self, settings: Ckpt, key: SessionKey, savers: tuple[int, ...], rewind: Rewind | None, guest: bool
    ) -> Status:
        return self._keeper.open_hub(settings, key, savers, rewind, guest=guest).open()

    @remote
    def turn(self, url: str, key: SessionKey, call: int) -> Turn:
        return self._keeper.hub(url, key).turn(call, urgent=self._keeper.parking)

    @remote
    def source(self, url: str, key: SessionKey) -> Source | None:
        return self._keeper.hub(url, key).source()

    @remote
    def lend(self, url: str, key: SessionKey, rewind: Rewind | None) -> Source | None:
        return self._keeper.hub(url, key).lend(rewind)

    @remote
    def give_back(self, url: str, key: SessionKey, snapshot: SnapshotId) -> None:
        self._keeper.hub(url, key).lender.give_back(snapshot)

    @remote
    def report(self, url: str, key: SessionKey, reports: list[Report]) -> None:
        self._keeper.report(url, key, reports)

    @remote
    def flush(self, url: str, key: SessionKey) -> str:
        return self._keeper.hub(url, key).flush()

    # From the hub to the shelves.

    @remote
    def folders(self) -> list[Ckpt]:
        return [shelf.pool.settings for shelf in self._keeper.shelves() if shelf.pool.seals()]

    @remote
    def survey(self, settings: Ckpt, key: SessionKey, savers: tuple[int, ...]) -> list[Seal]:
        node = self._keeper.node(key.generation)
        here = set(savers).intersection(node.ranks if node else ())
        return self._keeper.shelf_for(settings).survey(settings, key, here)

    @remote
    def obey(self, url: str, status: Status, asked: list[SnapshotId]) -> list[SnapshotId]:
        return self._keeper.obey(url, status, asked)

    @remote
    def holdings(self, url: str, snapshot: SnapshotId | None) -> list[Seal]:
        shelves = [shelf for shelf in self._keeper.shelves() if shelf.store.root == url]
        return [seal for shelf in shelves for seal in shelf.pool.seals(snapshot)]

    @remote
    def write(self, url: str, history: str, folder: str, marker: Marker) -> None:
        shelf = self._keeper.shelf(url)
        transfer.write(shelf.pool, history, shelf.store, folder, marker, self._keeper.name)

    @remote
    def download(self, url: str, folder: str, wanted: Seal) -> None:
        shelf = self._keeper.shelf(url)
        transfer.download(shelf.pool, shelf.store, folder, wanted)

    @remote
    def mirror(self, url: str, key: SessionKey, wanted: Seal, holders: dict[str, Node]) -> bool:
        shelf = self._keeper.shelf(url)
        shelf.current(key)
        return transfer.fetch(shelf.pool, self._keeper.peers, wanted, holders, optional=True)

    # From shelf to shelf.

    @remote
    def read(
        self, url: str, history: str, snapshot: SnapshotId, name: str, start: int = 0, length: int | None = None
    ) -> Bulk:
        return Bulk(self._keeper.shelf(url).pool.reading(history, snapshot, name, start, length))

    @remote
    def digests(
        self, url: str, history: str, snapshot: SnapshotId, name: str, spans: list[tuple[int, int]]
    ) -> list[str]:
        with self._keeper.shelf(url).pool.reading(history, snapshot, name) as view:
            return [checksum(view[start : start + length]) for start, length in spans]
