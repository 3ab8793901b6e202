"""A worker's connection to its node's checkpoint server: the agent's, or else a saver process that it starts."""

import os
import secrets
import socket
import subprocess
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import msgspec
import torch.distributed as dist
from msgspec.structs import replace

from slurmflash.bundled import module_command
from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import CheckpointError, PeerError
from slurmflash.net import address, wire
from slurmflash.net.client import Client
from slurmflash.proc.exits import describe_exit
from slurmflash.snapshot.coordinator.messages import QUICK_S
from slurmflash.snapshot.format.model import Peer, World, name_ranks
from slurmflash.snapshot.memory.home import digest, home_path
from slurmflash.snapshot.server import messages

_SAVER_START_S = 60
_clients: weakref.WeakSet[Client] = weakref.WeakSet()
_connections: Counter[str] = Counter()  # of this process, for each checkpoint folder
_token = secrets.token_hex(16)


def _after_fork() -> None:
    """A data loader's child must not keep the connection open, or the server misses the worker's death."""
    global _token
    _token = secrets.token_hex(16)
    for client in _clients:
        client.forget()


os.register_at_fork(after_in_child=_after_fork)


def client_for(path: str) -> Client:
    _clients.add(client := Client("this node's checkpoint server", path))
    return client


def agent_client(path: str) -> Client:
    """If shared memory has just been deleted, the agent is about to make it again. Else a call says what is wrong."""
    deadline = time.monotonic() + messages.REPAIR_S + 1
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.05)
    return client_for(path)


def agent_socket() -> str | None:
    return os.environ.get("SLURMFLASH_SOCKET")


def identity() -> tuple[int, int]:
    """This process's rank, and the world size."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


class _Joining(Client):
    """An exception that interrupts a call costs its connection. The next one finds the same session."""

    def __init__(self, path: str, name: str) -> None:
        super().__init__("this node's checkpoint server", path)
        self._name = name

    def _connect(self, timeout: float) -> socket.socket:
        connection = super()._connect(timeout)
        connection.settimeout(timeout)
        wire.send(connection, messages.JoinClient(self._name))
        if (answer := wire.receive(connection, tuple[str, Any]))[0]:
            connection.close()
            raise ConnectionError(answer[1])
        return connection


@dataclass(frozen=True)
class Link:
    anchor: Client  # its hanging up tells the server that the Checkpointer has gone
    client: Client
    socket: str
    generation: int
    attach: Callable[[], Client] | None  # gives another anchor at the same saver; None under an agent

    @classmethod
    def over(cls, anchor: Client, path: str, generation: int, attach: Callable[[], Client] | None) -> "Link":
        anchor.call(messages.AnchorClient(name := secrets.token_hex(8)), QUICK_S)
        _clients.add(client := _Joining(path, name))
        return cls(anchor, client, path, generation, attach)

    @property
    def managed(self) -> bool:
        return self.attach is None

    def close(self) -> None:
        self.client.close()
        self.anchor.close()


def connect(settings: Ckpt, rank: int, world_size: int, savers: tuple[int, ...], beside: Link | None) -> Link:
    """`beside` is the link of a Checkpointer that has the same folder open in this process."""
    if path := agent_socket():
        return Link.over(agent_client(path), path, int(os.environ["SLURMFLASH_GENERATION"]), None)
    if beside and beside.attach:
        return Link.over(beside.attach(), beside.socket, beside.generation, beside.attach)
    generation = _connections[settings.dir]
    _connections[settings.dir] += 1
    board = _Board(settings, generation) if world_size > 1 else None
    token = _token
    if board:
        if rank == savers[0]:
            board.post("token", rank, token)
        token = board.read("token", savers[:1], str)[0]
    alone = world_size == int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    own_address = address.choose(interface=os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")[0], alone=alone)
    client, path, node = _attach(settings, token, own_address)
    nodes = [node]
    if board:
        board.post("node", rank, node)
        nodes = board.read("node", savers, Peer)
    ranks: dict[Peer, list[int]] = {}
    for saver, where in zip(savers, nodes, strict=True):
        ranks.setdefault(where, []).append(saver)
    world = World(
        generation=generation, nodes=tuple(replace(n, ranks=tuple(r)) for n, r in ranks.items()), managed=False
    )
    client.call(messages.EnterWorld(world), QUICK_S)
    return Link.over(client, path, generation, partial(_attach_again, path, token, own_address))


def _attach_again(path: str, token: str, own_address: str) -> Client:
    (client := client_for(path)).call(messages.AttachSaver(token, own_address), QUICK_S)
    return client


class _Board:
    """Where ranks without agents find each other's savers: torch's own key-value store."""

    def __init__(self, settings: Ckpt, generation: int) -> None:
        self._timeout = timedelta(seconds=settings.saver_timeout)
        restart = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._prefix = f"slurmflash/{restart}/{digest(settings.dir)}/{generation}"
        if dist.is_initialized():
            self._store = dist.distributed_c10d._get_default_store()
        elif os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self._store = next(dist.rendezvous("env://", timeout=self._timeout))[0]
        else:
            raise CheckpointError("with several ranks, call init_process_group before making a Checkpointer")

    def post(self, what: str, rank: int, value: Any) -> None:
        self._store.set(f"{self._prefix}/{what}/{rank}", msgspec.json.encode(value).decode())

    def read(self, what: str, ranks: tuple[int, ...], kind: Any) -> list[Any]:
        keys = [f"{self._prefix}/{what}/{rank}" for rank in ranks]
        try:
            self._store.wait(keys, self._timeout)
        except dist.DistStoreError:
            missing = [rank for rank, key in zip(ranks, keys, strict=True) if not self._store.check([key])]
            raise CheckpointError(
                f"{name_ranks(missing)} made no Checkpointer within {self._timeout.total_seconds():g} s "
                "(saver_timeout). Every rank must make one, unless Checkpointer(ranks=[...]) names the savers"
            ) from None
        return [msgspec.json.decode(self._store.get(key), type=kind) for key in keys]


def _attach(settings: Ckpt, token: str, own_address: str) -> tuple[Client, str, Peer]:
    name = socket.gethostname()
    home = home_path(settings.shm_dir, settings.dir, f"{name}.saver")
    saver: subprocess.Popen[bytes] | None = None
    deadline = time.monotonic() + _SAVER_START_S
    while True:
        client = client_for(str(home / "socket"))
        try:
            if node := client.call(messages.AttachSaver(token, own_address), QUICK_S):
                return client, str(home / "socket"), node
            # Another job here uses the same folder, say training while this one evaluates.
            client.close()
            home, saver = home_path(settings.shm_dir, settings.dir + token, f"{name}.saver"), None
        except PeerError as error:
            status = saver.returncode if saver else 0
            if status or time.monotonic() > deadline:
                why = f"it exited with status {status}" if status else f"after {_SAVER_START_S} s, {error}"
                raise CheckpointError(f"the saver process for {home} did not start: {why}") from None
            if status == 0:
                command = [*module_command("slurmflash.snapshot.server.saver"), str(home), name]
                saver = subprocess.Popen(
                    command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, start_new_session=True
                )
                threading.Thread(target=_report_death, args=(saver, name), name="saver", daemon=True).start()
            time.sleep(0.02)


def _report_death(saver: "subprocess.Popen[bytes]", host: str) -> None:
    if status := saver.wait():
        os.write(2, f"[slurmflash] the saver process on {host} died: {describe_exit(status)}\n".encode())
