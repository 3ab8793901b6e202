"""Trainer and Lightning end with the same files and weights with slurmflash as without it, on one rank.

The reference is always one undisturbed run of the framework alone. With slurmflash, a run is undisturbed, or crashes
before every other step; then it is started again, moved, and started once more.
"""

import json
import os
import shutil

import pytest
import torch
from harness import until
from harness.nodes import node  # noqa: F401
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

# ruff: noqa: F811

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
SCORES = [9, 8, 7, 5, 3, 4, 6, 3.5, 6, 7, 8, 9, 9, 9, 9, 9, 9]  # by step; the lowest is the best


class Crash(Exception):
    pass


def cases(table, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.frameworks) for name in table]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(1, 8), nn.Dropout(), nn.Linear(8, 1))


def plain(tensors):
    return {name: tensor.tolist() for name, tensor in tensors.items()}


def restart(node):
    node.open().close()


def through_crashes(node, run, out, steps, first):
    """Each start trains for two steps. Returns the last one's result."""
    for crash_at in range(first, steps + 1, 2):
        restart(node)
        with pytest.raises(Crash):
            run(out, crash_at=crash_at)
    restart(node)
    return run(out)


BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
EPOCHS = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
TRAINER = {
    "best, limit 2": BEST | {"save_total_limit": 2},
    "early stop": BEST | {"patience": 2},
    "save only the best": BEST | {"save_strategy": "best", "save_total_limit": 2},
    "best": BEST,
    "best, limit 1": BEST | {"save_total_limit": 1},
    "limit": {"save_steps": 3, "save_total_limit": 2},
    "no saves": {"save_strategy": "no"},
    "best between saves": BEST | {"eval_steps": 1, "save_steps": 3},
    "epochs": EPOCHS | {"max_steps": -1, "num_train_epochs": 3, "save_total_limit": 2},
    "ends within an epoch": EPOCHS,
    "early stop by epoch": EPOCHS | {"patience": 1, "max_steps": 16},
    "early stop, restored": BEST | {"patience": 2, "restore_callback_states_from_checkpoint": True},
    "early stop, evaluation at start": BEST | {"patience": 2, "eval_on_start": True},
    "early stop between saves": {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 4, "patience": 2},
    "best found after its save": {"eval_strategy": "epoch", "save_steps": 2, "save_total_limit": 2},
    "accumulation": BEST | {"gradient_accumulation_steps": 3},
    "plateau": BEST | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}},
}


def train(out, options, flash, crash_at=None):
    import transformers

    from slurmflash.integrations.transformers import enable

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            if self.training and trainer.state.global_step + 1 == crash_at:
                raise Crash
            trained.extend([trainer.state.global_step + 1] * self.training)
            return {"loss": (self.net(x) - labels).square().mean(), "x": x}

    options, trained = {"max_steps": 10, "metric_for_best_model": "score", **options}, []
    stoppers = [transformers.EarlyStoppingCallback(options.pop("patience"))] if "patience" in options else []
    rows = [{"x": torch.tensor([float(n)]), "labels": torch.ones(1)} for n in range(8)]
    options |= {"per_device_train_batch_size": 2, "learning_rate": 0.01, "greater_is_better": False}
    trainer = transformers.Trainer(
        Model(),
        transformers.TrainingArguments(str(out), use_cpu=True, disable_tqdm=True, **options),
        train_dataset=rows,
        eval_dataset=rows[:2],
        compute_metrics=lambda _: {"score": SCORES[trainer.state.global_step]},
        callbacks=stoppers,
    )
    if flash:
        enable(trainer, memory_steps=1)
    trainer.train()
    state = trainer.state
    best = state.best_model_checkpoint and os.path.relpath(state.best_model_checkpoint, out)
    return trained, (plain(trainer.model.state_dict()), state.global_step, state.best_metric, best)


