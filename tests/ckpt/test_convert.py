"""`init_from`, `ckpt verify` and `ckpt export`."""

import argparse
import io
import json
import pickle
import warnings

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from harness.jobs import cli
from harness.nodes import node, numbered  # noqa: F401
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

from slurmflash import CheckpointError, StateError
from slurmflash.ckpt.convert import export
from slurmflash.ckpt.convert.formats import _MetadataUnpickler
from slurmflash.cli import ckpt as commands
from slurmflash.errors import DamagedError, UsageError

# ruff: noqa: F811


def trained(seed, steps=1):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"model": nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), "head": nn.Linear(4, 4)})
    model.head.weight = model.model[0].weight
    optim = torch.optim.AdamW(model.parameters(), lr=seed / 10)
    for _ in range(steps):
        model.head(model.model(torch.randn(5, 4))).square().sum().backward()
        optim.step()
    return {"model": model, "optim": optim, "tokens": seed}


def same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_stride=False)


def command(*words):
    parser = argparse.ArgumentParser()
    commands.add_to(parser.add_subparsers())
    arguments = parser.parse_args(["ckpt", *map(str, words)])
    return arguments.handler(arguments)


def write(kind, state, folder, node):
    model, optim = state["model"], state["optim"]
    folder.mkdir()
    match kind:
        case "dcp":
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                dcp.save(state | dict(zip(state, get_state_dict(model, optim), strict=False)), checkpoint_id=folder)
        case "commit":
            with node.open(folder) as ckpt:
                ckpt.save(5, state)
            return folder / "step-5"
        case "torch":
            torch.save(state | {"model": model.state_dict(), "optim": optim.state_dict(), "more": 1}, folder / "a.pt")
            return folder / "a.pt"
        case "wrapped weights":
            torch.save({f"module._orig_mod.{key}": t for key, t in model.state_dict().items()}, folder / "a.pt")
            return folder / "a.pt"
        case "safetensors":
            safetensors.torch.save_model(model, folder / "a.safetensors")
            return folder / "a.safetensors"
        case "sharded safetensors":
            for number, (key, tensor) in enumerate(model.state_dict().items()):
                wide = tensor.double() if tensor.is_floating_point() else tensor
                safetensors.torch.save_file({key: wide}, folder / f"model-{number}.safetensors")
    return folder


