"""Builds a commit's `.metadata` for stock DCP from the parts that the nodes have prepared.

A node writes its part beside its files. The tensors' share of the result is kept for as long as their parts stay
the same, which they do until the state's structure changes. Where building it is long work, a helper process does it.
"""

import contextlib
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import msgspec

from slurmflash.bundled import module_command
from slurmflash.snapshot.format import dcp
from slurmflash.snapshot.format.model import File
from slurmflash.snapshot.storage.catalog import Marker, PartSums, checksum, read_each
from slurmflash.store import Store

_HEAVY = 4 << 20  # bytes of parts; more would occupy the agent for over a quarter of a second
_HELPER_S = 600


def write_part(
    store: Store, folder: str, node: str, files: Sequence[File], read: Callable[[str, int, int], bytes | None]
) -> PartSums:
    tensors, values = dcp.tensor_part(files, read, store.url(folder)), dcp.value_part(files, read, store.url(folder))
    store.put(f"{folder}/metadata-{node}", tensors + values)
    return PartSums(len(tensors), checksum(tensors), checksum(values))


class MetadataBuilder:
    def __init__(self) -> None:
        self._last: tuple[object, bytes, list[str]] = (None, b"", [])  # the tensors' share, after what it came from

    def build(self, store: Store, folder: str, markers: Mapping[str, Marker]) -> dict[str, bytes]:
        """The files to add to a persist, given each node's marker."""

        def read(name: str, start: int, length: int) -> bytes | None:
            return store.get(f"{folder}/{name}", start, length)

        def part(node: str, *, tensors: bool) -> bytes:
            if sums := markers[node].part:
                data = store.get(f"{folder}/metadata-{node}", *((0, sums.split) if tensors else (sums.split, None)))
                if data and checksum(data) == (sums.tensors if tensors else sums.values):
                    return data
            return (dcp.tensor_part if tensors else dcp.value_part)(markers[node].files, read, store.url(folder))

        nodes = sorted(markers)
        tables = [dcp.tables_among(markers[node].files) for node in nodes]
        order = {file.name: at for at, file in enumerate(dcp.tables_among([f for each in tables for f in each]))}
        places = [[order[file.name] for file in each] for each in tables]
        sums = [marker.part.tensors for node in nodes if (marker := markers[node]).part]
        if len(sums) < len(nodes) or (last := self._last)[0] != (sums, places):
            self._last = last = (None, b"", [])  # frees it first
            parts = list(zip(places, read_each(partial(part, tensors=True), nodes).values(), strict=True))
            self._last = last = ((sums, places), *_assemble(parts))

        alike = {node: marker.part.values if marker.part else node for node, marker in markers.items()}
        fetched = read_each(partial(part, tensors=False), {same: node for node, same in alike.items()}.values())
        decoded = {alike[node]: dcp.read_value_part(data) for node, data in fetched.items()}
        by_rank = {
            file.rank: leaves
            for node in nodes
            for file, leaves in zip(dcp.indexes_among(markers[node].files), decoded[alike[node]], strict=True)
        }
        return dcp.complete(folder.partition("/")[2], [*order], *last[1:], [by_rank[rank] for rank in sorted(by_rank)])


def _assemble(parts: list[tuple[list[int], bytes]]) -> tuple[bytes, list[str]]:
    if sum(len(data) for _, data in parts) > _HEAVY:
        # Slurm may signal all of a job's processes, and a site's Python may print at its start.
        with contextlib.suppress(OSError, subprocess.SubprocessError, msgspec.DecodeError):
            command, given = module_command("slurmflash.snapshot.storage.metadata"), msgspec.msgpack.encode(parts)
            done = subprocess.run(command, input=given, capture_output=True, timeout=_HELPER_S, check=True)
            return msgspec.msgpack.decode(done.stdout, type=tuple[bytes, list[str]])
    return dcp.assemble(parts)


if __name__ == "__main__":
    _parts = msgspec.msgpack.decode(sys.stdin.buffer.read(), type=list[tuple[list[int], bytes]])
    sys.stdout.buffer.write(msgspec.msgpack.encode(dcp.assemble(_parts)))
