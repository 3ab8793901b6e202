"""`worker.bind_numa`: keeps each worker on the CPUs next to its GPU."""

import contextlib
import os
import subprocess
import threading
from collections.abc import Collection
from pathlib import Path

from slurmflash.agent.job import Job
from slurmflash.agent.node import Node
from slurmflash.agent.plugins import Plugin
from slurmflash.agent.worker_group import WorkerGroup
from slurmflash.rendezvous.records import State

_QUERY = ("nvidia-smi", "--query-gpu=index,uuid,pci.bus_id", "--format=csv,noheader")
_QUERY_S = 30


def cpus_by_rank(table: str, visible: str | None, allowed: Collection[int], devices: Path) -> list[set[int]]:
    """For each local rank, the allowed CPUs on its GPU's NUMA node. `table` is nvidia-smi's answer."""
    gpus = [[cell.strip() for cell in row.split(",")] for row in table.strip().splitlines()]
    chosen = []
    for name in [gpu[0] for gpu in gpus] if visible is None else filter(None, map(str.strip, visible.split(","))):
        bus = next((bus for index, uuid, bus in gpus if name == index or uuid.startswith(name)), None)
        if bus is None:
            raise ValueError(f"nvidia-smi lists no GPU {name}")
        domain, _, rest = bus.lower().partition(":")  # nvidia-smi gives the domain eight digits, and sysfs four
        listed = (devices / f"{int(domain, 16):04x}:{rest}" / "local_cpulist").read_text().strip()
        spans = [span.split("-") for span in listed.split(",") if span]
        chosen.append({cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1) if cpu in allowed})
    return chosen


def bind(pid: int, cpus: Collection[int]) -> None:
    """The first thread first, so that those it starts meanwhile inherit the binding."""
    with contextlib.suppress(OSError):  # it has ended
        os.sched_setaffinity(pid, cpus)
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread), cpus)


class Numa(Plugin):
    def __init__(self, job: Job, node: Node) -> None:
        self._node = node
        self._visible = ({**os.environ} | job.config.worker.env).get("CUDA_VISIBLE_DEVICES")
        self._cpus: list[set[int]] | None = None
        self._bound: set[int] = set()
        threading.Thread(target=self._find, name="numa", daemon=True).start()

    def may_start(self, state: State) -> bool:
        return self._cpus is not None

    def poll(self, state: State, group: WorkerGroup | None) -> None:
        children = [worker.child for worker in group.workers] if group else []
        running = {c.pid: cpus for c, cpus in zip(children, self._cpus or (), strict=False) if c.status is None}
        for pid, cpus in running.items():
            if pid and cpus and pid not in self._bound:
                bind(pid, cpus)
        self._bound = set(running)

    def _find(self) -> None:
        cpus, why = [], "they have no GPU, or the job has no CPU next to it"
        try:
            table = subprocess.run(_QUERY, capture_output=True, text=True, check=True, timeout=_QUERY_S).stdout
            cpus = cpus_by_rank(table, self._visible, os.sched_getaffinity(0), Path("/sys/bus/pci/devices"))
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            why = str(error)
        if unbound := [str(rank) for rank in range(self._node.me.workers) if not any(cpus[rank : rank + 1])]:
            self._node.console.emit("warning", f"worker.bind_numa leaves local ranks {', '.join(unbound)} free: {why}")
        self._cpus = cpus
        self._node.wake()


def create(job: Job, node: Node) -> Plugin | None:
    return Numa(job, node) if job.config.worker.bind_numa else None
