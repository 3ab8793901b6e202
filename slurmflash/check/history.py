"""Each node's results in earlier checks. They give notes, never verdicts, so a failure here is passed over."""

import contextlib
import statistics
import time
from collections import defaultdict

from msgspec import Struct

from slurmflash.check.records import CHECKS, Verdict, Word
from slurmflash.config.schema import Config
from slurmflash.errors import DamagedError, SlurmflashError
from slurmflash.store import Store, open_store
from slurmflash.store.records import Record, decode, encode

_KEPT = 20


class Entry(Struct, frozen=True, kw_only=True):
    time: float
    check: str
    verdict: Word
    reason: str
    hardware: str
    speeds: dict[str, float]


class CheckHistory(Record, frozen=True, kw_only=True):
    entries: tuple[Entry, ...] = ()


def usual(config: Config, name: str, hardware: str) -> dict[str, float]:
    """The medians of the checks that the node passed with this hardware."""
    speeds = defaultdict(list)
    with contextlib.suppress(SlurmflashError):
        for entry in _read(*_place(config, name)):
            if entry.verdict == "ok" and entry.hardware == hardware:
                for metric, value in entry.speeds.items():
                    speeds[metric].append(value)
    return {metric: statistics.median(values) for metric, values in speeds.items()}


def add(config: Config, name: str, verdict: Verdict) -> str:
    """Returns why it could not, or nothing."""
    if not (found := verdict.nodes.get(name)):
        return ""
    entry = Entry(
        time=time.time(),
        check=verdict.id,
        verdict=found.verdict,
        reason=found.reason,
        hardware=found.hardware,
        speeds=found.speeds,
    )
    try:
        store, key = _place(config, name)
        store.ensure()
        store.put(key, encode(CheckHistory(entries=(*_read(store, key), entry)[-_KEPT:])))
    except SlurmflashError as error:
        return f"the results of {name} were not added to its history: {error}"
    return ""


def _place(config: Config, name: str) -> tuple[Store, str]:
    folder = "" if config.check.history else f"{CHECKS}/history/"
    return open_store(config.check.history or config.run.dir, retry_for=0, request_timeout=3), f"{folder}{name}.json"


def _read(store: Store, key: str) -> tuple[Entry, ...]:
    try:
        return decode(CheckHistory, store.get(key), store.url(key)).entries
    except DamagedError:  # or missing
        return ()
