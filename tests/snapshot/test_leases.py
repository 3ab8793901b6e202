"""How a save gets its slot. A short one has it leased by the save before."""

import os
import threading

import pytest
import torch
from harness import until
from harness.nodes import node, numbered, ranks  # noqa: F401

from slurmflash import CheckpointError, replicated
from slurmflash.config.ckpt import Ckpt
from slurmflash.errors import PeerError
from slurmflash.net import wire
from slurmflash.snapshot.format.model import SessionKey, SessionStatus
from slurmflash.snapshot.memory.pool import Pool

# ruff: noqa: F811

ALL = range(4)


@pytest.fixture
def calls(monkeypatch):
    """Those that the test's own thread makes."""
    made, send = [], wire.send

    def noted(connection, message):
        if threading.current_thread() is threading.main_thread():
            made.append(type(message).__name__)
        send(connection, message)

    monkeypatch.setattr(wire, "send", noted)
    return made


def pool_of(node):
    return node.server.caches()[0].pool


def warm_up(savers, pools, state):
    """Saves steps 1 to 3, each once the last is whole and all slots are ready."""
    for step in (1, 2, 3):
        for saver in savers:
            saver().save(step, state(step))
        for saver in savers:
            saver().wait()
        until(lambda: all(len(pool().paths(rank)) >= 3 for rank, pool in enumerate(pools)), "three slots a rank")
        until(lambda: all(len(set(pool()._status.holds)) == 1 for pool in pools), "the coordinator to hold one step")


@pytest.fixture
def steady(node):
    with node.open(mirrors=0) as ckpt:
        warm_up([lambda: ckpt], [lambda: pool_of(node)], numbered)
        yield ckpt


def test_a_short_save_is_one_call_unless_it_persists_or_has_outgrown_its_slot(node, steady, calls):
    for step, size, persist, expected in [
        (4, 64, False, ["SealSlot"]),
        (5, 64, True, ["LeaseSlot", "SealSlot"]),
        (6, 100, False, ["SealSlot"]),
        (7, 1 << 20, False, ["LeaseSlot", "SealSlot"]),
    ]:
        calls.clear()
        steady.save(step, numbered(step, size), persist=persist)
        assert calls == expected, step
        steady.wait()
    assert steady.load(state := numbered(0, 1 << 20)) == 7 and state["x"].eq(7).all()


def test_a_worker_that_dies_while_it_copies_into_a_slot_leased_ahead_loses_only_that_save(node, steady, monkeypatch):
    def dies(connection, message, send=wire.send):
        if type(message).__name__ == "SealSlot":
            raise KeyboardInterrupt
        send(connection, message)

    with monkeypatch.context() as patches, pytest.raises(KeyboardInterrupt), steady:
        patches.setattr(wire, "send", dies)
        steady.save(4, numbered(4))
    found = Pool(pool_of(node)._folder, pool_of(node).settings, None).seals()  # as by the next agent
    assert sorted(seal.id.step for seal in found) == [2, 3]
    assert node.resume() == 3


def test_a_load_between_saves_ends_the_lease(node, steady, calls):
    assert steady.load(numbered(0)) == 3
    calls.clear()
    steady.save(4, numbered(4))
    assert calls == ["LeaseSlot", "SealSlot"]
    steady.close()
    until(lambda: not any(slot.pins for slot in pool_of(node)._slots), "all slots to be let go")
    assert node.reboot().resume() == 4


def test_a_slot_that_is_leased_after_its_worker_has_gone_is_let_go(node, steady, monkeypatch):
    take, taken = Pool.take, []

    def late(pool, *arguments):
        steady._session.link.close()
        until(lambda: not node.server.clients, "the server to notice")
        taken.append(take(pool, *arguments))
        return taken[0]

    monkeypatch.setattr(Pool, "take", late)
    with pytest.raises(PeerError, match="no answer to `LeaseSlot`"), steady:
        steady.save(4, numbered(4), persist=True)
    until(lambda: taken and not taken[0].pins, "the slot to be let go")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_of_a_saver_is_refused_before_it_writes(node, steady):
    later = numbered(99)
    if not (child := os.fork()):
        try:
            steady.save(99, later)
        except CheckpointError as error:
            os._exit(0 if "not in a fork" in str(error) else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    steady.save(4, numbered(4))
    assert steady.load(state := numbered(0)) == 4 and state["x"].eq(4).all()


def test_no_slot_is_leased_ahead_while_a_neighbour_lacks_its_own(shm):
    pool = Pool(shm, Ckpt(), None)
    pool.obey(SessionStatus(key=SessionKey(0, 0), attempt=0, history=""), (0, 1))
    for rank in (0, 0, 0, 1, 1, 1):
        assert not pool.take_ahead(100, 0)
        pool.prepare(100, rank, 3)
    assert pool.take_ahead(100, 0)


def shared(step):
    return {"x": replicated(torch.full((1024, 1024), float(step)))}


@pytest.fixture
def sharing(ranks):
    ranks.open(mirrors=0)
    savers = [lambda rank=rank: ranks[rank] for rank in ALL]
    warm_up(savers, [lambda rank=rank: pool_of(ranks.nodes[rank // 2]) for rank in ALL], shared)
    return ranks


def test_a_rank_copies_the_share_that_a_neighbour_has_dropped(sharing, calls):
    for rank in (1, 3):
        sharing[rank].save(4, {})
    calls.clear()
    for rank in (0, 2):
        sharing[rank].save(4, shared(4))
    assert calls == ["ShareGroups", "KeepFiles", "LeaseExtraSlot", "SealSlot"] * 2
    for rank in ALL:
        sharing[rank].wait()
    sharing.open()
    assert sharing[0].load(state := shared(0)) == 4 and state["x"].value.eq(4).all()


def test_all_ranks_may_change_their_replicated_state_at_once(sharing):
    for rank in ALL:
        sharing[rank].save(4, {"y": shared(4)["x"]})
    for rank in ALL:
        sharing[rank].wait()
    sharing.open()
    assert sharing[3].load(state := {"y": shared(0)["x"]}) == 4 and state["y"].value.eq(4).all()


def test_a_save_without_a_call_of_lease_still_hears_that_the_ranks_disagree(sharing, calls):
    sharing[2].save(4, shared(4)), sharing[3].save(5, shared(5))
    until(lambda: sharing.nodes[0].server.caches()[0].session.status.problem, "the coordinator to notice")
    calls.clear()
    with pytest.raises(CheckpointError, match="different steps"):
        sharing[0].save(4, shared(4))
    assert "LeaseSlot" not in calls
