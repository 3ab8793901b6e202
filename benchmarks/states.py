"""The states that the benchmarks save."""

from typing import Any

import torch
from torch import nn

State = dict[str, Any]


def gpt2(layers: int = 12, width: int = 768) -> nn.Module:
    """Its tensors, without its forward pass. By default 124M parameters."""

    def block() -> nn.Module:
        linear = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        return nn.Sequential(nn.LayerNorm(width), nn.LayerNorm(width), *(nn.Linear(*sizes) for sizes in linear))

    embeddings = nn.Embedding(50257, width), nn.Embedding(1024, width)
    return nn.Sequential(*embeddings, *(block() for _ in range(layers)), nn.LayerNorm(width))


def with_adamw(model: nn.Module) -> State:
    """After one step. Further steps find no gradients, and so take no time."""
    optim = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.rand_like(parameter)
    optim.step()
    optim.zero_grad()
    return {"model": model, "optim": optim}


def make(name: str) -> State:
    return with_adamw(gpt2()) if name == "gpt2" else {f"layer{n}": torch.rand(4096) for n in range(20_000)}


def plain(state: State) -> State:
    return {key: value if isinstance(value, torch.Tensor) else value.state_dict() for key, value in state.items()}


def tensors(node: Any) -> list[torch.Tensor]:
    if isinstance(node, dict):
        return [tensor for child in node.values() for tensor in tensors(child)]
    return [node] if isinstance(node, torch.Tensor) else []


def copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def describe(state: State) -> str:
    found = tensors(plain(state))
    return (
        f"{sum(t.nbytes for t in found) / 2**30:.2f} GiB in {len(found):,} tensors, {torch.get_num_threads()} threads"
    )
