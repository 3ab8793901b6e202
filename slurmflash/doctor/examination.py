"""The doctor's tests on one node. Under `srun`, the first node that came also judges for all."""

import contextlib
import os
import secrets
import threading

from slurmflash.config.schema import Config
from slurmflash.doctor import findings, memory, scheduler, storage
from slurmflash.doctor.findings import Diagnosis, Result
from slurmflash.doctor.peers import PeerGroup
from slurmflash.errors import SlurmflashError
from slurmflash.net import address
from slurmflash.report.formatting import host_list
from slurmflash.slurm.allocation import Allocation, node_name
from slurmflash.store import is_url, open_store
from slurmflash.store.base import NoCreateOnce
from slurmflash.store.probe import probe
from slurmflash.store.records import encode, printable
from slurmflash.store.scratch import remove_tree

_LOCAL = {"tmpfs", "ext4", "ext3", "xfs", "btrfs", "overlay", "zfs"}


class Examination:
    def __init__(self, config: Config, allocation: Allocation | None, state: int, wait: float) -> None:
        """`state` is the bytes that a node saves, or 0."""
        self._config, self._state, self._wait = config, state, wait
        self._me = node_name()
        self._names: tuple[str, ...] = (self._me,)
        self._folder = f".doctor-{secrets.token_hex(4)}"
        if allocation and allocation.step and self._me in allocation.step_nodes:
            self._names = allocation.step_nodes
            self._folder = f".doctor-{allocation.job_id}-{allocation.requeues}-{allocation.step}"
        self._store = open_store(config.run.dir, retry_for=5, request_timeout=30, coordinates=True)
        # The default folder is left unmade, as it would lie in run.dir anyway.
        inside = config.ckpt.dir == f"{config.run.dir}/checkpoints"
        self._ckpt = self._store if inside else open_store(config.ckpt.dir, retry_for=5)
        self._marks_ckpt = not inside and len(self._names) > 1  # to see whether the nodes share it
        self._peers = PeerGroup(self._store, self._folder, self._me, self._names, wait)
        self._found: list[Diagnosis] = []

    def run(self) -> list[Diagnosis] | None:
        """None on the nodes that leave the verdict to another."""
        config = self._config
        self._found += memory.examine(config.ckpt.shm_dir, self._state)
        try:
            probe("run.dir", config.run.dir, coordinates=True)
        except SlurmflashError as error:
            text, _, remedy = str(error).partition("; ")
            topic = "create-once" if isinstance(error.__cause__, NoCreateOnce) else "run.dir"
            self._found.append(
                Diagnosis("problem", topic, text, remedy or "set run.dir to a folder that all nodes share")
            )
            return self._with_slurm(self._found, 0)
        judges = True
        try:
            result = self._examine()
            self._store.put(f"{self._folder}/result/{self._me}", encode(result))
            if not (judges := next(iter(self._peers.present)) == self._me):
                self._peers.await_end()
                return None
            return self._judge(self._peers.gather("result", Result, [*self._peers.present]))
        except (SlurmflashError, threading.BrokenBarrierError) as error:
            return [*self._found, Diagnosis("problem", "run.dir", f"the examination broke off on {self._me}: {error}")]
        finally:
            if self._marks_ckpt:
                with contextlib.suppress(SlurmflashError):
                    self._ckpt.delete(f"{self._folder}-nodes/{self._me}")
                    self._ckpt.discard_folder(f"{self._folder}-nodes")
            if judges:
                with contextlib.suppress(SlurmflashError):
                    remove_tree(self._store, self._folder)

    def _examine(self) -> Result:
        config, peers, alone = self._config, self._peers, len(self._names) == 1
        own = self._address(alone)
        if self._marks_ckpt:
            with contextlib.suppress(SlurmflashError):  # a mount that caches listings now has one without the marks
                self._ckpt.list(f"{self._folder}-nodes")
        peers.open(address.LOOPBACK if alone else own)
        won = storage.race(self._store, self._folder)
        self._found += storage.records(self._store, f"{self._folder}/record-{self._me}", config.rdzv.dead_after)
        self._found += storage.versioning("run.dir", self._store)
        errors = peers.call_neighbours()
        if peer := next((name for name, error in errors.items() if not error), None):
            self._found.append(peers.visibility(peer, config.rdzv.dead_after))
        if alone and not is_url(config.run.dir) and (kind := memory.file_system(config.run.dir)) in _LOCAL:
            text = f"{config.run.dir} is on a local file system ({kind})"
            self._found.append(Diagnosis("note", "run.dir", text, "for several nodes, set run.dir to a shared folder"))
        rate = self._write_rate()
        shown = [Diagnosis(it.level, it.topic, printable(it.text), it.remedy) for it in self._found]
        unreached = {name: error for name, error in errors.items() if error}
        return Result(findings=tuple(shown), won=won, unreached=unreached, tried=tuple(errors), write_rate=rate)

    def _address(self, alone: bool) -> str:
        agent = self._config.agent
        try:
            own = address.choose(agent.address, agent.interface)
        except SlurmflashError as error:
            self._found.append(Diagnosis("problem", "address", str(error), "set agent.interface to one of these"))
            return address.choose()
        text = f"peers would call {own}, on {address.interfaces().get(own, 'lo')}"
        if own == address.LOOPBACK and not alone:
            self._found.append(Diagnosis("problem", "address", text, "set agent.interface"))
        else:
            self._found.append(Diagnosis("ok", "address", text))
        return own

    def _write_rate(self) -> float:
        ckpt, store = self._config.ckpt, self._ckpt
        try:
            probe("ckpt.dir", store.root, coordinates=False)
            rate = storage.write_rate(store, f"{self._folder}-{self._me}")
            if self._marks_ckpt:
                store.put(f"{self._folder}-nodes/{self._me}", b"\n")
            if store is not self._store:
                self._found += storage.versioning("ckpt.dir", store)
        except SlurmflashError as error:
            self._found.append(Diagnosis("problem", "ckpt.dir", str(error), "set ckpt.dir to a place with room"))
            return 0
        self._found += storage.speed(store, rate, self._state * len(self._names) * (ckpt.keep + 1), self._state)
        return rate

    def _judge(self, results: dict[str, Result]) -> list[Diagnosis]:
        found = findings.merged(results)
        if absent := [name for name in self._names if name not in results]:
            text = f"{host_list(absent)} did not report to {self._config.run.dir} within {self._wait:g} s (--wait)"
            remedy = "set run.dir to a folder that all nodes share, or see whether those nodes hang"
            found.append(Diagnosis("problem", "run.dir", text, remedy, tuple(absent)))
        if results.keys() == self._peers.present.keys():
            found.append(findings.race(results.values(), storage.ROUNDS))
        if self._marks_ckpt and self._me in (writers := [name for name in results if results[name].write_rate]):
            found += storage.shared(self._ckpt, f"{self._folder}-nodes", self._me, writers)
        if len(results) > 1:
            found += findings.network(results)
        elif not absent:
            remedy = "run `srun -N2 --exclusive slurmflash doctor`, which also sees the nodes' own memory"
            found.append(Diagnosis("note", "network", "with one node, addresses and visibility were not tried", remedy))
        return self._with_slurm(found, min(result.write_rate for result in results.values()))

    def _with_slurm(self, found: list[Diagnosis], rate: float) -> list[Diagnosis]:
        partition = os.environ.get("SLURM_JOB_PARTITION", "")
        return [*found, *scheduler.examine(self._config.slurm.command_timeout, partition, rate, self._state)]