def trainers_files(out):
    from safetensors.torch import load_file

    def content(folder):
        state = json.loads((folder / "trainer_state.json").read_text())
        best = os.path.basename(state["best_model_checkpoint"] or "")
        moments = [plain(entry) for entry in torch.load(folder / "optimizer.pt")["state"].values()]
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
        return names, plain(load_file(folder / "model.safetensors")), moments, best, state["best_metric"]

    return {folder.name: content(folder) for folder in out.glob("checkpoint-*")}


@pytest.mark.parametrize("case", cases(TRAINER, quick=["early stop"]))
def test_trainer(node, tmp_path, case):
    def run(out, **more):
        return train(tmp_path / out, TRAINER[case], True, **more)

    trained, result = train(tmp_path / "stock", TRAINER[case], False)
    files = trainers_files(tmp_path / "stock")
    restart(node)
    assert run("whole") == (trained, result) and trainers_files(tmp_path / "whole") == files
    restart(node)
    assert run("whole") == ([], result) and trainers_files(tmp_path / "whole") == files
    shutil.move(tmp_path / "whole", tmp_path / "moved")
    restart(node)
    assert run("moved") == ([], result) and trainers_files(tmp_path / "moved") == files
    for first in (2, 3):
        assert through_crashes(node, run, f"crashes-{first}", trained[-1], first)[1] == result
        found = trainers_files(tmp_path / f"crashes-{first}")
        extra = found.keys() - files.keys()  # a crash commits the last save, and that counts towards the limit
        assert extra <= {f"checkpoint-{step - 1}" for step in range(first, 17, 2)}
        assert all(found[name][:3] == files[name][:3] for name in found.keys() - extra)
        assert len(found) == len(files) if files.keys() - found.keys() else len(found) >= len(files)


def test_trainer_finds_its_best_model_when_it_goes_on_in_a_moved_folder(node, tmp_path):
    options = BEST | {"save_total_limit": 2, "lr_scheduler_type": "constant"}
    _, result = train(tmp_path / "stock", options, False)
    restart(node)
    train(tmp_path / "old", options | {"max_steps": 6}, True)
    shutil.move(tmp_path / "old", tmp_path / "new")
    restart(node)
    assert train(tmp_path / "new", options, True) == ([7, 8, 9, 10], result)
    assert trainers_files(tmp_path / "new") == trainers_files(tmp_path / "stock")


TOP = {"monitor": "score", "save_top_k": 2}
LIGHTNING = {
    "top k, one name": {"keep": [TOP | {"filename": "best"}], "val_check_interval": 2},
    "early stop": {"keep": [{"monitor": "score"}], "patience": 1},
    "steps, own generator": {"keep": [{"every_n_train_steps": 3}], "max_steps": 10, "loader": "stateful, generator"},
    "plain loader": {"keep": [{}], "loader": "plain"},
    "defaults": {"keep": [{}]},
    "top k and last": {"keep": [TOP | {"save_last": True}], "val_check_interval": 2},
    "link": {"keep": [TOP | {"save_last": "link"}]},
    "all": {"keep": [{"save_top_k": -1, "every_n_train_steps": 2, "save_last": True}]},
    "only last": {"keep": [{"save_top_k": 0, "save_last": True}]},
    "every other epoch": {"keep": [{"every_n_epochs": 2}]},
    "two callbacks": {"keep": [{"monitor": "score"}, {"every_n_train_steps": 4, "save_top_k": -1}]},
    "two callbacks, one hook": {"keep": [{"monitor": "score"}, {"save_top_k": -1}]},
    "weights only beside": {"keep": [{"monitor": "score", "save_weights_only": True, "filename": "best"}, {}]},
    "ends within an epoch": {"keep": [{}], "max_steps": 10},
    "early stop within an epoch": {"keep": [TOP], "patience": 1, "val_check_interval": 2},
    "early stop, least epochs": {"keep": [TOP], "patience": 1, "min_epochs": 3, "max_epochs": 4},
    "early stop, by steps": {"keep": [{"every_n_train_steps": 3}], "patience": 1, "max_steps": 16},
    "limit of batches": {"keep": [{}], "limit_train_batches": 3},
    "accumulation": {"keep": [{"monitor": "score"}], "accumulate_grad_batches": 2},
    "rare validation": {"keep": [{"monitor": "score"}], "check_val_every_n_epoch": 2, "max_epochs": 4},
    "plateau": {"keep": [{"monitor": "score"}], "plateau": True, "max_epochs": 4},
    "plateau, by steps": {"keep": [{}], "plateau": True, "max_steps": 16},
    "plain loader, by steps": {"keep": [{}], "loader": "plain", "max_steps": 12},
    "plain loader, own generator": {"keep": [{}], "loader": "plain, generator"},
    "sampler with epochs": {"keep": [{}], "loader": "epochs"},
    "sampler with epochs, by steps": {"keep": [{}], "loader": "epochs", "max_steps": 12},
}


