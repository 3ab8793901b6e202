"""Which steps are saved, kept and resumed: cadence, retention, the archive and going back."""

import os
import random
import shutil
import threading
import time

import pytest
import torch
from harness import until
from harness.nodes import node, numbered  # noqa: F401

from slurmflash import CheckpointError
from slurmflash.errors import UsageError
from slurmflash.snapshot.coordinator.cadence import Cadence
from slurmflash.snapshot.storage import catalog, leases
from slurmflash.store import open_store

# ruff: noqa: F811


def steps(folder):
    return [commit.step for commit in catalog.scan(open_store(str(folder))).commits]


def folders(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def test_the_last_the_periodic_and_the_pinned_stay_and_so_do_other_peoples_files(node):
    with node.open(keep=2, keep_every=4) as ckpt:
        for step, pin in enumerate([None, "best", "warm", None, "best", None, None, None, None, None], 1):
            ckpt.save(step, numbered(step), persist=True, pin=pin)
            if step == 1:
                ckpt.wait()
                (note := next(node.folder.glob("step-1/0.1-*")) / "notes.txt").write_text("mine")
        with pytest.raises(UsageError, match=r"a pin is a letter.*'\.\./x'"):
            ckpt.save(11, numbered(11), pin="../x")
    assert steps(node.folder) == [3, 4, 5, 8, 9, 10]
    assert folders(node.folder) == [1, 3, 4, 5, 8, 9, 10]
    assert [path for path in node.folder.glob("step-1/**/*") if path.is_file()] == [note]
    with node.reboot().open() as ckpt:
        assert (ckpt.load(state := numbered(0), step="best"), state["step"]) == (5, 5)
        assert ckpt.load(state) == 10, "reading an older step abandons nothing"


def test_a_commit_stays_while_it_is_read_but_not_for_a_dead_reader(node):
    node.fill([1], keep=1)
    with leases.reading(open_store(str(node.folder)), 1):
        (node.folder / ".readers/2-1000-0123abcd").touch()
        node.fill([2, 3], keep=1)
        assert folders(node.folder) == steps(node.folder) == [1, 3]
    node.fill([4], keep=1)
    assert folders(node.folder) == [4] and not list((node.folder / ".readers").iterdir())


def test_a_reader_that_comes_as_the_record_goes_keeps_the_files(node, monkeypatch):
    node.fill([1], keep=1)
    unlink = os.unlink

    def late_reader(path, **options):
        if "step-1/commit" in str(path):
            open_store(str(node.folder)).put(f".readers/1-{int(time.time()) + 99}-0123abcd", b"")
        unlink(path, **options)

    monkeypatch.setattr(os, "unlink", late_reader)
    node.fill([2], keep=1)
    assert steps(node.folder) == [2] and list(node.folder.glob("step-1/*/rank-0.distcp"))


def test_chosen_commits_reach_the_archive_and_wait_for_it(node, tmp_path):
    (archive := tmp_path / "archive").write_text("in the way")
    options = {"keep": 1, "archive": archive, "archive_every": 3}
    with node.open(**options) as ckpt:
        for step in range(1, 6):
            ckpt.save(step, numbered(step), persist=True, pin="best" if step == 2 else None)
    assert steps(node.folder) == [2, 3, 5] and "cannot archive" in node.said("warning")[0]
    archive.unlink()
    node.reboot().fill([6, 7], **options)
    assert (steps(node.folder), steps(archive)) == ([2, 7], [2, 3, 6])
    assert node.reboot().resume(archive) == 6
    assert node.resume(archive, resume_from="best") == 2


def test_rollback_abandons_later_steps_in_memory_and_in_storage(node):
    ckpt = node.open(max_rollbacks=2)
    ckpt.load(state := numbered(0))
    for step in range(1, 8):
        state["x"] += 1
        state["step"] = step
        ckpt.save(step, state, persist=step % 2 == 0)
    assert (ckpt.rollback(), state["step"], state["x"][0]) == (6, 6, 6)
    assert (ckpt.resumed.rollback, ckpt.resumed.abandoned, ckpt.resumed.rollbacks) == (True, 7, 1)
    assert (ckpt.rollback(to=5), state["step"]) == (4, 4)
    with pytest.raises(CheckpointError, match=r"rolled back 2 times.*ckpt\.max_rollbacks"):
        ckpt.rollback()
    assert folders(node.folder) == [2, 4, 6] and steps(node.folder) == [2, 4]

    assert node.resume() == 4 and node.resumed.rollback, "a restart right after it must skip the data too"
    shutil.rmtree(node.folder / ".attempts")
    assert node.reboot().resume() == 4
    node.fill([5])
    assert node.resume() == 5 and (node.resumed.rollback, node.resumed.rollbacks) == (False, 2)
    assert folders(node.folder) == [2, 4, 5]


def test_rollback_without_a_commit_uses_memory_or_says_that_there_is_nothing(node):
    with node.open() as ckpt:
        with pytest.raises(CheckpointError, match="the steps at hand are none"):
            ckpt.rollback(state := numbered(0))
        ckpt.save(3, numbered(3))
        assert (ckpt.rollback(state), state["step"]) == (3, 3)


def test_resume_from_acts_once_and_only_when_the_step_loads(node):
    node.fill([1, 2, 3])
    with pytest.raises(CheckpointError, match="cannot go back to step 7: the steps at hand are 1, 2, 3"):
        node.resume(resume_from=7)
    next(node.folder.glob("step-2/*/rank-0.distcp")).unlink()
    with pytest.raises(CheckpointError, match=r"step 2: .* is missing"):
        node.reboot().resume(resume_from=2)
    with node.open() as ckpt:
        assert ckpt.load(numbered(0)) == 3
    node.open().save(4, numbered(4))  # only in memory: persisting it would retire step 1

    assert node.resume(resume_from=1) == 1 and node.resumed.abandoned == 4
    node.fill([2], resume_from=1)
    assert node.reboot().resume(resume_from=1) == 2 and "has been done before" in node.said("note")[-1]
    assert node.resume(resume_from="1:again") == 1


def test_the_jobs_resume_from_spares_other_folders(node, monkeypatch, tmp_path):
    node.fill([1, 2])
    monkeypatch.setenv("SLURMFLASH_CKPT", f'{{"dir": "{tmp_path}/own", "resume_from": "1"}}')
    with pytest.warns(UserWarning, match=r"ckpt\.resume_from applies to"):
        assert node.resume() == 2


@pytest.mark.parametrize("seed", range(5))
def test_ranks_choose_the_same_calls_however_far_apart_and_keep_the_time(seed):
    dice, cadence, now = random.Random(seed), Cadence(every=10, persist_every=60), 0.0
    turns, calls, chosen, asked = [None] * 4, [0] * 4, [{} for _ in range(4)], 0
    while min(calls) < 3000:
        rank = dice.choice([rank for rank in range(4) if calls[rank] < 3000])
        calls[rank] = call = calls[rank] + 1
        now += dice.uniform(0.05, 0.15) * (calls.count(call) == 1 and call == max(calls))
        if not (turns[rank] and turns[rank].covers(call)):
            turns[rank], asked = cadence.turn(call, now, storage_busy=False, urgent=False), asked + 1
            cadence.persist_unconfirmed = False
        if turns[rank].first == call and turns[rank].save:
            chosen[rank][call] = turns[rank].persist
    assert all(theirs == chosen[0] for theirs in chosen)
    assert now / 12 <= len(chosen[0]) <= now / 10 + 1 and sum(chosen[0].values()) == 4
    assert asked < 4 * 3000 / 5


def test_with_a_cadence_most_calls_do_nothing_and_close_saves_the_last(node):
    with node.open(every="1h") as ckpt:
        saved = [step for step in range(1, 100) if ckpt.save(step, numbered(step), persist=step == 50)]
    assert (saved, steps(node.folder), node.reboot().resume()) == ([1, 50], [50, 99], 99)


def test_close_does_not_save_a_later_state_under_an_earlier_step(node):
    optim = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    with node.open(every="1h") as ckpt:
        ckpt.save(1, {"optim": optim}), ckpt.save(2, {"optim": optim})
        optim.step()
    assert steps(node.folder) == [1] and "step 2 is not saved" in node.said("warning")[-1]


def test_timed_persists_never_make_a_save_wait_for_storage(node, monkeypatch):
    stuck, go_on, replace = threading.Event(), threading.Event(), os.replace

    def hanging(source, target):
        if str(target).endswith(".distcp"):
            stuck.set(), go_on.wait(60)
        replace(source, target)

    monkeypatch.setattr(os, "replace", hanging)
    numbers = iter(range(1, 10_000))
    with node.open(persist_every="1ms", keep=99) as ckpt:
        until(lambda: ckpt.save(step := next(numbers), numbered(step)) and stuck.is_set(), "a timed persist")
        assert all(ckpt.save(step := next(numbers), numbered(step)) for _ in range(30))
        assert not steps(node.folder)
        go_on.set()
    assert len(steps(node.folder)) == 2 and node.resume() == next(numbers) - 1
