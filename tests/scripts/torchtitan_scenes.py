"""Plays scenes (see harness/scenes.py) of examples/train_torchtitan.py.

`config` is for torchtitan's own manager. Unless `stock`, the override then puts slurmflash's in its place.
Training ends after the step `until`, as if the job had been stopped there.
"""

import dataclasses

import torch.distributed as dist
import train_torchtitan as example
from harness import scenes
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.config import Configurable, Function, OverrideConfig, apply_overrides

from slurmflash import SlurmflashError


@dataclasses.dataclass(kw_only=True, slots=True)
class Recipe(Configurable.Config):
    checkpointer: CheckpointManager.Config


def train(scene):
    options = {"interval": 4, "last_save_model_only": False, **scene.get("config", {})}
    if "exempt" in scene:
        options["purge_exempt"] = Function.Config(fn=lambda step: step == scene["exempt"])
    recipe = Recipe(checkpointer=CheckpointManager.Config(**options))
    if not scene.get("stock"):
        flash = ("slurmflash.integrations.torchtitan.flash", {"memory_steps": 1, **scene.get("settings", {})})
        apply_overrides(OverrideConfig(imports=[flash]), recipe)
    training = example.Training(
        example.parse_args(["--steps=8", f"--output-dir={scene['folder']}"]), recipe.checkpointer
    )
    manager = training.checkpointer
    if manager.load(step=recipe.checkpointer.load_step):
        resumed = getattr(manager, "resumed", None)
        print(f"resumed {training.step} from {resumed.source if resumed else 'torchtitan'}")
    while training.step < scene.get("until", 8):
        scenes.before_step(scene, training.step + 1)
        training.train_step()
        manager.save(training.step, last_step=training.step == 8)
    manager.close()
    print(f"weights {training.digest()}")


def run(scene):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    try:
        train(scene)
    except SlurmflashError as error:
        if not scene.get("refused"):
            raise
        print(f"refused: {error}")


scenes.play(run)
