"""How long a run's saves and persists take, as its agents have measured and stored it."""

from slurmflash.errors import DamagedError
from slurmflash.slurm.timing import PACE, Pace
from slurmflash.store import Store
from slurmflash.store.records import decode


def read_pace(store: Store) -> Pace:
    try:
        return decode(Pace, store.get(PACE), PACE)
    except DamagedError:
        return Pace()
