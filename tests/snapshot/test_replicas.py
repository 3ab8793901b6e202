"""Replicas share a snapshot's files only where their bytes are equal. Four ranks on two nodes."""

import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import until
from harness.nodes import ranks  # noqa: F401
from harness.stock import stock_load
from torch import nn

from slurmflash import StateError, replicated
from slurmflash.ckpt.save import fingerprints, groups, layout
from slurmflash.ckpt.state.walk import Walk
from slurmflash.cli.main import main
from slurmflash.net.client import Client
from slurmflash.snapshot.server.messages import DigestSource

# ruff: noqa: F811

ALL = range(4)


def state(step, rank=None, odd=()):
    """4 MiB in eight tensors. The ranks in `odd` have their own value in one element of each `b`."""
    tensors = {f"{name}{n}": torch.full((256, 512), float(step)) for name in "ab" for n in range(4)}
    for n in range(4) if rank in odd else ():
        tensors[f"b{n}"][-1, -1] = -1 - rank
    return {"x": replicated(tensors)}


def same(first, second):
    torch.testing.assert_close(first["x"].value, second["x"].value, rtol=0, atol=0)


def together(ranks, work, monkeypatch):
    """With time enough for the neighbours, however busy the machine is."""
    with monkeypatch.context() as patches, ThreadPoolExecutor(4) as threads:
        patches.setattr(groups, "_SLOW_COPY", 1)
        list(threads.map(work, [ranks[rank] for rank in ALL], ALL))


def opened(ranks, **options):
    ranks.open(**options)
    for rank in ALL:
        ranks[rank].load({})


def copied(ranks, step):
    """MiB, for each rank."""
    seals = [slot.seal for node in ranks.nodes for slot in node.server.caches()[0].pool._slots if slot.seal]
    files = [(seal.rank, file.size) for seal in seals if seal.id.step == step for file in seal.files]
    return [round(sum(size for who, size in files if who == rank) / (1 << 20)) for rank in ALL]


def stored(ranks, step):
    return round(sum(file.stat().st_size for file in ranks.folder.glob(f"step-{step}/*/*.distcp")) / (1 << 20))


def test_equal_ranks_copy_a_share_each_and_nobody_waits_long_for_a_late_one(ranks, monkeypatch):
    opened(ranks)
    together(ranks, lambda ckpt, _: ckpt.save(1, state(1), persist=True), monkeypatch)
    assert copied(ranks, 1) == [2, 2, 2, 2]
    for rank in ALL:
        ranks[rank].save(2, state(2), persist=True)
    assert copied(ranks, 2) == [4, 2, 4, 2]
    ranks[0].wait()
    assert (stored(ranks, 1), stored(ranks, 2), ranks.nodes[0].said("replicas_differ")) == (4, 4, [])


@pytest.mark.parametrize(("odd", "named"), [((1,), [1]), ((0,), [0]), ((2, 3), [2, 3]), (ALL, [1, 2, 3])], ids=str)
@pytest.mark.parametrize("source", ["memory", "storage"])
def test_the_last_save_is_kept_when_ranks_begin_to_differ_at_it(ranks, monkeypatch, tmp_path, odd, named, source):
    opened(ranks)
    for step in (1, 2, 3):
        together(ranks, lambda ckpt, rank, n=step: ckpt.save(n, state(n, rank, odd if n == 3 else ())), monkeypatch)
    if source == "storage":
        together(ranks, lambda ckpt, _: ckpt.close(), monkeypatch)
        expected = {"step": 3, "ranks": named, "tensors": ["x.b0", "x.b1", "x.b2", "x.b3"], "count": 4}
        assert ranks.nodes[0].fields["replicas_differ"] == expected
        lowest = state(3, 0, odd)["x"].value
        torch.testing.assert_close(stock_load(ranks.folder / "step-3")["x"], lowest, rtol=0, atol=0)
        main(["ckpt", "export", str(ranks.folder), str(tmp_path / "all.pt")])
        torch.testing.assert_close(torch.load(tmp_path / "all.pt")["x"], lowest, rtol=0, atol=0)
        for node in ranks.nodes:
            node.reboot()
    ranks.open()
    for rank in ALL:
        loaded = state(0)
        assert ranks[rank].load(loaded) == 3 and ranks[rank].resumed.source == source
        same(loaded, state(3, rank, odd))


