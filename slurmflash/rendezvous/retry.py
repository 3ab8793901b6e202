"""Tries requests to the store again, so that a store which fails now and then is not taken for one that is away.

Rules of this module:

- A request that fails, or takes far longer than the last of its kind, is made again at once. That is safe because
  every request of the rendezvous may be made twice, and may take effect late.
- The store is away once several tries in a row have brought no answer. Only then does the caller see an error.
- From the last of those tries until the store answers again, each request is made once and is waited for in full.
  So a store that is slow or away gets no more requests than one that is well.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

from slurmflash.errors import StoreDenied, StoreError
from slurmflash.rendezvous.requests import Call, Clock, Each, Steps, Try

T = TypeVar("T")
_TRIES = 5  # if one try in twenty fails, one request in three million does
_OVERDUE = 4  # times as long as the last request of its kind


class Retrier:
    def __init__(self, least_patience: float) -> None:
        self._least_patience = least_patience
        self._took: dict[str, float] = {}  # by method
        self._unanswered = 0  # tries in a row

    def run(self, steps: Steps[T]) -> Steps[T]:
        """Passes on the requests of `steps`, with each `Call` and `Each` turned into one or more `Try`."""
        try:
            request = next(steps)
            while True:
                try:
                    if isinstance(request, Call):
                        (answer,) = yield from self._answers([request])
                    elif isinstance(request, Each):
                        answer = yield from self._answers(request.calls)
                    else:
                        answer = yield request
                except StoreError as error:
                    request = steps.throw(error)
                else:
                    request = steps.send(answer)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]

    def _answers(self, calls: Sequence[Call]) -> Steps[list[Any]]:
        answers: list[Any] = [None] * len(calls)
        pending = list(range(len(calls)))
        while pending:
            method = calls[pending[0]].method
            patience = max(self._least_patience, _OVERDUE * self._took.get(method, 0))
            began = yield Clock()
            results = yield Try([calls[at] for at in pending], patience if self._unanswered < _TRIES - 1 else None)
            failed = []
            for at, result in zip(pending, results, strict=True):
                if isinstance(result, StoreDenied):
                    raise result
                if isinstance(result, StoreError):
                    failed.append(at)
                answers[at] = result
            self._unanswered = self._unanswered + 1 if failed == pending else 0
            if self._unanswered >= _TRIES:
                raise results[0]
            if not failed:
                self._took[method] = (yield Clock()) - began
            pending = failed
        return answers
