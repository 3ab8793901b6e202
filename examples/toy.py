"""The model and the data of the frameworks' examples: train_gpt.py's, in the form that all of them can take."""

import hashlib
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from train_gpt import GPT, read_text

CONTEXT = 32
BATCH = 4  # for each rank


class Model(GPT):
    def __init__(self, width: int, layers: int) -> None:
        torch.manual_seed(0)
        super().__init__(CONTEXT, width, layers, dropout=0.1)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """The loss."""
        return F.cross_entropy(super().forward(rows[:, :-1]).flatten(0, 1).float(), rows[:, 1:].flatten())


def rows() -> torch.Tensor:
    return read_text(None, CONTEXT).long()


def batch(data: torch.Tensor, step: int, rank: int) -> torch.Tensor:
    """It depends only on the step, so there is no position to save."""
    return data[torch.randint(len(data), (BATCH,), generator=torch.Generator().manual_seed(step * 4096 + rank))]


def fingerprint(tensors: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        whole = tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
        digest.update(whole.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
