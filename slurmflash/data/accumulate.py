"""Keeps the global batch constant at any size, by gradient accumulation."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from slurmflash.data.sampler import ElasticSampler


def accumulate(model: Any, batch: Any, sampler: ElasticSampler, micro_batch: int) -> Iterator[tuple[Any, float]]:
    """Cuts this rank's batch into pieces of at most `micro_batch`, and yields each with its weight.

    Run `(mean_loss * weight).backward()` on each. The averaged gradient is then that of the mean loss over
    the global batch, however unevenly it divides. DDP synchronises only on the last piece.
    All ranks get equally many pieces, as FSDP needs; one that is short of samples repeats one, with weight 0.

    `batch` is a tensor, or a tuple, list or dict of them, with the samples along the first dimension.
    """
    count = -(-sampler.largest_batch // micro_batch)
    for number in range(count):
        start, end = (sampler.local_batch * n // count for n in (number, number + 1))
        quiet = number + 1 < count and hasattr(model, "no_sync")
        with model.no_sync() if quiet else contextlib.nullcontext():
            yield _rows(batch, slice(start, max(end, start + 1))), sampler.share * (end - start) / sampler.local_batch


def _rows(batch: Any, rows: slice) -> Any:
    if isinstance(batch, Mapping):
        return {key: _rows(value, rows) for key, value in batch.items()}
    if isinstance(batch, list | tuple) and not isinstance(batch[0], str):
        return [_rows(value, rows) for value in batch]
    return batch[rows]
