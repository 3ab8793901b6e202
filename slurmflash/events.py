"""The event log: JSON lines under `<run.dir>/events/`, in segments that each have one writer."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any, Protocol

from slurmflash.errors import StoreError
from slurmflash.store import Store

FORMAT = 1
_SEGMENT_BYTES = 64 << 10
_BACKLOG = 50_000
_GATHER_S = 0.25


class Emit(Protocol):
    """Records an event. A `text` is also shown to the user."""

    def __call__(self, kind: str, text: str = "", /, **fields: Any) -> None: ...


class EventLog:
    """Never blocks the caller. S3 cannot append, so the open segment is written again as it grows."""

    def __init__(self, store: Store, node: str) -> None:
        self._store = store
        self._node = node
        self._stem = f"events/{node}.{secrets.token_hex(4)}"
        self._lines: list[bytes] = []
        self._wake = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write, name="events", daemon=True)
        self._thread.start()

    def emit(self, kind: str, text: str = "", /, **fields: Any) -> None:
        event = {"format": FORMAT, "time": time.time(), "node": self._node, "kind": kind, **fields}
        if text:
            event["text"] = text
        if len(self._lines) < _BACKLOG:
            self._lines.append(json.dumps(event).encode() + b"\n")
        self._wake.set()

    def close(self, timeout: float = 5) -> None:
        self._closing.set()
        self._wake.set()
        self._thread.join(timeout)

    def _write(self) -> None:
        number, segment = 0, b""
        while True:
            self._wake.wait()
            last = self._closing.wait(_GATHER_S)
            self._wake.clear()
            if count := len(self._lines):
                grown = segment + b"".join(self._lines[:count])
                with contextlib.suppress(StoreError):  # the lines stay, for the next round
                    self._store.put(f"{self._stem}.{number:06}.jsonl", grown)
                    del self._lines[:count]
                    number, segment = (number + 1, b"") if len(grown) > _SEGMENT_BYTES else (number, grown)
            if last:
                return
            if self._lines or self._closing.is_set():
                self._wake.set()


def read(store: Store) -> Iterator[dict[str, Any]]:
    """All events, in order within each agent's life. Lines that are not events are passed over."""
    for name in sorted(store.list("events")):
        for line in (store.get(f"events/{name}") or b"").splitlines():
            with contextlib.suppress(ValueError):
                if isinstance(event := json.loads(line), dict) and "kind" in event:
                    yield event
