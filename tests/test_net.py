import errno
import socket

import pytest

from slurmflash.errors import CheckpointError, PeerError, SlurmflashError, UsageError
from slurmflash.net import address, wire
from slurmflash.net.client import Client
from slurmflash.net.server import RequestServer, Service, remote


class Double(wire.Request[int], frozen=True):
    number: int


class Doubler(Service):
    @remote
    def double(self, request: Double) -> int:
        if (number := request.number) < 0:
            raise CheckpointError("negative")
        return 2 * number * number // number


@pytest.fixture
def port():
    listener = address.listen("127.0.0.1")
    server = RequestServer(listener, Doubler, lambda: "the token")
    yield listener.getsockname()
    server.close()


def test_the_port_outlives_a_shortage_of_descriptors():
    class Short(socket.socket):
        def accept(self):
            if faults:
                raise OSError(faults.pop(), "too many open files")
            return super().accept()

    faults, listener = [errno.EMFILE], Short(fileno=address.listen("127.0.0.1").detach())
    server = RequestServer(listener, Doubler, lambda: "the token")
    assert Client("peer", listener.getsockname(), "the token").call(Double(2), 5) == 4 and not faults
    server.close()


def test_the_peer_port_answers_only_holders_of_the_token(port):
    client = Client("peer", port, "the token")
    assert client.call(Double(2), 5) == 4
    with pytest.raises(CheckpointError, match="negative"):
        client.call(Double(-1), 5)
    with pytest.raises(SlurmflashError, match=r"(?s)`Double` failed.*ZeroDivisionError"):
        client.call(Double(0), 5)
    with pytest.raises(PeerError, match=rf"peer at 127.0.0.1:{port[1]}: the connection was closed"):
        Client("peer", port, "a guess").call(Double(2), 5)


def test_a_silent_peer_is_named_after_the_deadline():
    with address.listen("127.0.0.1") as silent, pytest.raises(PeerError, match=r"n3 at .* did not answer `Double`"):
        Client("n3", silent.getsockname(), "t").call(Double(1), 0.05)


def test_data_that_changes_on_the_way_is_noticed():
    ours, theirs = socket.socketpair()
    wire.send_bulk(ours, memoryview(b"data"))
    ours.sendall(theirs.recv(100).replace(b"data", b"date"))
    with pytest.raises(ConnectionError, match="checksum"):
        wire.receive_bulk(theirs, memoryview(bytearray(4)))


@pytest.mark.parametrize(
    ("host_resolves_to", "options", "expected"),
    [
        ("10.0.0.1", {}, "10.0.0.1"),
        ("127.0.1.1", {}, "10.0.1.1"),
        ("", {}, "10.0.1.1"),
        ("10.0.0.1", {"interface": "ib0"}, "10.0.2.1"),
        ("10.0.0.1", {"alone": True}, "127.0.0.1"),
    ],
)
def test_which_address_peers_are_given(monkeypatch, host_resolves_to, options, expected):
    own = {"127.0.0.1": "lo", "10.0.0.1": "eth0", "10.0.1.1": "eth1", "10.0.2.1": "ib0"}
    monkeypatch.setattr(address, "interfaces", lambda: own)
    monkeypatch.setattr(address, "resolve", lambda name: host_resolves_to)
    monkeypatch.setattr(address, "_default_interface", lambda: "eth1")
    assert address.choose(**options) == expected
    with pytest.raises(UsageError, match=r"agent.interface=ib1 .*ib0 \(10.0.2.1\)"):
        address.choose(interface="ib1")
