"""What the decision code asks of the world. It yields a request and is sent the answer.

A request to the store may raise StoreError at the `yield`, and may have taken effect all the same.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from slurmflash.rendezvous.records import Member


@dataclass(frozen=True)
class Clock:
    """Answer: this agent's monotonic time."""


@dataclass(frozen=True)
class Call:
    """A method of `Store`, by name. Answer: its result."""

    method: str
    key: str
    data: bytes | None = None


@dataclass(frozen=True)
class Each:
    """Calls in any order. Answer: their results. `retry.Retrier` carries it out."""

    calls: Sequence[Call]


@dataclass(frozen=True)
class Try:
    """Calls in any order, each made at most once. Answer: for each, its result or a StoreError, which is not raised.

    Once no call has ended for `patience` seconds, the rest count as failed. They may still take effect.
    """

    calls: Sequence[Call]
    patience: float | None


@dataclass(frozen=True)
class Notify:
    """Tells agents to look at the store now. Only a hint: it may be lost."""

    members: Sequence[Member]


@dataclass(frozen=True)
class Ping:
    """Answer: True if that very agent answers, False if its host says that it is gone, else None."""

    member: Member


@dataclass(frozen=True)
class Warn:
    text: str


T = TypeVar("T")
Request: TypeAlias = Clock | Call | Each | Try | Notify | Ping | Warn
Steps: TypeAlias = Generator[Request, Any, T]
