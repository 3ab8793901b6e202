"""Tries a store: how quickly it answers, how fast it writes, and who wins a race to create."""

import os
import statistics
import time
from collections.abc import Iterator

from slurmflash.doctor.findings import Diagnosis
from slurmflash.report.formatting import host_list
from slurmflash.snapshot.format.model import human
from slurmflash.store import Store, probe

ROUNDS = 20
_BLOCK, _MOST_BLOCKS, _ENOUGH_S = 8 << 20, 16, 0.5
_SKEW_S = 5


def race(store: Store, folder: str) -> tuple[int, ...]:
    """The rounds that a thread here has won. Other nodes run the same rounds at the same time."""
    won = probe.race(store, [f"{folder}/race/{number}" for number in range(ROUNDS)])
    return tuple(int(key.rpartition("/")[2]) for key in won)


def shared(store: Store, folder: str, me: str, writers: list[str]) -> Iterator[Diagnosis]:
    """Each of the `writers` has put a file with its name into that folder of ckpt.dir."""
    seen = store.list(folder)
    if unseen := [name for name in writers if name not in seen]:
        text = f"{me} does not see what {host_list(unseen)} wrote to {store.root}, so no commit would be complete"
        remedy = "set ckpt.dir to a place that all nodes share; on a mount of a bucket, turn off its cache of listings"
        yield Diagnosis("problem", "ckpt.dir", text, remedy, tuple(unseen))


def versioning(key: str, store: Store) -> Iterator[Diagnosis]:
    """`key` is the setting that names the store."""
    if store.keeps_deleted():
        text = f"{key}={store.root} is in a versioned bucket, where deleting or replacing a file frees nothing"
        remedy = "add a lifecycle rule that expires noncurrent versions, or use a bucket without versioning"
        yield Diagnosis("warning", "versioning", text, remedy)


def records(store: Store, key: str, dead_after: float) -> Iterator[Diagnosis]:
    times = []
    for _ in range(5):
        began = time.monotonic()
        store.put(key, b"\n")
        times.append(time.monotonic() - began)
    text = (
        f"a record is written to run.dir in {statistics.median(times) * 1000:.1f} ms (at most {max(times) * 1000:.1f})"
    )
    if max(times) > dead_after / 10:
        yield Diagnosis("warning", "latency", text, "raise rdzv.dead_after, or put run.dir on quicker storage")
    else:
        yield Diagnosis("ok", "latency", text)
    if (written := store.modified(key)) and abs(skew := time.time() - written) > _SKEW_S + times[-1]:
        text = f"this clock is {abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the store's"
        yield Diagnosis(
            "warning", "clock", text, "have the clocks synchronised; only the report's times depend on them"
        )


def write_rate(store: Store, key: str) -> float:
    """In bytes a second, with the sync. The size doubles until a write takes long enough to tell."""
    block, blocks = os.urandom(_BLOCK), 1
    while True:
        data, began = block * blocks, time.monotonic()
        store.put(key, data)
        seconds = time.monotonic() - began
        store.delete(key)
        if seconds > _ENOUGH_S or blocks >= _MOST_BLOCKS:
            return len(data) / seconds
        blocks *= 2


def speed(store: Store, rate: float, need: int, state: int) -> Iterator[Diagnosis]:
    """`need` is the room that the kept commits take."""
    takes = f", so a commit of {human(state)} takes {state / rate:.0f} s" if state else ""
    yield Diagnosis("ok", "storage speed", f"a node writes {human(rate)}/s to {store.root}{takes}")
    if (free := store.free()) is not None and free < need:
        text = f"{store.root} has {human(free)} free, and the commits need {human(need)}"
        yield Diagnosis("problem", "storage room", text, "free some, lower ckpt.keep, or set ckpt.dir")
