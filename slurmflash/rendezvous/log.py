"""Reading, extending and pruning the log of states."""

import re

from msgspec.structs import replace

from slurmflash.errors import DamagedError, StoreError
from slurmflash.rendezvous.records import BEATS, LOG, MARKS, Member, State, log_key
from slurmflash.rendezvous.requests import Call, Each, Ring, Steps, Warn
from slurmflash.store.records import decode, encode

_KEPT = 16
_BATCH = 64


class Log:
    def __init__(self) -> None:
        self.newest: State | None = None
        self._numbers: list[int] = []
        self._passed_over: set[str] = set()
        self._said: set[str] = set()

    def look(self) -> Steps[State | None]:
        """The newest record that can be read. Polls by listing, which NFS answers without delay."""
        numbers = []
        for name in (yield Call("list", LOG)):
            if re.fullmatch(r"\d{8}\.json", name, re.ASCII):
                numbers.append(int(name[:8]))
            else:
                yield from self.pass_over(f"{LOG}/{name}", f"{LOG}/{name} is not a slurmflash record")
        known = self.newest.seq if self.newest else -1
        if max(numbers, default=-1) < known:
            raise StoreError(f"record {known} is no longer in {LOG}; was the folder moved or unmounted?")
        self._numbers = sorted(numbers)
        for seq in reversed(self._numbers):
            key = log_key(seq)
            if seq <= known:
                break
            if key in self._passed_over:
                continue
            if (data := (yield Call("get", key))) is None:
                raise StoreError(f"{key} is listed but cannot be read yet")
            try:
                state = decode(State, data, key)
                if state.seq != seq:
                    raise DamagedError(f"{key} is a copy of record {state.seq}")
            except DamagedError as error:
                yield from self.pass_over(key, str(error))
            else:
                self.newest = state
                break
        return self.newest

    def append(self, proposal: State, by: Member | None) -> Steps[bool]:
        """Proposes a successor to `newest`, then looks. True if the proposal is now the newest.

        The create alone proves nothing: it also succeeds on a number that has been pruned.
        """
        seq = max([proposal.seq - 1, *self._numbers]) + 1  # past any damaged records
        generation = seq if proposal.generation == proposal.seq else proposal.generation
        proposal = replace(proposal, seq=seq, generation=generation, by=by)
        before = self.newest
        if (yield Call("create", log_key(seq), encode(proposal))):
            told = {*proposal.members, *proposal.spares, *(before.spares if before else ())}
            yield Ring([member for member in told if member != by])
        return (yield from self.look()) == proposal

    def pass_over(self, key: str, why: str) -> Steps[None]:
        self._passed_over.add(key)
        yield from self.notice(f"{why}; passing over it")

    def passes_over(self, key: str) -> bool:
        return key in self._passed_over

    def notice(self, text: str) -> Steps[None]:
        if text not in self._said:
            self._said.add(text)
            yield Warn(text)

    def litter(self, state: State) -> Steps[list[Call]]:
        """The deletions that leave only what `state` and its successors need."""
        keys = [log_key(seq) for seq in self._numbers if seq < state.seq - _KEPT]
        alive = {member.id for member in (*state.members, *state.spares)}
        keys += [f"{BEATS}/{name}" for name in (yield Call("list", BEATS)) if "@" in name and name not in alive]
        calls = [Call("delete", key) for key in keys if key not in self._passed_over]
        for name in (yield Call("list", MARKS)):
            if name.isdecimal() and int(name) < state.generation:
                folder = f"{MARKS}/{name}"
                marks = yield Call("list", folder)
                calls += [Call("delete", f"{folder}/{mark}") for mark in marks if "@" in mark]
                calls.append(Call("discard_folder", folder))
        return calls


def sweep(litter: list[Call]) -> Steps[None]:
    """Carries out a few of the deletions, so that heartbeats are not held up."""
    batch, litter[:] = litter[:_BATCH], litter[_BATCH:]
    yield Each([call for call in batch if call.method == "delete"])
    yield Each([call for call in batch if call.method != "delete"])
