"""Chooses by the clock which calls of `save` count, so that all ranks choose the same. Pure.

The first rank to reach a call that is undecided has the coordinator decide it, and with it that the calls of the
next moment are passed over. Decisions never change, so no rank waits for another, however far apart they are.
"""

from collections import deque

from msgspec import Struct

_AHEAD_S = 1.0
_REMEMBERED = 10_000


class Turn(Struct, frozen=True):
    """What is due at call `first`. Nothing is due after it, up to and including call `last`."""

    first: int = 0
    last: int = 0
    save: bool = False
    persist: bool = False

    def covers(self, call: int) -> bool:
        return self.first <= call <= self.last


class Cadence:
    def __init__(self, every: float, persist_every: float) -> None:
        self._every = every
        self._persist_every = persist_every
        self._ahead = min([_AHEAD_S, *(period / 8 for period in (every, persist_every) if period)])
        self._chosen: deque[Turn] = deque(maxlen=_REMEMBERED)
        self._newest = Turn()
        self._decided_at = self._saved_at = self._persisted_at = 0.0
        self.persist_unconfirmed = False  # one was chosen, and not all ranks have got there

    def turn(self, call: int, now: float, *, storage_busy: bool, urgent: bool) -> Turn:
        """`urgent` asks for a save at once. A persist that is due is put off while storage is busy."""
        if call > self._newest.last:
            self._decide(call, now, storage_busy, urgent)
        last = self._newest.last
        for chosen in reversed(self._chosen):
            if chosen.first == call:
                return chosen
            if chosen.first < call:
                break
            last = chosen.first - 1
        return Turn(call, last)

    def _decide(self, call: int, now: float, storage_busy: bool, urgent: bool) -> None:
        opening = not self._newest.last
        if opening:
            self._decided_at = self._persisted_at = now
        persist = 0 < self._persist_every <= now - self._persisted_at and not (storage_busy or self.persist_unconfirmed)
        save = opening or persist or urgent or 0 < self._every <= now - self._saved_at
        calls = call - self._newest.first
        # At most twice as many as last time, as a few quick calls say little about the pace.
        ahead = 1 if opening or urgent else min(2 * calls, calls * self._ahead / max(now - self._decided_at, 1e-9))
        self._newest, self._decided_at = Turn(call, call + max(int(ahead), 1) - 1, save, persist), now
        if save:
            self._chosen.append(self._newest)
            self._saved_at = now
        if persist:
            self._persisted_at, self.persist_unconfirmed = now, True