@pytest.mark.parametrize("kind", ["dcp", "commit", "torch", "wrapped weights", "safetensors", "sharded safetensors"])
def test_init_from_applies_until_the_run_has_a_checkpoint(node, tmp_path, kind):
    source, state = trained(1), trained(2, steps=0)
    path = write(kind, source, tmp_path / "source", node)
    with node.open() as ckpt:
        assert ckpt.load(state, init_from=path) is None and ckpt.resumed is None
        ckpt.save(1, trained(3))
    same(state["model"].state_dict(), source["model"].state_dict())
    whole = kind in ("dcp", "commit", "torch")
    same(state["optim"].state_dict()["state"], source["optim"].state_dict()["state"] if whole else {})
    assert (state["tokens"], state["optim"].param_groups[0]["lr"]) == ((1, 0.1) if whole else (2, 0.2))
    with node.open() as ckpt:
        assert (ckpt.load(state, init_from=path), state["tokens"]) == (1, 3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dcp", "commit", "torch", "sharded safetensors"])
def test_init_from_s3(node, tmp_path, kind, s3_server, bucket):
    source, state = trained(1), trained(2, steps=0)
    path = write(kind, source, tmp_path / "source", node)
    s3_server.fs.put(str(tmp_path / "source"), f"{bucket}/source", recursive=True)
    with node.open() as ckpt:
        ckpt.load(state, init_from=f"s3://{bucket}/{path.relative_to(tmp_path)}", init_skip=["optim"])
    same(state["model"].state_dict(), source["model"].state_dict())
    assert not state["optim"].state


def test_dcp_metadata_may_name_an_enums_member_but_no_other_attribute():
    def load(owner, name):
        pickled = f"cbuiltins\ngetattr\n(ctorch.distributed.checkpoint.metadata\n{owner}\nV{name}\ntR."
        return _MetadataUnpickler(io.BytesIO(b"\x80\x04" + pickled.encode())).load()

    assert load("_MEM_FORMAT_ENCODING", "TORCH_CONTIGUOUS_FORMAT").value == 0
    with pytest.raises(pickle.UnpicklingError, match="getattr"):
        load("Metadata", "__init__")


def test_a_bad_init_from_is_named_and_changes_nothing(node, tmp_path):
    weights, state = trained(1)["model"].state_dict(), trained(2)
    torch.save(weights | {"head.bias": torch.ones(5)}, tmp_path / "shape.pt")
    torch.save({"other": torch.ones(1)}, tmp_path / "keys.pt")
    torch.save({"model": weights, "args": argparse.Namespace()}, tmp_path / "code.pt")
    for name in ("noise.pt", "noise.safetensors"):
        (tmp_path / name).write_text("no checkpoint")
    (tmp_path / "function").mkdir()
    (tmp_path / "function/.metadata").write_bytes(pickle.dumps(torch.load))
    outside = write("dcp", trained(1), tmp_path / "outside", node) / ".metadata"
    outside.write_bytes(outside.read_bytes().replace(b"__0_0.distcp", b"../_0.distcp"))
    (flipped,) = write("commit", trained(1), tmp_path / "flipped", node).glob("*/rank-0.distcp")
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    for name, error, message in [
        ("shape.pt", StateError, r"model\.head\.bias has shape \[5\]"),
        ("keys.pt", StateError, "it has other, but the state has model, optim, tokens"),
        ("code.pt", CheckpointError, r"pickled argparse\.Namespace.*allow_pickle"),
        ("noise.pt", DamagedError, "not a whole file of torch.save"),
        ("noise.safetensors", DamagedError, "not a whole safetensors file"),
        ("function", DamagedError, r"it refers to torch\.serialization\.load"),
        ("outside", DamagedError, "points outside its folder"),
        ("flipped", DamagedError, "does not match its checksum"),
        ("absent", CheckpointError, "absent is missing"),
    ]:
        with node.open() as ckpt, pytest.raises(error, match=message):
            ckpt.load(state, init_from=tmp_path / name)
        same(state["model"].state_dict(), trained(2)["model"].state_dict())


@pytest.mark.slow
def test_verify_names_each_damaged_file(node):
    node.fill([1, 2, 3, 4], keep=9)
    assert command("verify", node.folder) == 0
    (flipped,) = node.folder.glob("step-1/*/rank-0.distcp")
    flipped.write_bytes(flipped.read_bytes()[:-1] + b"x")
    (missing,) = node.folder.glob("step-2/*/rank-0.json")
    missing.unlink()
    (node.folder / "step-3/.metadata").write_text("")
    done = cli("ckpt", "verify", node.folder, "--json")
    faults = [[fault.split()[0].rstrip(",") for fault in row["faults"]] for row in json.loads(done.stdout)]
    assert (done.returncode, faults) == (1, [[str(flipped)], [str(missing)], [f"{node.folder}/step-3/.metadata"], []])
    assert command("verify", node.folder / "step-4") == 0
    with pytest.raises(DamagedError, match="checksum"):
        command("export", node.folder, node.folder.parent / "a.pt", "--step=1")
    assert not list(node.folder.parent.glob("a.pt*"))


def test_exports_open_with_stock_loaders(node, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "_BLOCK", 24)
    state = trained(1)
    odd = {"cube": torch.rand(3, 4, 5).bfloat16(), "none": torch.ones(0, 2), "flag": torch.tensor(True)}
    odd |= {"fp8": torch.rand(40).to(torch.float8_e4m3fn)}
    with node.open() as ckpt:
        ckpt.save(1, state | {"odd": odd}, pin="best")
        ckpt.save(2, numbered(2))
    command("export", node.folder, tmp_path / "all.pt", "--step=best")
    exported = torch.load(tmp_path / "all.pt")
    same([exported["model"], exported["odd"], exported["tokens"]], [state["model"].state_dict(), odd, 1])
    same(exported["optim"]["state"]["head.bias"], state["optim"].state[state["model"].head.bias])
    out = tmp_path / "a.safetensors"
    for key, expected in [("model", state["model"].state_dict()), ("odd", odd)]:
        command("export", node.folder / "step-1", out, f"--key={key}", "--force")
        same(safetensors.torch.load_file(out), dict(expected))
    for words, message in [
        ([], "exists"),
        (["--force", "--key=y"], "has no y"),
        (["--force", "--step=9"], "1, 2, best"),
    ]:
        with pytest.raises(UsageError, match=message):
            command("export", node.folder, out, *words)