def test_a_node_whose_ranks_differ_from_all_others_is_mirrored(ranks, monkeypatch):
    opened(ranks)
    together(ranks, lambda ckpt, rank: ckpt.save(1, state(1, rank, (3,))), monkeypatch)
    until(lambda: "mirrored" in ranks.nodes[0].fields, "the mirror")
    ranks.nodes[1].reboot()
    ranks.open()
    for rank in ALL:
        loaded = state(0)
        assert ranks[rank].load(loaded) == 1
        same(loaded, state(1, rank, (3,)))
    assert ranks[3].resumed.source == "peer"


def test_only_what_differs_stays_per_rank_and_only_that_is_refused_at_another_size(ranks, monkeypatch):
    def save(step, odd):
        together(ranks, lambda ckpt, rank: ckpt.save(step, state(step, rank, odd), persist=True), monkeypatch)
        ranks[0].wait()

    opened(ranks, keep=9)
    save(1, ALL)
    until(lambda: all(node.server.caches()[0].session.differing for node in ranks.nodes), "the comparison")
    save(2, ALL), save(3, ALL), save(4, ())
    assert (stored(ranks, 1), stored(ranks, 3), copied(ranks, 4)) == (16, 2 + 4 * 2, [3, 3, 3, 3])
    assert len(ranks.nodes[0].said("replicas_differ")) == 1
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    with ranks.nodes[0].reboot().open() as ckpt:
        for step in (1, 3):
            with pytest.raises(StateError, match=r"x.b0 differs between the ranks"):
                ckpt.load(loaded := state(0), step=step)
            same(loaded, state(0))
            assert ckpt.load(loaded, step=step, skip=[f"x.b{n}" for n in range(4)]) == step
            assert loaded["x"].value["a3"].eq(step).all()
        assert ckpt.load(loaded) == 4  # as after an averaging of local SGD
        same(loaded, state(4))


def test_a_late_neighbours_share_is_copied_once_while_its_bytes_stay_the_same(ranks):
    opened(ranks, keep=9)
    for step in range(1, 6):
        for rank in ALL:
            ranks[rank].save(step, state(1), persist=True)
        ranks[0].wait()
    assert [sum(slot.extra for slot in node.server.caches()[0].pool._slots) for node in ranks.nodes] == [1, 1]
    ranks.open()
    loaded = state(0)
    assert ranks[0].load(loaded) == 5
    same(loaded, state(1))


def test_replicas_with_other_keys_or_shapes_go_per_rank_and_stock_dcp_shows_the_lowest(ranks, monkeypatch):
    def share(rank, step):
        """Each tensor is cut at other rows on each rank."""
        sizes = {"uneven": 1040 - rank, "even": 1024, f"of{rank}": 1024 + 512 * rank}
        tensors = {key: torch.full((rows, 1024), 10.0 * step + rank) for key, rows in sizes.items()}
        return {"x": replicated(tensors), **({"left out": replicated(torch.ones(1 << 20))} if rank < 3 else {})}

    def save(step):
        together(ranks, lambda ckpt, rank: ckpt.save(step, share(rank, step), persist=True), monkeypatch)
        ranks[0].wait()

    opened(ranks, keep=9)
    save(1)
    until(lambda: all(node.server.caches()[0].session.differing for node in ranks.nodes), "the comparison")
    save(2), save(3)
    assert ranks.nodes[0].fields["replicas_differ"]["tensors"] == ["x.even", "x.uneven"]
    assert len([*ranks.folder.glob("step-3/*/rank-*.distcp")]) == len([*ranks.folder.glob("step-3/*/shared-*")]) == 4
    for step in (1, 3):
        shown = stock_load(ranks.folder / f"step-{step}")["x"]
        assert all(shown[key].equal(tensor) for key, tensor in share(0, step)["x"].value.items())
    ranks.open()
    for rank in ALL:
        loaded = share(rank, 0)
        assert ranks[rank].load(loaded) == 3
        same(loaded, share(rank, 3))


