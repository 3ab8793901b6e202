"""A batch sampler whose position does not depend on the world size."""

import os
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
import torch.distributed as dist

from slurmflash.errors import StateError, UsageError


class ElasticSampler:
    """Deals each global batch out to the ranks. Step N has the same samples at any size.

    Pass it as a DataLoader's `batch_sampler`, and put it in the state. Call `advance` after each step: a
    loader reads ahead, so only the loop knows what has been trained on. A pass over the loader goes from
    there to the end of the epoch. Give the loader its own `generator`, or each pass draws from the global one.

    Args:
        data: The dataset, or its length.
        global_batch: Samples in one step, over all ranks. Where it does not divide evenly, the first ranks
            get one more; `accumulate` weighs their losses to match.
        drop_last: Leave out an epoch's last, short batch. Otherwise it is padded to full size with the
            epoch's first samples; `padding` says how many.
    """

    def __init__(
        self,
        data: Sized | int,
        global_batch: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        grouped = dist.is_available() and dist.is_initialized()
        if rank is None:
            rank = dist.get_rank() if grouped else int(os.environ.get("RANK", 0))
        if world_size is None:
            world_size = dist.get_world_size() if grouped else int(os.environ.get("WORLD_SIZE", 1))
        self.size = data if isinstance(data, int) else len(data)
        if global_batch < world_size:
            raise UsageError(f"global_batch ({global_batch}) leaves some of the {world_size} ranks without a sample")
        if self.size < (global_batch if drop_last else 1):
            raise UsageError(f"{self.size} samples do not make one batch of {global_batch}")
        self.global_batch = global_batch
        self.seed = seed
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.epoch = 0
        self.position = 0  # samples of this epoch that have been trained on
        each, extra = divmod(global_batch, world_size)
        self._first = rank * each + min(rank, extra)
        self.local_batch = each + (rank < extra)
        self.largest_batch = each + bool(extra)  # of any rank
        self.share = self.local_batch * world_size / global_batch  # of the loss, given that DDP averages

    @property
    def padding(self) -> int:
        """Samples that each epoch repeats."""
        return 0 if self.drop_last else -self.size % self.global_batch

    def __len__(self) -> int:
        """Steps left in this epoch."""
        left = self.size - self.position
        return left // self.global_batch if self.drop_last else -(-left // self.global_batch)

    def __iter__(self) -> Iterator[list[int]]:
        # RandomState, because numpy promises that its stream never changes.
        order = np.random.RandomState([self.seed % 2**32, self.epoch]).permutation(self.size) if self.shuffle else None
        starts = range(self.position, self.position + len(self) * self.global_batch, self.global_batch)
        batches = (
            np.arange(start + self._first, start + self._first + self.local_batch) % self.size for start in starts
        )
        return ((batch if order is None else order[batch]).tolist() for batch in batches)

    def advance(self) -> None:
        """Counts one step as trained."""
        self.position += self.global_batch
        self._wrap()

    def state_dict(self) -> dict[str, Any]:
        return {"size": self.size, "seed": self.seed, "epoch": self.epoch, "position": self.position}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["size"] != self.size:
            raise StateError(
                f"the sampler was saved for {state['size']} samples, but the data now has {self.size}; "
                "to start the data over, name the sampler in load(state, skip=[...])"
            )
        self.seed, self.epoch, self.position = state["seed"], state["epoch"], state["position"]
        self._wrap()

    def _wrap(self) -> None:
        if self.size - self.position < (self.global_batch if self.drop_last else 1):
            self.epoch, self.position = self.epoch + 1, 0
