"""Plays scenes (see harness/scenes.py) of examples/train_megatron.py.

`args` are the example's, and `args_after_kill` are added for the second attempt. With `stock`, slurmflash has no part:
Megatron's own loader reads the folder `load`, and its own saver writes the step `save` to --ckpt-dir.
"""

import queue
from pathlib import Path

import torch.distributed as dist
import train_megatron as example
from harness import scenes, until
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.strategies import filesystem_async

from slurmflash import SlurmflashError
from slurmflash.integrations.megatron import MegatronCheckpointer

real_step, real_load, real_new_group = example.Training.step, MegatronCheckpointer.load, dist.new_group


def load(self, *arguments, **options):
    loaded = real_load(self, *arguments, **options)
    if self.resumed:
        print(f"resumed {self.resumed.step} from {self.resumed.source}")
    return loaded


def stock(scene, args):
    training, done = example.Training(args), 0
    if folder := scene.get("load"):
        done = int(Path(folder, "latest_checkpointed_iteration.txt").read_text())
        training.restore(dist_checkpointing.load(training.sharded_state(True), f"{folder}/iter_{done:07d}"))
    for step in range(done + 1, args.steps + 1):
        training.step(step)
        if step == scene.get("save"):
            (folder := Path(args.ckpt_dir, f"iter_{step:07d}")).mkdir(parents=True, exist_ok=True)
            dist_checkpointing.save(training.sharded_state(), str(folder))
            Path(args.ckpt_dir, "latest_checkpointed_iteration.txt").write_text(str(step))
    print(f"weights {training.digest()}")


def run(scene):
    def step(self, step):
        scenes.before_step(scene, step)
        if gate := scene.get("gates", {}).get(str(step)):
            until(Path(gate).exists, f"the test to create {gate}", 200)
        real_step(self, step)

    example.Training.step = step
    again = scene.get("args_after_kill", []) if Path(f"{scene['name']}.killed").exists() else []
    args = example.parse_args([*scene["args"], *again])
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    if [args.tp, args.pp] != layout:
        parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(args.tp, args.pp)
        layout[:] = args.tp, args.pp
    try:
        stock(scene, args) if scene.get("stock") else example.train(args)
    except SlurmflashError as error:
        if not scene.get("refused"):
            raise
        print(f"refused: {error}")


def new_group(ranks=None, **_):
    """Megatron makes a hundred groups, most with the same ranks, and on two cores that takes seconds."""
    if (key := tuple(ranks or ())) not in groups:
        groups[key] = real_new_group(ranks)
    return groups[key]


layout, groups = [], {}
dist.new_group, dist.destroy_process_group = new_group, lambda group: None
filesystem_async._results_queue = queue.Queue()  # or each rank's first save would spawn a process that imports all anew
MegatronCheckpointer.load = load
scenes.play(run)
