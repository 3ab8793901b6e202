"""The stand-in beside torchtitan's real manager, under FSDP2. Runs are compared with one that has only that."""

import sys

import pytest
import torch
from harness import ROOT, scenes, until
from harness.jobs import committed_steps
from harness.stock import stock_load

pytestmark = pytest.mark.slow
LAUNCHERS = ["agent", "torchrun"]


def scene(name, folder=None, **more):
    return {"name": name, "folder": folder or name, **more}


@pytest.fixture(scope="module")
def stage(tmp_path_factory, s3_server):
    with scenes.stage(tmp_path_factory.mktemp("torchtitan"), "torchtitan_scenes.py", "train_torchtitan") as stage:
        folder, stage.bucket = stage.machine.folder, f"s3://{s3_server.bucket()}"
        seed = {"initial_load_path": str(folder / "calm/checkpoint/step-4")}
        first = [
            scene("calm", stock=True),
            scene("begun", stock=True, until=5),
            scene("torchrun", kill_after=3, until=6),
            scene("initial", config=seed, until=2),
            scene("initial-stock", config=seed, until=2, stock=True),
            scene("export", config={"last_save_model_only": True, "export_dtype": "bfloat16"}),
            scene("kept", config={"interval": 1, "keep_latest_k": 2}, exempt=3),
            scene("back", config={"interval": 2}, until=6),
        ]
        stage.under_torchrun(first, 2).wait()
        until(lambda: not list(stage.machine.shm.iterdir()), "the memory to be cleared")
        second = [
            scene("agent", kill_after=3, until=6),
            scene("s3", stage.bucket, kill_after=3, until=6),
            scene("begun-later", "begun"),
            scene("back-later", "back", config={"interval": 2, "load_step": 2}, kill_after=5),
            scene("export-again", "export", config={"last_save_model_only": True, "export_dtype": "bfloat16"}),
        ]
        stage.under_agent(second, "nodes.local=2", env=s3_server.env).wait()
        until(lambda: not list(stage.machine.shm.iterdir()), "the memory to be cleared")
        third = []
        for name, where in {"agent": "agent", "torchrun": "torchrun", "s3": stage.bucket}.items():
            third += [
                scene(f"stock-{name}", where, stock=True, config={"load_only": True}),
                scene(f"later-{name}", where),
            ]
        third += [
            scene("mixed-1", "mixed", until=2),
            scene("mixed-2", "mixed", stock=True, until=5),
            scene("mixed-3", "mixed"),
            scene("no-such-step", "calm", config={"load_step": 7}, refused=True),
            scene("no-such-setting", settings={"kepe": 2}, refused=True),
            scene("no-such-storage", "tape://bucket", refused=True),
        ]
        stage.under_torchrun(third, 2, env=s3_server.env).wait()
        yield stage


def assert_ends_undisturbed(stage, name, after):
    assert stage.losses(name) == stage.losses("calm")[after:] != []
    assert stage.weights(name) == stage.weights("calm")


@pytest.mark.parametrize("name", [*LAUNCHERS, "s3"])
def test_it_resumes_from_memory_and_from_storage_and_so_does_the_stock_manager(stage, name):
    assert stage.was_killed(name) and stage.resumed(name) == [(3, "memory")] * 2
    assert stage.losses(name) == stage.losses("calm")[:6]
    assert stage.resumed(f"later-{name}") == [(6, "storage")] * 2
    assert_ends_undisturbed(stage, f"later-{name}", after=6)
    assert stage.resumed(f"stock-{name}") == [(6, "torchtitan")] * 2
    assert_ends_undisturbed(stage, f"stock-{name}", after=6)


def test_a_commit_has_the_keys_and_values_of_the_stock_managers(stage):
    ours, theirs = (stock_load(stage.machine.folder / name / "checkpoint/step-4") for name in ("agent", "calm"))
    assert ours.keys() == theirs.keys() >= {"optimizer", "lr_scheduler", "dataloader", "train_state", "0.weight"}
    for key in ours:
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0)


def test_a_run_may_begin_or_go_on_without_slurmflash(stage):
    assert stage.resumed("begun-later") == stage.resumed("mixed-3") == [(4, "torchtitan")] * 2
    assert stage.resumed("mixed-2") == [(2, "torchtitan")] * 2
    assert_ends_undisturbed(stage, "begun-later", after=4)
    assert_ends_undisturbed(stage, "mixed-3", after=4)
    assert (stage.machine.folder / "begun/checkpoint/step-4/.metadata").exists()


def test_initial_weights_are_loaded_as_by_the_stock_manager(stage):
    assert stage.losses("initial") == stage.losses("initial-stock") != stage.losses("calm")[:2]


def test_the_last_step_exports_the_model_and_a_restart_passes_over_that(stage):
    exported = stock_load(stage.machine.folder / "export/checkpoint/step-8")
    assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    assert stage.resumed("export-again") == [(7, "storage")] * 2
    assert_ends_undisturbed(stage, "export-again", after=7)


def test_keep_latest_k_and_purge_exempt_hold(stage):
    assert committed_steps(stage.machine.folder / "kept/checkpoint") == [3, 7, 8]


def test_load_step_goes_back_once(stage):
    assert stage.resumed("back-later") == [(2, "storage")] * 2 + [(5, "memory")] * 2
    assert_ends_undisturbed(stage, "back-later", after=2)


@pytest.mark.parametrize(("name", "word"), [("step", "7"), ("setting", "kepe"), ("storage", "tape://")])
def test_bad_input_is_refused_before_the_first_step(stage, name, word):
    assert len(stage.said(f"no-such-{name}", f"refused: .*{word}")) == 2
    assert not stage.losses(f"no-such-{name}")


@pytest.mark.frameworks
def test_the_example_resumes(machine):
    example = [sys.executable, ROOT / "examples/train_torchtitan.py"]
    machine.start(*example, "--steps=3").wait()
    assert machine.start(*example, "--steps=5").wait().find(r"step (\d) loss") == ["4", "5"]
