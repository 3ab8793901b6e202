"""What the drill tells its workers, and what they note under `<run.dir>/drill/`."""

from typing import Literal

from msgspec import Struct

from slurmflash.store import Store
from slurmflash.store.records import Record, decode

Fault = Literal["worker", "agent", "freeze"]
FAULTS: tuple[Fault, ...] = ("worker", "agent", "freeze")
FEWEST_SAVES = 5
NOTES = "drill"


class DrillPlan(Struct, frozen=True, kw_only=True):
    """The marked saves are committed, and the last of them ends the run."""

    numbers: tuple[int, ...] = ()  # marks, by counting the saves; for a first run, whose steps are not known
    steps: tuple[int, ...] = ()  # or else by step
    victim: int | None = None  # the rank that suffers one of FAULTS as it comes to each mark


class WorkerNote(Record, frozen=True, kw_only=True):
    what: Literal["save", "strike", "end"]  # a save is noted as it begins
    step: int
    rank: int
    attempt: int
    time: float
    node: str
    folder: str  # of the checkpoints
    resumed: int | None = None
    source: str = ""


def marks(saves: int) -> tuple[int, ...]:
    """One for each fault, with a save before it to resume from, and the last."""
    return tuple(1 + (saves - 1) * place // (len(FAULTS) + 1) for place in range(1, len(FAULTS) + 2))


def read_notes(store: Store) -> list[WorkerNote]:
    notes = [decode(WorkerNote, store.get(f"{NOTES}/{name}"), name) for name in store.list(NOTES)]
    return sorted(notes, key=lambda note: (note.attempt, note.step, note.rank))
