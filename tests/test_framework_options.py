"""The frameworks' own options under slurmflash, on one rank in this process."""

import json
import os
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from slurmflash.errors import UsageError
from slurmflash.store import open_store

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Crash(Exception):
    pass


@pytest.fixture(autouse=True)
def own_environment(shm):
    with mock.patch.dict(os.environ, SLURMFLASH_CKPT=json.dumps({"shm_dir": str(shm)})):
        yield


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True))


def hf_trainer(out, crash_at=None, callbacks=(), **options):
    """Its best step is 4."""
    import transformers

    class Crashing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == crash_at:
                raise Crash

    transformers.set_seed(0)
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=16, n_embd=8, n_layer=1, n_head=1))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(16, (100, 8))]
    options = {"save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "metric_for_best_model": "score", **options}
    args = transformers.TrainingArguments(str(out), max_steps=10, use_cpu=True, disable_tqdm=True, **options)
    trainer = transformers.Trainer(
        model,
        args,
        train_dataset=rows,
        eval_dataset=rows[:2],
        compute_metrics=lambda _: {"score": -abs(trainer.state.global_step - 4)},
        callbacks=[Crashing(), *callbacks],
    )
    return trainer


@pytest.mark.parametrize(("where", "limit"), [("folder", 1), ("folder", 3), ("s3", 2)])
def test_trainer_keeps_and_loads_the_best_model_across_a_crash(tmp_path, request, where, limit):
    from slurmflash.integrations.transformers import enable

    options = {"save_total_limit": limit, "load_best_model_at_end": True}
    (stock := hf_trainer(tmp_path / "stock", **options)).train()
    url = f"s3://{request.getfixturevalue('bucket')}/run" if where == "s3" else None
    enable(crashing := hf_trainer(tmp_path / "out", crash_at=8, **options), dir=url, memory_steps=1)
    with pytest.raises(Crash):
        crashing.train()
    enable(trainer := hf_trainer(tmp_path / "out", **options), dir=url, memory_steps=1)
    trainer.train(resume_from_checkpoint=True)
    store = open_store(url or str(tmp_path / "out"))
    assert trainer._initial_global_step == 7 and same(trainer.model, stock.model)
    assert trainer.state.best_model_checkpoint == store.url("checkpoint-4")
    assert {name for name in store.list() if name.startswith("check")} == set(os.listdir(tmp_path / "stock"))
    assert json.loads(store.get("checkpoint-4/trainer_state.json"))["best_model_checkpoint"] == store.url(
        "checkpoint-4"
    )


def test_trainer_does_not_train_on_after_its_last_step_and_callbacks_find_their_folder(tmp_path):
    import transformers

    from slurmflash.integrations.transformers import enable

    class Reading(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            seen.append(os.path.exists(f"{args.output_dir}/checkpoint-{state.global_step}/model.safetensors"))

    seen = []
    enable(first := hf_trainer(tmp_path, callbacks=[Reading()]))
    with pytest.warns(UserWarning, match="wait for each commit, as Reading.on_save"):
        first.train()
    assert seen == [True] * 5
    enable(again := hf_trainer(tmp_path))
    assert again.train().global_step == 10 and same(again.model, first.model)


def test_trainer_refuses_at_start_up(tmp_path, monkeypatch):
    from slurmflash.integrations.transformers import enable

    with pytest.raises(UsageError, match="does not support Trainer with save_only_model"):
        enable(hf_trainer(tmp_path, save_only_model=True))
    trainer = hf_trainer(tmp_path)
    monkeypatch.delattr(type(trainer), "_save_checkpoint")
    with pytest.raises(UsageError, match=r"needs Trainer\._save_checkpoint"):
        enable(trainer)


def test_accelerates_automatic_names_and_limit(tmp_path):
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    from slurmflash.integrations.accelerate import enable

    def start():
        project = ProjectConfiguration(str(tmp_path), automatic_checkpoint_naming=True, total_limit=2)
        accelerator = Accelerator(cpu=True, project_config=project)
        return accelerator, accelerator.prepare(nn.Linear(3, 3))

    accelerator, model = start()
    with enable(accelerator, memory_steps=1) as ckpt:
        assert accelerator.load_state() is None
        for step in range(1, 8):
            nn.init.constant_(model.weight, step)
            accelerator.save_state(persist=step % 2 == 0)
        ckpt.wait()
        assert sorted(os.listdir(tmp_path / "checkpoints")) == ["checkpoint_1", "checkpoint_2"]
    accelerator, model = start()
    accelerator.load_state()
    assert model.weight.eq(7).all(), "Accelerate alone finds the newest"
    accelerator, model = start()
    with enable(accelerator):
        assert accelerator.load_state() == str(tmp_path / "checkpoints/checkpoint_3") and model.weight.eq(7).all()
        assert accelerator.save_state() == str(tmp_path / "checkpoints/checkpoint_4")
        accelerator.load_state(tmp_path / "checkpoints/checkpoint_3")
        accelerator.project_configuration.automatic_checkpoint_naming = False
        with pytest.raises(UsageError, match="each checkpoint needs a folder of its own"):
            accelerator.save_state(tmp_path)


def fit(out, flash, crash_at=None, steps=12, checkpoint=None, **options):
    """With dropout, and epochs of four steps. Its best step is 4."""
    import lightning

    from slurmflash.integrations.lightning import enable

    class Module(lightning.LightningModule):
        def training_step(self, _):
            if self.global_step + 1 == crash_at:
                raise Crash
            self.steps.append(self.global_step + 1)
            return self.net(torch.ones(2, 4)).square().sum()

        def validation_step(self, _):
            self.log("score", float(abs(self.global_step - 4)))

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters())
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    def loader():
        return DataLoader(range(4), generator=torch.Generator())

    torch.manual_seed(0)
    module = Module()
    module.net, module.steps = nn.Sequential(nn.Linear(4, 9), nn.Dropout()), []
    callback = lightning.pytorch.callbacks.ModelCheckpoint(out, **(checkpoint or {}))
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, **options}
    trainer = lightning.Trainer(max_steps=steps, callbacks=[callback], **options)
    if flash:
        enable(trainer, memory_steps=1)
    trainer.fit(module, loader(), loader(), ckpt_path="last")
    return module, callback


