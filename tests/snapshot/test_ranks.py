"""Several ranks on two nodes, in an order that the test chooses."""

import pytest
from harness.nodes import numbered, ranks  # noqa: F401

from slurmflash import CheckpointError, StateError
from slurmflash.snapshot.coordinator.tracker import SaveReport, SaveTracker

# ruff: noqa: F811

ALL = range(4)


def test_a_rank_that_does_not_save_gets_the_newest_step_whenever_it_loads(ranks):
    ranks.open(ranks=[0])
    assert ranks[3].load({}) is None and ranks[0].load({}) is None
    for step in range(1, 9):
        ranks[0].save(step, numbered(step))
        for rank in (1, 3):
            assert ranks[rank].load(state := numbered(0)) == step and state["x"].eq(step).all()
    assert ranks[0].load(state) == ranks[2].load(state) == 8


def test_ranks_far_apart_save_the_same_calls_and_at_once_when_the_job_must_stop(ranks):
    ranks.open(every="50ms")
    saved = [[step for step in range(1, 300) if ranks[rank].save(step, numbered(step))] for rank in (3, 0, 2, 1)]
    assert all(theirs == saved[0] for theirs in saved) and 1 <= len(saved[0]) < 299

    ranks.open(every="1h")
    assert [ranks[0].save(step, {}) for step in (1, 2)] == [True, False]
    ranks.nodes[0].server.parking = True
    later = [ranks[2].save(step, {}) for step in range(1, 10)]
    assert later[:2] == [True, False] and all(later[4:])


def test_all_ranks_roll_back_to_the_same_step_and_stay_there(ranks):
    ranks.open()
    for step in range(1, 5):
        for rank in ALL:
            ranks[rank].save(step, numbered(step) | {"rank": rank}, persist=step == 2)
    for rank in (2, 0, 3, 1):
        assert ranks[rank].rollback(state := numbered(0) | {"rank": None}) == 2
        assert (state["step"], state["rank"], ranks[rank].resumed.abandoned) == (2, rank, 4)
    ranks.open()
    assert [ranks[rank].load(state) for rank in ALL] == [2] * 4


def test_ranks_that_disagree_are_shown_both_sides(ranks):
    ranks.open()
    with pytest.raises(CheckpointError, match=r"different steps.*rank 0 gave step 1 and rank 1 gave step 2"):
        ranks[0].save(1, {})
        ranks[1].save(2, {})
        ranks[0].wait()


def test_all_missing_ranks_are_named_when_only_one_has_ended_yet():
    tracker = SaveTracker((0, 1, 2))
    tracker.record(SaveReport(0, serial=1, step=7), 0), tracker.record(SaveReport(2), 0)
    assert tracker.problem(0, 9)[0].startswith("rank 2 ended without saving step 7 (in all, ranks 1, 2 lack step 7)")


def test_a_persist_that_only_one_rank_asked_for_fails_the_last_flush(ranks):
    ranks.open()
    ranks[0].save(10, {}, persist=True)
    failure = ranks.nodes[0].server.flush(ranks.restart(ranks=((), ()), finished=True))
    assert failure.startswith("step 10 was not committed: ranks 1, 2, 3 never saved step 10")


def test_a_stop_in_the_middle_of_a_persist_is_reported_but_fails_no_job(ranks):
    ranks.open()
    ranks[0].save(10, {}, persist=True)
    assert ranks.nodes[0].server.flush(ranks.restart(ranks=((), ()))) == ""
    said = "step 10 was not committed: the workers were stopped before ranks 1, 2, 3 saved it"
    assert said in ranks.nodes[0].said("persist_failed")


def test_state_that_differs_between_ranks_is_refused_by_name_at_another_size(ranks, monkeypatch):
    ranks.open()
    for rank in ALL:
        ranks[rank].save(1, {"same": numbered(7), "own": numbered(rank)["x"]}, persist=True)
    ranks[0].wait()
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    with ranks.nodes[0].reboot().open() as ckpt:
        with pytest.raises(StateError, match=r"own differs between the ranks.*skip=\['own'\]"):
            ckpt.load(state := {"same": numbered(0), "own": numbered(0)["x"]})
        assert ckpt.load(state, skip=["own"]) == 1 and state["same"]["x"].eq(7).all()