def fit(out, options, flash, crash_at=None, callbacks=()):
    """With dropout, and shuffled epochs of four steps."""
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
    from torchdata.stateful_dataloader import StatefulDataLoader

    from slurmflash.integrations.lightning import enable

    class Module(lightning.LightningModule):
        lr = 0.001

        def training_step(self, batch):
            if self.global_step + 1 == crash_at:
                raise Crash
            trained.append((self.global_step + 1, self.current_epoch, batch.tolist()))
            return self.net(batch[:, None].float()).square().mean()

        def validation_step(self, _):
            self.log("score", float(SCORES[self.global_step]))

        def on_train_end(self):
            assert all(os.path.exists(keeper.best_model_path or ".") for keeper in keepers)

        def configure_optimizers(self):
            optimizer, schedulers = torch.optim.Adam(self.parameters(), self.lr), torch.optim.lr_scheduler
            made = schedulers.ReduceLROnPlateau(optimizer, patience=0) if plateau else schedulers.StepLR(optimizer, 1)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": made, "monitor": "score"}}

    options, trained, module = {"max_epochs": None if "max_steps" in options else 3, **options}, [], Module()
    module.net, kind, plateau = network(), options.pop("loader", "stateful"), options.pop("plateau", False)
    order = {"sampler": DistributedSampler(range(8), 1, 0)} if kind == "epochs" else {"shuffle": True}
    generator = torch.Generator().manual_seed(1) if "generator" in kind else None
    loader = (StatefulDataLoader if "stateful" in kind else DataLoader)(range(8), 2, generator=generator, **order)
    keepers = [ModelCheckpoint(out, **keep) for keep in options.pop("keep")]
    stoppers = [EarlyStopping("score", patience=options.pop("patience"))] if "patience" in options else []
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "default_root_dir": out}
    trainer = lightning.Trainer(callbacks=[*keepers, *stoppers, *callbacks], **options)
    if flash:
        enable(trainer, memory_steps=1 if "stateful" in kind else "epoch")
    trainer.fit(module, loader, DataLoader(range(1)), ckpt_path="last")
    best = [os.path.basename(keeper.best_model_path) for keeper in keepers]
    return trained, (plain(module.state_dict()), trainer.global_step, best)


def lightnings_files(out, but=""):
    loaded = {file.name: torch.load(file) for file in out.glob("*.ckpt") if file.name != but}
    return {name: (saved["global_step"], saved["epoch"], plain(saved["state_dict"])) for name, saved in loaded.items()}