def test_equal_tensors_beside_one_that_only_some_ranks_have_stay_shared(ranks, monkeypatch):
    def save(ckpt, rank):
        more = {"some": torch.ones(1 << 22)} if rank < 2 else {"one": torch.ones(1)} if rank == 2 else {}
        ckpt.save(1, {"x": replicated({"all": torch.arange(float(1 << 20)), **more})})

    opened(ranks)
    together(ranks, save, monkeypatch)
    session = ranks.nodes[0].server.caches()[0].session
    until(lambda: session.differing, "the comparison")
    assert session.differing == ["x.one"] and not ranks.nodes[0].said("replicas_differ")


def test_at_another_size_each_file_of_per_rank_copies_is_digested_once(ranks, monkeypatch):
    opened(ranks)
    for rank in ALL:
        ranks[rank]._writer._differing = frozenset(f"x.{key}" for key in state(1)["x"].value)
        ranks[rank].save(1, state(1), persist=True)
    ranks[0].wait()
    asked, call = [], Client.call
    monkeypatch.setattr(
        Client, "call", lambda self, r, *more, **named: asked.append(r) or call(self, r, *more, **named)
    )
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "1")
    with ranks.nodes[0].reboot().open() as ckpt:
        loaded = state(0)
        assert ckpt.load(loaded) == 1
    same(loaded, state(1))
    assert sum(isinstance(request, DigestSource) for request in asked) == 4


@pytest.mark.parametrize(("size", "files"), [(256, 256), (1024, 64), (16384, 8)])
def test_a_group_has_fewer_files_in_a_larger_job(size, files):
    walk = Walk({"x": replicated(torch.zeros(1).expand(1 << 14, 1 << 14))}, size, False)
    assert len(layout.Layout(walk, 0, range(size), range(8), (), ()).groups[0].parts) == files


def test_with_overlap_a_rank_that_begins_to_differ_has_the_values_of_the_moment_of_its_save(ranks):
    def build():
        model = nn.ParameterDict({"large": torch.zeros(1024, 1024), "counted": torch.zeros(3)})
        return {"app": replicated({"model": model, "optim": torch.optim.SGD([model["large"]], lr=1)})}

    opened(ranks, overlap=True)
    states = [build() for _ in ALL]
    for step in (1, 2, 3):
        for rank in ALL:
            model, optim = states[rank]["app"].value.values()
            model["large"].grad = torch.full((1024, 1024), -1.0 - rank * (step == 3))
            optim.step()
        for rank in ALL:
            counted = states[rank]["app"].value["model"]["counted"].data.fill_(step)
            ranks[rank].save(step, states[rank])
            counted.fill_(-1)
            assert bool(ranks[rank]._writer.overlap._running) == (step > 1)
    for rank in ALL:
        ranks[rank].wait_for_copy(), ranks[rank]._writer.end_overlap()
    ranks.open()
    for rank in ALL:
        loaded = build()
        assert ranks[rank].load(loaded) == 3
        model = loaded["app"].value["model"]
        assert model["large"].eq(3 + rank).all() and model["counted"].eq(3).all()


def on_a_device(tensors):
    return fingerprints.fingerprints([*map(fingerprints.row_sums, tensors)])


@pytest.mark.parametrize("take", [fingerprints.fingerprints, on_a_device])
def test_a_fingerprint_depends_on_every_byte_and_its_place_but_not_on_strides(take, monkeypatch):
    monkeypatch.setattr(fingerprints, "_ROWS_AT_ONCE", 2), monkeypatch.setattr(fingerprints, "_PER_THREAD", 1000)
    draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(0))
    base = draw(50_001).view(torch.uint8)[1:-2]
    changed = [base, base.flip(0), base.roll(4 * fingerprints._ROW), base.roll(4)]
    for places in [[0], [16383], [16384], [-1], [3, 7], [3, 16387], [3, 11]]:
        changed.append(base.clone())
        changed[-1][places] ^= 128
    changed += [
        torch.tensor(0.0),
        torch.tensor(-0.0),
        torch.zeros(0),
        (wave := draw(5, dtype=torch.cfloat)),
        wave.conj(),
    ]
    assert len(set(take(changed))) == len(changed)
    views = [
        base,
        draw(9, 7).T,
        draw(8).bfloat16()[::2],
        wave.conj(),
        wave.conj().imag,
        draw(1).expand(4),
        base[:9] > 9,
    ]
    assert take(views) == take([torch.empty(view.shape, dtype=view.dtype).copy_(view) for view in views])
