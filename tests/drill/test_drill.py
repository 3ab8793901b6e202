"""`slurmflash drill` passes a script that resumes exactly, and shows where another does not."""

import json
import sys
from argparse import Namespace
from collections import OrderedDict

import pytest
import torch
from harness import EXAMPLE, SLURMFLASH
from harness.faults import small_example

from slurmflash.ckpt.native import NativeCheckpointer
from slurmflash.ckpt.save.writer import Wanted
from slurmflash.ckpt.state.documents import torch_file
from slurmflash.cli.main import main
from slurmflash.drill import output
from slurmflash.drill.compare import differences, fingerprints
from slurmflash.drill.plan import FEWEST_SAVES, marks
from slurmflash.drill.procedure import DrillResult


@pytest.mark.cluster
@pytest.mark.further
def test_the_example_passes_on_real_nodes_and_nothing_is_left(cluster):
    folder = cluster.folder()
    (folder / "drill.sbatch").write_text(f'#!/bin/sh\n{sys.executable} -m slurmflash drill "$@"\n')
    words = ["worker.per_node=1", "hang.look_after=2", "--saves=5"]
    job = cluster.sbatch(folder, "-N2", *words, script=folder / "drill.sbatch", run_dir="").wait(timeout=240)
    for fault, step in (("killed rank 1", 2), ("killed the agent of rank 1", 3), ("froze rank 1", 4)):
        assert job.find(rf"ok +{fault} on n\d at step {step}: .* resumed at step {step - 1} from memory; it cost")
    assert job.find(r"ok +up to step 5, all \d+ saved values are bit-equal .*\ndrill passed\n")
    assert not [*(folder / "runs").iterdir()] and cluster.leftovers() == {}


@pytest.mark.slow
def test_a_copy_that_forgets_its_scheduler_fails_and_its_own_folder_is_left_alone(machine):
    source, copy = EXAMPLE.read_text(), machine.folder / "forgetful.py"
    copy.write_text(source.replace('"schedule": schedule, ', ""))
    assert copy.read_text() != source
    script = [copy, *small_example(machine.folder, 1000)[1:], "--ckpt-dir=precious"]
    words = [f"ckpt.shm_dir={machine.shm}", "nodes.local=1", "hang.look_after=1", "--saves=5", "--json"]
    job = machine.start(*SLURMFLASH, "drill", *words, "--", *script).wait(1, timeout=240)
    verdict = json.loads(job.console.splitlines()[-1])
    assert [it["worked"] for it in verdict["recoveries"]] == [True] * 3 and not verdict["unsteady"]
    assert (verdict["step"], [it["key"] for it in verdict["differences"]]) == (2, ["optim.param_groups.0.lr"])
    assert not (machine.folder / "precious").exists() and not [*machine.shm.iterdir()]


@pytest.mark.slow
@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate"])
def test_a_frameworks_example_passes(machine, name):
    script = [EXAMPLE.with_name(f"train_{name}.py"), "--steps=50", "--memory-steps=1"]
    words = [f"ckpt.shm_dir={machine.shm}", "nodes.local=1", "hang.look_after=5", "--saves=5"]
    assert machine.start(*SLURMFLASH, "drill", *words, "--", *script).wait(timeout=400).find("drill passed")


def test_a_frameworks_files_are_compared_by_their_values(tmp_path, shm):
    def prints(name, rate, weight, word):
        state = {"a": "same", "b": word, "optim": Namespace(lr=rate, seen={1, 2}), "model": OrderedDict(w=weight)}
        with NativeCheckpointer(tmp_path / name, shm_dir=shm) as ckpt:
            ckpt.write(1, Wanted(True), files={"last.ckpt": torch_file(state)})
        return fingerprints(str(tmp_path / name), 1)

    calm = prints("calm", 0.1, torch.ones(3), "same")
    assert not differences(calm, prints("resumed", 0.1, torch.ones(3), "".join(["sa", "me"])))
    found = differences(calm, prints("wrong", 0.2, torch.zeros(3), "same"))
    assert [(it.key, it.values) for it in found] == [
        ("last.ckpt.optim.__dict__.lr", ("0.1", "0.2")),
        ("last.ckpt.model.w", None),
    ]


def test_what_undisturbed_runs_disagree_on_is_unclear_and_values_come_before_tensors():
    found = differences({"w": {0: "#1"}, "lr": {0: "1", 1: "2"}}, {"w": {0: "#2"}, "lr": {0: "1", 1: "3"}, "x": {}})
    assert [(it.key, it.values) for it in found] == [("lr", ("2", "3")), ("w", None)]
    text = "\n".join(output.lines(DrillResult([], step=3, keys=5, unsteady=["noise"], passed=True)))
    assert "two undisturbed runs differ in noise" in text and text.endswith("but an exact resume is not shown")


def test_each_fault_has_a_save_of_its_own_to_resume_from():
    for saves in range(FEWEST_SAVES, 100):
        assert 1 < marks(saves)[0] < marks(saves)[1] < marks(saves)[2] < marks(saves)[3] == saves


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--saves=2"], "at least 5"),
        (["train.py"], "put -- before the script"),
        (["--", "missing.py"], "no such script"),
        (["--", "true"], "is a program"),
        (["nodes.min=3"], "nodes.min"),
    ],
)
def test_wrong_usage(words, message, capsys, tmp_path):
    assert main(["drill", f"run.dir={tmp_path}/run", *words]) == 2
    assert message in capsys.readouterr().err and not [*tmp_path.iterdir()]