@pytest.mark.parametrize("case", cases(LIGHTNING, quick=list(LIGHTNING)[:4]))
def test_lightning(node, tmp_path, case):
    def run(out, **more):
        return fit(tmp_path / out, LIGHTNING[case], True, **more)

    trained, result = fit(tmp_path / "stock", LIGHTNING[case], False)
    files = lightnings_files(tmp_path / "stock")
    restart(node)
    assert run("whole") == (trained, result) and lightnings_files(tmp_path / "whole") == files
    restart(node)
    assert run("whole") == ([], result) and lightnings_files(tmp_path / "whole") == files
    shutil.move(tmp_path / "whole", tmp_path / "moved")
    restart(node)
    assert run("moved") == ([], result) and lightnings_files(tmp_path / "moved") == files
    for first in (2, 3):
        tail, resumed = through_crashes(node, run, out := f"crashes-{first}", result[1], first)
        assert tail == trained[-len(tail) :] and resumed == result
        assert lightnings_files(tmp_path / out, but="last.ckpt") == lightnings_files(tmp_path / "stock", "last.ckpt")


@pytest.mark.frameworks
def test_lightnings_search_for_a_learning_rate(node, tmp_path):
    from lightning.pytorch.callbacks import LearningRateFinder

    restart(node)
    results = [
        fit(
            tmp_path / out,
            {"keep": [{}], "loader": "epochs"},
            flash,
            callbacks=[LearningRateFinder(num_training_steps=14)],
        )
        for out, flash in [("stock", False), ("out", True)]
    ]
    assert results[0] == results[1] and lightnings_files(tmp_path / "out") == lightnings_files(tmp_path / "stock")


@pytest.mark.parametrize("every", [6, pytest.param(4, marks=pytest.mark.frameworks)])
def test_lightning_goes_on_exactly_when_it_is_given_more_steps(node, tmp_path, every):
    options = {"keep": [{"every_n_train_steps": every, "save_last": True}], "loader": "stateful, generator"}
    trained, result = fit(tmp_path / "stock", options | {"max_steps": 12}, False)
    restart(node)
    fit(tmp_path / "out", options | {"max_steps": 6}, True)
    restart(node)
    assert fit(tmp_path / "out", options | {"max_steps": 12}, True) == (trained[6:], result)


def test_lightnings_own_save_on_an_exception_changes_no_other_file(node, tmp_path, shm, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(shm))  # from another file system, Lightning copies into the old file
    options = {"keep": [TOP | {"save_last": True, "save_on_exception": True}]}
    for out, flash in [("stock", False), ("out", True)]:
        restart(node)
        with pytest.raises(Crash):
            fit(tmp_path / out, options, flash, crash_at=7, callbacks=[waiting_for(tmp_path / out / "last.ckpt")])
    assert lightnings_files(tmp_path / "out", "last.ckpt") == lightnings_files(tmp_path / "stock", "last.ckpt")


@pytest.mark.frameworks
def test_a_lightning_run_changes_over_in_both_directions(node, tmp_path, shm, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(shm))
    options = {"keep": [{"save_top_k": -1, "save_last": True}], "loader": "epochs"}
    trained, _ = fit(tmp_path / "stock", options | {"max_steps": 16}, False)
    fit(out := tmp_path / "out", options | {"max_steps": 4}, False)
    restart(node)
    assert fit(out, options | {"max_steps": 12}, True)[0] == trained[4:12]
    before = lightnings_files(out, but="last.ckpt")
    fit(out, options | {"max_steps": 16}, False)
    assert {name: lightnings_files(out)[name] for name in before} == before
    restart(node)
    assert [step for step, *_ in fit(out, options | {"max_steps": 17}, True)[0]] == [17]


def waiting_for(file):
    from lightning.pytorch.callbacks import LambdaCallback

    return LambdaCallback(on_train_epoch_start=lambda trainer, _: trainer.current_epoch and until(file.exists, "it"))


def test_lightning_says_that_a_plain_loader_cannot_resume_within_an_epoch(node, tmp_path):
    import lightning
    from lightning.pytorch.demos.boring_classes import BoringModel

    from slurmflash.integrations.lightning import enable

    restart(node)
    keeper = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / "out")
    enable(trainer := lightning.Trainer(max_steps=1, logger=False, callbacks=[keeper]))
    with pytest.warns(UserWarning, match='DataLoader has no state_dict.*memory_steps="epoch"'):
        trainer.fit(BoringModel())
