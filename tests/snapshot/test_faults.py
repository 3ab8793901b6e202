"""Faults around the coordinator: spares, retention, deleted memory, stale connections and bad messages."""

import os
import shutil
import socket
import struct
import threading

import msgspec
import pytest
from harness import until
from harness.nodes import LocalNode, node, numbered, ranks  # noqa: F401
from msgspec.structs import replace

from slurmflash import Checkpointer, CheckpointError, should_stop
from slurmflash.errors import SlurmflashError, Superseded
from slurmflash.net import wire
from slurmflash.net.client import Client
from slurmflash.snapshot.coordinator import messages
from slurmflash.snapshot.coordinator.tracker import SaveReport
from slurmflash.snapshot.format.model import SessionKey, World
from slurmflash.snapshot.memory import pool
from slurmflash.snapshot.memory.home import remove_slot

# ruff: noqa: F811

ALL = range(4)


@pytest.fixture
def received(monkeypatch):
    """The requests that have come to a node over its port."""
    requests, receive = [], wire.receive

    def noted(connection, kind):
        message = receive(connection, kind)
        if connection.family == socket.AF_INET and isinstance(message, wire.Request):
            requests.append(message)
        return message

    monkeypatch.setattr(wire, "receive", noted)
    return requests


def test_no_persist_asks_a_spare_that_it_does_not_need(ranks, received, monkeypatch):
    monkeypatch.setenv("SLURMFLASH_GENERATION", str(ranks.restart(ranks=((0,), ()))))
    monkeypatch.setenv("SLURMFLASH_SOCKET", ranks.nodes[0]._home.socket)
    with Checkpointer(ranks.folder) as ckpt:
        ckpt.load({})
        assert received
        received.clear()
        for step in (1, 2):
            ckpt.save(step, numbered(step), persist=True)
    assert len(ranks.nodes[0].said("commit")) == 2 and not received


def test_persists_go_on_while_retention_hangs(node, monkeypatch):
    stuck, go_on, unlink = threading.Event(), threading.Event(), os.unlink

    def hanging(path, **options):
        if "step-1/commit" in str(path):
            stuck.set(), go_on.wait(60)
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", hanging)
    with node.open(keep=1, max_wait=20) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, numbered(step), persist=True)
            assert step != 2 or stuck.wait(30)
        ckpt.wait()
        assert len(node.said("commit")) == 5 and not node.said("retired")
        go_on.set()
    assert [path.name for path in node.folder.glob("step-*")] == ["step-5"]


def test_an_agent_that_comes_back_at_its_port_is_reached_at_the_first_try(node, tmp_path, shm, monkeypatch):
    other, accepted = LocalNode(tmp_path, shm, monkeypatch, "other"), []
    receive = wire.receive

    def noted(connection, kind):
        if connection.getsockname()[1] == other._node.port:
            accepted.append(connection)
        return receive(connection, kind)

    monkeypatch.setattr(wire, "receive", noted)
    for life in (1, 2):
        peer = replace(other._node, incarnation=str(life))
        node.server.enter(World(generation=life, nodes=(node._node, peer)))
        assert node.server.peers.call(peer, messages.ListFolders(), 5) == []
        accepted[-1].shutdown(socket.SHUT_RDWR)  # as its death does
    other.stop()


@pytest.mark.parametrize("overlap", [False, True])
def test_saves_persists_and_restarts_go_on_after_shared_memory_is_deleted(node, overlap):
    with node.open(overlap=overlap) as ckpt:
        for step in range(1, 13):
            ckpt.save(step, numbered(step), persist=step % 6 == 0)
            if step in (4, 11):
                ckpt.wait()
                node._home.path.rename(gone := node._home.path.with_name("gone"))
                shutil.rmtree(gone)
    assert len(node.said("commit")) == 2 and not node.said("persist_failed")
    assert "RemoveIPC" in node.said("warning")[0] and node.resume() == 12


def test_a_worker_that_connects_just_after_shared_memory_was_deleted_waits_for_the_repair(node):
    shutil.rmtree(node._home.path)
    threading.Timer(0.3, node.server.repair).start()
    with node.open() as ckpt:
        ckpt.save(1, numbered(1))
    assert "RemoveIPC" in node.said("warning")[0] and node.resume() == 1


def test_a_first_should_stop_waits_for_the_repair_too(node):
    shutil.rmtree(node._home.path)
    threading.Timer(0.3, node.server.repair).start()
    assert not should_stop() and node.server.asked


@pytest.fixture
def spilled(monkeypatch):
    """Shared memory has no room, so all slots lie in the checkpoint folder."""
    monkeypatch.setattr(pool, "room", lambda _: (0, "the test"))


