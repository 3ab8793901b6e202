import re
import subprocess
import sys

import pytest
from harness import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

from slurmflash.config.bounds import bounds
from slurmflash.config.load import load
from slurmflash.config.schema import Nodes
from slurmflash.errors import UsageError


def test_folders_follow_from_the_name_and_the_storage(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load(["ckpt.storage=nfs"], default_name="a")
    assert (config.run.dir, config.ckpt.dir) == (f"{tmp_path}/runs/a", f"{tmp_path}/runs/a/checkpoints")
    assert load(["run.dir=s3://b/r/"]).ckpt.dir == "s3://b/r/checkpoints"
    on_s3 = [
        load([f"run.dir={run}", "ckpt.storage=s3", "ckpt.s3.bucket=b"]).ckpt.dir for run in ("/x/r", "/y/r", "/x/r")
    ]
    assert re.fullmatch(r"s3://b/r-\w{8}", on_s3[0]) and on_s3[0] == on_s3[2] != on_s3[1]


def test_values_are_read_by_the_type_of_their_key():
    config = load(["rdzv.timeout=10m", "rdzv.dead_after=1.5", "run.name=007", "worker.resume_args=--from 'a b'"])
    assert (config.rdzv.timeout, config.rdzv.dead_after, config.run.name) == (600, 1.5, "007")
    assert config.worker.resume_args == ["--from", "a b"]
    config = load(["worker.preload=[a,b.c]", "+worker.env.A=1:4", "worker.env.B=", "worker.resume_args=[--x,1]"])
    assert (config.worker.preload, config.worker.env) == (["a", "b.c"], {"A": "1:4", "B": ""})
    assert config.worker.resume_args == ["--x", "1"]


@settings(max_examples=40)
@given(st.text(alphabet="a $={}[]\\'\",:#é?*", min_size=1))
def test_any_text_arrives_intact(text):
    config = load([f"run.dir=/x{text}", f"worker.env.A=x{text}"])
    assert (config.run.dir, config.ckpt.dir) == (f"/x{text}", f"/x{text}/checkpoints")
    assert config.worker.env == {"A": f"x{text}"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_read_the_same_however_they_were_saved_and_yield_to_the_command_line(tmp_path, encoding):
    text = "# site\nckpt:\n  keep: 7  # many\nrdzv:\nworker.env: {A: 010}\nlog:\n  ranks: [0, 2]\nworker.per_node: 3\n"
    (file := tmp_path / "site.yaml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    config = load(["worker.per_node=4", "worker.env.B=b"], files=[file])
    assert (config.ckpt.keep, config.log.ranks, config.worker.per_node) == (7, "0,2", 4)
    assert config.worker.env == {"A": "010", "B": "b"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ckpt:\n  kep: 1", "unknown setting 'ckpt.kep'; the nearest is ckpt.keep"),
        ("ckpt:\n\tkeep: 1", "line 2"),
        ("ckpt.keep=1", "expected `key: value` lines"),
        ("ckpt:\n  keep: 1\nckpt:\n  mirrors: 2", "ckpt is given twice.*line 3"),
    ],
)
def test_a_mistake_in_a_file_is_named(tmp_path, text, message):
    (file := tmp_path / "site.yaml").write_text(text)
    with pytest.raises(UsageError, match=f"site.yaml: .*{message}"):
        load([], files=[file])


@pytest.mark.parametrize(
    ("nodes", "available", "expected"),
    [
        (Nodes(), None, (1, 1)),
        (Nodes(min=3), None, (3, 3)),
        (Nodes(), 4, (4, 4)),
        (Nodes(spares=1), 5, (4, 4)),
        (Nodes(min=2, unit=2), 5, (2, 4)),
        (Nodes(max=3), 5, (3, 3)),
    ],
)
def test_default_bounds(nodes, available, expected):
    assert bounds(nodes, available) == expected


def test_the_manual_lists_the_settings_as_they_are():
    subprocess.run([sys.executable, ROOT / "docs/generate.py", "--check"], check=True)
