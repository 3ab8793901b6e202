"""Trains a small byte-level GPT with Megatron-LM's `pretrain` loop. It needs megatron-core 0.21, and so Python 3.12.

    slurmflash run worker.per_node=2 -- examples/pretrain_megatron.py --tensor-model-parallel-size=2

It takes Megatron's own options, over the defaults below. The two lines marked "resume:" are all that slurmflash needs.
"""

import sys
from pydoc_data.topics import topics

import megatron_on_cpu  # noqa: F401
import torch
from megatron.core.enums import ModelType
from megatron.training import get_args, pretrain
from megatron.training.argument_utils import pretrain_cfg_container_from_args
from megatron.training.arguments import parse_and_validate_args
from megatron.training.global_vars import set_run_config

from slurmflash.integrations import megatron as flash  # resume: this line, and the call of `enable` below

TEXT = "\n".join(topics.values()).encode()  # the language reference that comes with Python
DEFAULTS = f"""
    --num-layers=2 --hidden-size=32 --num-attention-heads=4 --seq-length=32 --max-position-embeddings=32 --bf16
    --tokenizer-type=NullTokenizer --vocab-size=256 --micro-batch-size=2 --global-batch-size=8 --num-workers=0
    --lr=3e-3 --lr-decay-style=cosine --train-iters=100 --log-interval=1 --eval-iters=0 --eval-interval=1000
    --save=checkpoints --save-interval=25 --distributed-backend={"nccl" if torch.cuda.is_available() else "gloo"}
    --transformer-impl=local --no-persist-layer-norm --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-rope-fusion --no-bias-gelu-fusion
""".split()


class Text(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return 1 << 30

    def __getitem__(self, index: int) -> torch.Tensor:
        length = get_args().seq_length + 1
        start = index * 7919 % (len(TEXT) - length)
        return torch.tensor(list(TEXT[start : start + length]))


def datasets(*_, **__):
    return Text(), None, None


datasets.is_distributed = True  # every rank reads for itself


def forward_step(batches, model):
    rows = next(batches).cuda()
    length = rows.shape[1] - 1
    positions = torch.arange(length, device="cuda").expand(len(rows), -1)
    mask = torch.ones(1, 1, length, length, dtype=torch.bool, device="cuda").triu(1)
    losses = model(rows[:, :-1], positions, mask, labels=rows[:, 1:])
    return losses, lambda losses: (losses.mean(), {"lm loss": losses.mean().detach()})


def main() -> None:
    sys.argv[1:1] = DEFAULTS
    config = pretrain_cfg_container_from_args(parse_and_validate_args())
    set_run_config(config)
    pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step)


if __name__ == "__main__":
    flash.enable(memory_steps=1)  # resume: to memory at every step, and to storage at each --save-interval
    main()
