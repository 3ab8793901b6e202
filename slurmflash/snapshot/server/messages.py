"""The requests that a checkpoint server answers, other than the coordinator's. In brackets is the answer's type."""

from typing import Literal

from msgspec import Struct

from slurmflash.net.wire import Request
from slurmflash.snapshot.coordinator.cadence import Turn
from slurmflash.snapshot.coordinator.messages import OpenSession
from slurmflash.snapshot.format.model import File, Peer, Place, Rewind, Seal, SessionStatus, SnapshotId, Source, World
from slurmflash.snapshot.server.sharing import Shares

REPAIR_S = 4  # an idle server makes its socket again within this time, if that has been deleted


class Opened(Struct, frozen=True):
    status: SessionStatus
    neighbours: tuple[int, ...]  # the ranks on this node


class Lease(Struct, frozen=True):
    path: str
    size: int
    layout: str
    persist: bool  # false if the persist had to be given up
    owned: list[str]  # this rank's slots; it may unmap any others


class Sealed(Struct, frozen=True):
    park: bool
    next: Lease | None  # for the next save, which then takes only the request that seals it
    differing: list[str]  # tensors that have been found to differ between their replicas, since the last answer


class Filled(Struct, frozen=True):
    """What a worker has put into an extra slot."""

    path: str
    files: tuple[File, ...]
    offsets: tuple[int, ...]


# From a worker.


class AnchorClient(Request[None], frozen=True):
    """The Checkpointer of this name lives as long as this connection."""

    name: str


class JoinClient(Request[None], frozen=True):
    """This is a further connection of that Checkpointer."""

    name: str


class OpenFolder(Request[Opened], frozen=True):
    session: OpenSession
    rank: int


class AskTurn(Request[Turn], frozen=True):
    call: int


class RecordEvent(Request[None], frozen=True):
    kind: str
    text: str


class ShareGroups(Request[dict[str, list[int]]], frozen=True):
    """Claims a rank's share of each group. Answered with the other files that it must copy, as no other rank does."""

    serial: int
    shares: Shares
    patience: float  # seconds to wait for the other ranks' claims
    last: bool  # the rank has no more groups in this save


class KeepFiles(Request[list[str]], frozen=True):
    """Answered with those that lie in extra slots already. They stay until the next `SealSlot`."""

    names: list[str]


class LeaseExtraSlot(Request[str], frozen=True):
    """For files that are named by their bytes: frozen ones, or another rank's share. Answered with its path."""

    size: int


class PrepareSlots(Request[list[str]], frozen=True):
    url: str
    rank: int
    size: int
    count: int


class TrimSlots(Request[None], frozen=True):
    pass


class LeaseSlot(Request[Lease], frozen=True):
    serial: int
    step: int
    size: int
    persist: bool


class SealSlot(Request[Sealed | None], frozen=True):
    """None asks for the save to be made again, as a slot was deleted."""

    path: str
    seal: Seal
    layout: str
    extras: list[Filled]
    ahead: int  # bytes to lease for the next save, if a slot is free
    repeatable: bool
    losses: tuple[tuple[int, float | None], ...] = ()


class GetLastSealed(Request[int], frozen=True):
    pass


class AwaitCommits(Request[str], frozen=True):
    """Waits for the persists up to a save, with `flush` also of the save itself. Answered with the last failure."""

    serial: int
    flush: bool


class GetSource(Request[Source | None], frozen=True):
    rewind: Rewind | None  # the choice of a client that only reads


class LocateFiles(Request[dict[str, Place]], frozen=True):
    """Where files of the source lie on this node. They stay until `EndLoad`, or the next save."""

    names: list[str] | None  # to be fetched if need be. None: all that are here already


class ReadSource(Request[None], frozen=True):
    name: str
    start: int
    length: int


class DigestSource(Request[list[str]], frozen=True):
    name: str
    spans: list[tuple[int, int]]


class EndLoad(Request[list[str]], frozen=True):
    """Answered with this rank's own slots, which are worth keeping mapped."""

    origin: str
    seconds: float


class NoteOwnCheckpoint(Request[None], frozen=True):
    """Rank 0 has saved or loaded a checkpoint by its framework's own means."""

    event: Literal["commit", "restore"]
    step: int
    path: str
    seconds: float
    bytes: int = 0


class ShouldStop(Request[bool], frozen=True):
    told: bool


# From a worker to a saver process.


class AttachSaver(Request[Peer | None], frozen=True):
    """None if this saver is busy with another job."""

    token: str
    address: str


class EnterWorld(Request[None], frozen=True):
    world: World


class CloseSaver(Request[None], frozen=True):
    pass


# From another node.


class FileInMemory(Struct, frozen=True):
    url: str
    history: str
    snapshot: SnapshotId
    name: str


class ReadFile(Request[None], frozen=True):
    file: FileInMemory
    start: int = 0
    length: int | None = None


class DigestFile(Request[list[str]], frozen=True):
    file: FileInMemory
    spans: list[tuple[int, int]]
