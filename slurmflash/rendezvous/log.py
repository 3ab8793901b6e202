"""Reading, extending and pruning the log of states."""

import re

from msgspec.structs import replace

from slurmflash.errors import DamagedError, StoreError
from slurmflash.rendezvous.records import BEATS, LOG, MARKS, Member, Phase, State, log_key
from slurmflash.rendezvous.requests import Call, Clock, Each, Notify, Steps, Warn
from slurmflash.store.base import FOLDER
from slurmflash.store.records import decode, encode

_KEPT = 16
_BATCH = 64
_PROMPT_S = 0.5  # too short for _KEPT records to be written and the one before them pruned
_PLAUSIBLE = 10**7  # a damaged record with a higher number was never ours
_NAME = re.compile(r"\d{8}\.json", re.ASCII)


class StateLog:
    def __init__(self) -> None:
        self.newest: State | None = None
        self._listing: dict[str, int] = {}
        self._numbers: list[int] = []
        self._folders: set[int] = set()  # that are named like records
        self._damaged: set[int] = set()
        self._passed_over: set[str] = set()
        self._said: set[str] = set()

    @property
    def gap(self) -> bool:
        """The record after `newest` is damaged, and others may have read it while it was whole."""
        return self.newest is not None and self.newest.seq + 1 in self._damaged

    def look(self) -> Steps[State | None]:
        """The newest record that can be read. Polls by listing, which NFS answers without delay."""
        while True:
            began = yield Clock()
            yield from self._list()
            if (state := (yield from self._read_newest())) is None:
                return self.newest
            if (yield Clock()) - began > _PROMPT_S:
                # Its number may have been pruned since the listing, and used again by one as slow as we are.
                yield from self._list()
                if self._may_be_pruned(state.seq):
                    continue
            self.newest = state
            return state

    def append(self, proposal: State, by: Member | None) -> Steps[State | None]:
        """Proposes a successor to `newest`, then looks. Returns the record, if it has become part of the log.

        The create alone proves nothing: it also succeeds on a number that has been pruned.
        """
        before = self.newest
        # All who build on one record must compete for one number, whatever else lies further on.
        seq = before.seq + 1 if before else max((n + 1 for n in self._damaged if n < _PLAUSIBLE), default=0)
        while seq in self._damaged:
            seq += 1
        if self.gap and proposal.training:  # the lost record may have ended the workers already
            proposal = replace(proposal, phase=Phase.FORMING)
        generation = seq if proposal.generation == proposal.seq else proposal.generation
        proposal = replace(proposal, seq=seq, generation=generation, by=by)
        if created := (yield Call("create", log_key(seq), encode(proposal))):
            told = {*proposal.members, *proposal.spares, *(before.spares if before else ())}
            yield Notify([member for member in told if member != by])
        yield from self.look()
        return proposal if created and not self._may_be_pruned(seq) else None

    def intact(self, state: State) -> Steps[bool]:
        """Reads a record again."""
        if (data := (yield Call("get", log_key(state.seq)))) is None:
            return True
        return (yield from self._decode(state.seq, data)) is not None

    def foreign(self, key: str) -> Steps[None]:
        yield from self.pass_over(key, f"{key} is not a slurmflash record")

    def pass_over(self, key: str, why: str) -> Steps[None]:
        self._passed_over.add(key)
        yield from self.notice(f"{why}; passing over it")

    def notice(self, text: str) -> Steps[None]:
        if text not in self._said:
            self._said.add(text)
            yield Warn(text)

    def garbage(self, state: State) -> Steps[list[Call]]:
        """The deletions that leave only what `state` and its successors need, and what is not ours."""
        keys = [log_key(seq) for seq in self._numbers if seq < state.seq - _KEPT]
        alive = {member.id for member in (*state.members, *state.spares)}
        keys += [f"{BEATS}/{name}" for name in (yield from self._of_agents(BEATS)) if name not in alive]
        calls = [Call("delete", key) for key in keys if key not in self._passed_over]
        for name, size in (yield Call("list", MARKS)).items():
            folder = f"{MARKS}/{name}"
            if not name.isdecimal() or size != FOLDER:
                yield from self.foreign(folder)
            elif int(name) < state.generation:
                calls += [Call("delete", f"{folder}/{mark}") for mark in (yield from self._of_agents(folder))]
                calls.append(Call("discard_folder", folder))
        return calls

    def _of_agents(self, folder: str) -> Steps[list[str]]:
        names = []
        for name, size in (yield Call("list", folder)).items():
            if "@" in name and size != FOLDER:
                names.append(name)
            else:
                yield from self.foreign(f"{folder}/{name}")
        return names

    def _list(self) -> Steps[None]:
        if (listing := (yield Call("list", LOG))) != self._listing:
            numbers, folders = [], set()
            for name, size in listing.items():
                if numbered := _NAME.fullmatch(name):
                    numbers.append(int(name[:8]))
                    if size == FOLDER:
                        folders.add(numbers[-1])
                if size == FOLDER or not numbered:
                    yield from self.foreign(f"{LOG}/{name}")
            self._listing, self._numbers, self._folders = listing, sorted(numbers), folders
            self._damaged = self._damaged.intersection(numbers) | folders
        if self.newest and (known := self.newest.seq) not in self._numbers:
            if not any(seq > known and seq not in self._damaged for seq in self._numbers):
                raise StoreError(f"record {known} is no longer in {LOG}; was the folder moved or unmounted?")

    def _read_newest(self) -> Steps[State | None]:
        for seq in reversed(self._numbers):
            if self.newest and seq <= self.newest.seq:
                break
            # Where the log has reached a damaged file, a person may have removed it and a record taken its place.
            if seq in self._folders or (seq in self._damaged and seq and seq - 1 not in self._numbers):
                continue
            if (data := (yield Call("get", log_key(seq)))) is None:
                raise StoreError(f"{log_key(seq)} is listed but cannot be read yet")
            if state := (yield from self._decode(seq, data)):
                return state
        return None

    def _decode(self, seq: int, data: bytes) -> Steps[State | None]:
        key = log_key(seq)
        try:
            state = decode(State, data, key)
            if state.seq != seq:
                raise DamagedError(f"{key} is a copy of record {state.seq}")
            if not _sound(state):
                raise DamagedError(f"{key} is damaged (no job can be in the state that it describes)")
        except DamagedError as error:
            self._damaged.add(seq)
            yield from self.pass_over(key, str(error))
            return None
        self._damaged.discard(seq)
        self._passed_over.discard(key)
        return state

    def _may_be_pruned(self, seq: int) -> bool:
        return any(later > seq + _KEPT and later not in self._damaged for later in self._numbers)


def _sound(state: State) -> bool:
    policy = state.policy
    if min(policy.least, policy.most, policy.unit, state.target) < 1 or policy.dead_after <= 0:
        return False
    if state.phase is Phase.CLOSED:
        return state.outcome is not None
    return state.phase is Phase.FORMING or bool(state.members)


def sweep(garbage: list[Call]) -> Steps[None]:
    """Carries out a few of the deletions, so that heartbeats are not held up."""
    batch, garbage[:] = garbage[:_BATCH], garbage[_BATCH:]
    yield Each([call for call in batch if call.method == "delete"])
    yield Each([call for call in batch if call.method != "delete"])
