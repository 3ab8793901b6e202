"""What the two watchers of a node share: they live as long as one generation's workers, each on its own thread."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from slurmflash.events import Emit
from slurmflash.rendezvous.records import Member, State
from slurmflash.store import Store
from slurmflash.watch.probe import WorkerProbe


@dataclass
class WatchContext:
    me: Member
    state: State  # kept up to date by the agent
    probes: Sequence[WorkerProbe]
    store: Store
    emit: Emit
    wake: Callable[[], None]  # tells the agent that there is a stop request
    ended: threading.Event = field(default_factory=threading.Event)
