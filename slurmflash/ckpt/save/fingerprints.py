"""Fingerprints of tensors' bytes. They show that replicas are equal, and that a frozen tensor has not changed."""

import ctypes
import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import torch
import xxhash

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PER_THREAD = 8 << 20  # bytes
_ROW = 4096  # words of 32 bits
_ROWS_AT_ONCE = 1024  # takes 64 MiB of the device's memory


def fingerprints(tensors: Sequence[torch.Tensor]) -> list[bytes]:
    """Of 16 bytes each. A tensor on an accelerator is first reduced there, to a thousandth of its size."""
    with torch.no_grad():
        if not all(tensor.is_cpu for tensor in tensors):
            sums = [tensor if tensor.is_cpu else row_sums(tensor) for tensor in tensors]
            tensors = [tensor.cpu() for tensor in sums]  # all is queued before the first wait
        threads = min(torch.get_num_threads(), sum(tensor.nbytes for tensor in tensors) // _PER_THREAD)
    if threads < 2:
        return [*map(_digest, tensors)]
    length = -(-len(tensors) // (16 * threads))
    batches = [tensors[at : at + length] for at in range(0, len(tensors), length)]
    with ThreadPoolExecutor(threads, "slurmflash-fingerprint") as pool:
        return [*chain.from_iterable(pool.map(lambda batch: [*map(_digest, batch)], batches))]


def row_sums(tensor: torch.Tensor) -> torch.Tensor:
    """Two sums for each row of words, with random odd weights, modulo 2**64.

    A change of one word always shows. Any other change is missed with a chance of at most 2**-64.
    """
    data = _dense(tensor).detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
    weights, sums, row = _weights(tensor.device), [], 4 * _ROW
    whole = len(data) - len(data) % row
    for part in filter(len, [*data[:whole].split(row * _ROWS_AT_ONCE), data[whole:]]):
        if len(part) % row or part.storage_offset() % 4:
            part = torch.cat([part, part.new_zeros(-len(part) % row)])
        sums.append((part.view(torch.int32).view(-1, 1, _ROW) * weights).sum(-1))
    return torch.cat(sums) if sums else data


@functools.cache
def _weights(device: torch.device) -> torch.Tensor:
    drawn = [xxhash.xxh3_64_intdigest(b"", seed) - (1 << 63) | 1 for seed in range(2 * _ROW)]
    return torch.tensor(drawn, device=device).view(2, _ROW)


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor whose memory holds the bytes that a copy would store."""
    if type(tensor) in _PLAIN and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device).copy_(tensor.detach())


def _digest(tensor: torch.Tensor) -> bytes:
    tensor, digest = _dense(tensor), xxhash.xxh3_128()
    if length := tensor.nbytes:
        digest.update(memoryview((ctypes.c_char * length).from_address(tensor.data_ptr())))  # releases the GIL
    return digest.digest()