def test_a_spilled_slot_that_was_deleted_is_replaced(node, spilled):
    with node.open() as ckpt:
        for step in range(1, 7):
            ckpt.save(step, numbered(step))
            ckpt.wait()
            deleted = [path.unlink() for path in node.folder.glob(".slurmflash-*.slot") if step == 3]
            assert deleted or step != 3
    assert node.reboot().resume() == 6


def test_freeing_a_slot_does_not_wait_for_a_disk_that_hangs(tmp_path, monkeypatch):
    (target := tmp_path / "on-disk").touch()
    (slot := tmp_path / "a.slot").symlink_to(target)
    go_on, unlink = threading.Event(), os.unlink
    monkeypatch.setattr(os, "unlink", lambda path: (path == target and go_on.wait(60), unlink(path)))
    remove_slot(slot)
    assert not slot.is_symlink() and target.exists()
    go_on.set()
    until(lambda: not target.exists(), "the file to go once the disk is back")


def test_the_final_flush_brings_back_no_older_step_that_the_script_deleted(node):
    node.fill([1, 2, 3])
    shutil.rmtree(node.folder)
    node.server.enter(World(generation=2, nodes=(replace(node._node, ranks=()),), finished=True))
    assert node.server.flush(2) == "" and not list(node.folder.glob("step-*"))


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_final_flush_fails_if_only_a_lost_node_may_have_saves(node, checkpoints):
    with socket.create_server(("127.0.0.1", 0)) as closed:
        lost = replace(node._node, name="lost", ranks=(), port=closed.getsockname()[1])
    node.server.enter(World(generation=1, nodes=(replace(node._node, ranks=()), lost), checkpoints=checkpoints))
    assert ("may not be committed: only lost may have it" in node.server.flush(1)) == checkpoints


def test_a_last_save_that_was_deleted_from_memory_is_named(node):
    with pytest.raises(CheckpointError, match=r"step 1 was not committed"), node.open() as ckpt:
        ckpt.save(1, numbered(1))
        ckpt.wait()
        for slot in node._home.path.glob("*/*.slot"):
            slot.unlink()
    node.server.enter(World(generation=9, nodes=(replace(node._node, ranks=()),), finished=True))
    assert node.server.flush(9).startswith("step 1 was not committed")


def test_a_malformed_oversized_or_late_message_is_dropped_with_one_event_and_harms_nothing(node):
    ckpt = node.open()
    ckpt.save(1, numbered(1)), ckpt.wait()
    client, cache = Client("here", (node._node.address, node._node.port), "token"), node.server.caches()[0]
    status, url = cache.session.status, cache.url

    def raw(data, length=None):
        with client._connect(5) as connection:
            connection.sendall(struct.pack("<I", length or len(data)) + data)
            connection.recv(1000)

    def late(request):
        with pytest.raises(Superseded):
            client.call(request, 5)

    emptied = replace(status, holds=(), whole=9)
    for count, send in enumerate(
        [
            lambda: raw(b"\xff{"),
            lambda: raw(b'["obey", {}]'),
            lambda: raw(msgspec.json.encode(messages.Hold(url, "none", (), 99))),
            lambda: raw(b"", wire.LONGEST + 1),
            lambda: late(messages.Hold(url, emptied, (), 0)),
            lambda: late(messages.Hold(url, replace(emptied, key=SessionKey(0, 0)), (), 99)),
            lambda: late(messages.TakeInventory(cache.pool.settings, status.key, (0,), "here", 0)),
            lambda: client.call(messages.ReportSaves(url, SessionKey(0, 0), (SaveReport(0, 2, 2),)), 5),
            lambda: client.call(messages.ReportSaves(url, status.key, (SaveReport(7, 2, 2),)), 5),
        ],
        1,
    ):
        send()
        until(lambda count=count: len(node.said("dropped")) == count, f"event {count}", 10)
    with pytest.raises(SlurmflashError, match="was dropped"):  # only the coordinator itself may ask that
        client.call(messages.DiscardPersist(cache.pool.settings, status.holds[0], "step-1"), 5)
    assert set(cache.session.status.holds) == set(status.holds) and cache.session.status.whole == status.whole
    assert node.resume() == 1 and node.resumed.source == "memory"


def test_a_node_speaks_for_its_ranks(ranks, received, monkeypatch):
    monkeypatch.setattr("slurmflash.snapshot.server.cache._GATHER_S", 30)
    ranks.open(mirrors=0)
    for rank in ALL:
        ranks[rank].load({})
    for rank in ALL:
        ranks[rank].save(1, numbered(1))
    ranks[3].wait()
    assert [len(sent.reports) for sent in received if isinstance(sent, messages.ReportSaves) and sent.reports] == [2]
    assert sum(isinstance(sent, messages.FindSource) for sent in received) == 1
