"""Arbitrary state comes back as it was, and no damage to a commit gives wrong data."""

import json
import random
import shutil

import pytest
import torch
from harness.nodes import node, numbered  # noqa: F401
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmflash import CheckpointError, StateError
from slurmflash.errors import DamagedError, NewerFormatError
from slurmflash.snapshot.storage import catalog
from slurmflash.store import open_store

# ruff: noqa: F811

DTYPES = [torch.bool, torch.int16, torch.bfloat16, torch.float8_e5m2, torch.float64, torch.complex64]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=3))
    tensor = (torch.rand(shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))) * 9).round()
    tensor = tensor.to(draw(st.sampled_from(DTYPES)))
    return tensor.transpose(0, -1) if shape and draw(st.booleans()) else tensor


PLAIN = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(max_size=4)
KEYS = st.text("ab.$é0", max_size=2) | st.integers(0, 2)
NESTED = st.recursive(
    PLAIN | tensors(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=12,
)


def described(value):
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.to(torch.complex128).tolist()
    if isinstance(value, dict):
        return {key: described(child) for key, child in value.items()}
    return type(value)(map(described, value)) if isinstance(value, list | tuple) else repr(value)


@pytest.mark.slow
def test_arbitrary_state_comes_back_though_its_structure_changes_at_each_save(node):
    checked = []

    @settings(max_examples=40)
    @given(st.lists(NESTED, min_size=4, max_size=4))
    def round_trip(value):
        try:
            ckpt.save(len(checked), {"value": value}, persist=True)
        except StateError as error:
            assert "have the dotted key" in str(error)  # as under the keys 0 and "0"
            return
        assert ckpt.load(state := {"value": None}) == len(checked)
        assert described(state["value"]) == described(value)
        checked.append(value)

    with node.open() as ckpt:
        round_trip()
    with node.reboot().open() as ckpt:
        ckpt.load(state := {"value": None})
    assert len(checked) > 30 and described(state["value"]) == described(checked[-1])


def mutate(path, dice):
    data = bytearray(path.read_bytes())
    at = dice.randrange(len(data))
    match dice.randrange(6):
        case 0:
            return path.unlink()
        case 1:
            del data[at:]
        case 2:
            data.insert(at, dice.choice(b"1-["))
        case 3 if digits := [at for at, byte in enumerate(data) if byte in b"012345678"]:
            data[dice.choice(digits)] += 1  # it stays valid JSON
        case _:
            data[at] ^= 1 << dice.randrange(8)
    return path.write_bytes(data)


@pytest.mark.slow
@pytest.mark.parametrize("committed", [True, False], ids=["commit", "committer died"])
def test_a_mutated_file_gives_the_right_data_an_older_step_or_a_clear_error(node, tmp_path, committed):
    node.fill([1, 2])
    if not committed:
        next(node.folder.glob("step-2/commit-*")).unlink()
    targets = ["commit-*", "*/rank-0.json", "*/rank-0.distcp"] if committed else ["*/done-*", "*/rank-0.*"]
    dice, outcomes = random.Random(5), []
    for number in range(24):
        folder = shutil.copytree(node.folder, tmp_path / str(number))
        mutate(dice.choice(sorted(folder.glob(f"step-2/{targets[number % len(targets)]}"))), dice)
        try:
            outcomes.append(node.resume(folder))
        except NewerFormatError:
            continue
    assert set(outcomes) <= {1, 2} and outcomes.count(1) >= 20
    assert not committed or len(node.said("damaged")) >= 15
    assert node.reboot().resume() == 2


def test_if_no_commit_loads_it_does_not_start_from_scratch(node):
    node.fill([1, 2])
    for path in node.folder.glob("step-*/*/rank-0.distcp"):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(CheckpointError, match=r"none can be loaded \(step 2: .*checksum; step 1: .*checksum"):
        node.reboot().resume()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda record: record.update(folder="../../elsewhere"), r"\$\.folder"),
        (lambda record: record["files"][0].update(name="/etc/hostname"), r"\$\.files\[0\]\.name"),
        (lambda record: record["about"].update(world_size=10**12), "lacks a rank's index"),
        (lambda record: record["files"].append(record["files"][0]), "names a file twice"),
        (lambda record: record.update(padding=" " * catalog.LONGEST_RECORD), "over the limit of 64 MiB"),
    ],
)
def test_a_record_that_is_too_long_or_points_outside_is_refused(node, change, message):
    node.fill([1])
    (path,) = node.folder.glob("step-1/commit-*")
    record = json.loads(path.read_text()) | {"sum": ""}
    change(record)
    path.write_text(json.dumps(record))
    store = open_store(str(node.folder))
    with pytest.raises(DamagedError, match=message):
        catalog.read_commit(store, catalog.scan(store).commits[0])


def test_a_value_that_cannot_be_saved_leaves_earlier_snapshots_whole(node):
    ckpt = node.open()
    ckpt.save(1, numbered(1))
    for value, what in [(lambda: 0, "a builtins.function"), (torch.eye(2, device="meta"), "is a nested")]:
        with pytest.raises(StateError, match=rf"deep\.0\.er.* {what}"):
            ckpt.save(2, numbered(2) | {"deep": [{"er": value}]})
    assert node.resume() == 1
