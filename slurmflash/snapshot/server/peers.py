"""Calls to the keepers of the job, this node's own included."""

import threading
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from slurmflash.errors import SlurmflashError
from slurmflash.net.client import Client
from slurmflash.snapshot.format.model import Node, World

QUICK_S = 60  # for calls that touch no storage


class Peers:
    def __init__(self, name: str, direct: Mapping[str, Callable[..., Any]]) -> None:
        """`direct` answers calls to this node itself without a socket, and so without a timeout: none may wait."""
        self.name = name
        self._direct = direct
        self.token = ""
        self.world = World(generation=-1, nodes=())
        self.changed = threading.Condition()
        self._clients: dict[tuple[str, int], Client] = {}
        self._threads = ThreadPoolExecutor(1024, "peers")  # they start only when needed

    def enter(self, world: World) -> None:
        """Also ends any call to a node that is no longer there, which would else run into its timeout."""
        with self.changed:
            self.world = world
            for address in self._clients.keys() - {(node.address, node.port) for node in world.nodes}:
                self._clients.pop(address).close()
            self.changed.notify_all()

    def call(self, node: Node, name: str, returns: Any, timeout: float, /, **arguments: Any) -> Any:
        if node.name == self.name and name in self._direct:
            try:
                return self._direct[name](**arguments)
            except OSError as error:
                raise SlurmflashError(str(error)) from None
        with self.changed:
            if (address := (node.address, node.port)) not in self._clients:
                self._clients[address] = Client(f"node {node.name}", address, self.token)
            client = self._clients[address]
        return client.call(name, returns, timeout, **arguments)

    def each(
        self, nodes: Collection[Node], name: str, returns: Any, timeout: float, /, **common: Any
    ) -> tuple[dict[Node, Any], dict[Node, SlurmflashError]]:
        """Calls all at once: the answers, and the errors. A mapping gives each node's own arguments."""
        calls = nodes if isinstance(nodes, Mapping) else {node: {} for node in nodes}
        answers, errors = {}, {}

        def call(node: Node) -> None:
            try:
                answers[node] = self.call(node, name, returns, timeout, **common, **calls[node])
            except SlurmflashError as error:
                errors[node] = error

        list((map if len(calls) == 1 else self._threads.map)(call, calls))
        return {node: answers[node] for node in calls if node in answers}, errors