@pytest.mark.parametrize(
    ("checkpoint", "options"),
    [
        ({"monitor": "score", "save_last": True}, {}),
        ({"monitor": "score", "save_top_k": 2, "save_last": "link"}, {"val_check_interval": 2}),
        ({"every_n_train_steps": 3}, {}),
    ],
    ids=["best", "link", "steps"],
)
def test_lightning_resumes_exactly_from_any_step_and_keeps_its_files(tmp_path, checkpoint, options):
    expected, stock = fit(tmp_path / "stock", False, checkpoint=checkpoint, **options)
    for crash_at in (2, 3, 5, 7, 10):
        with pytest.raises(Crash):
            fit(tmp_path / "out", True, crash_at, checkpoint=checkpoint, **options)
    module, callback = fit(tmp_path / "out", True, checkpoint=checkpoint, **options)
    assert module.steps == [10, 11, 12] and same(module, expected)
    assert {path.name for path in (tmp_path / "out").glob("*.ckpt")} == {*os.listdir(tmp_path / "stock"), "last.ckpt"}
    assert os.path.basename(callback.best_model_path) == os.path.basename(stock.best_model_path)
    best, stock_best = (torch.load(c.best_model_path)["state_dict"] for c in (callback, stock))
    torch.testing.assert_close(best, stock_best, rtol=0, atol=0)


def test_lightning_prefers_a_later_checkpoint_of_its_own(tmp_path):
    fit(tmp_path, True, steps=4, checkpoint={"save_last": True})
    fit(tmp_path, False, steps=8, checkpoint={"save_last": True})
    module, _ = fit(tmp_path, True, checkpoint={"save_last": True})
    assert module.steps == [9, 10, 11, 12]


def test_lightning_refuses_at_start_up(tmp_path, monkeypatch):
    from lightning.pytorch.loggers import CSVLogger
    from lightning.pytorch.plugins import AsyncCheckpointIO
    from lightning.pytorch.plugins.environments import SLURMEnvironment

    with pytest.raises(UsageError, match="with AsyncCheckpointIO"):
        fit(tmp_path, True, plugins=[AsyncCheckpointIO()])
    with pytest.raises(UsageError, match="the logger counts up"):
        fit(None, True, logger=CSVLogger(tmp_path))
    with pytest.raises(UsageError, match="without save_weights_only"):
        fit(tmp_path, True, checkpoint={"save_weights_only": True})
    monkeypatch.setenv("SLURMFLASH_SOCKET", str(tmp_path / "agent"))
    with pytest.raises(UsageError, match="with SLURMEnvironment"):
        fit(tmp_path, True, plugins=[SLURMEnvironment()])
