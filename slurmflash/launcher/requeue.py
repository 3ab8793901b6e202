"""What follows an allocation: a requeue, a chained job, or nothing. It always says which, and why."""

import contextlib
import os
from collections.abc import Sequence

from msgspec.structs import replace

from slurmflash.errors import SlurmflashError, Status
from slurmflash.launcher.monitor import AllocationMonitor
from slurmflash.rendezvous.records import Outcome, State
from slurmflash.slurm import requeue
from slurmflash.slurm.commands import JobInfo, SlurmError, SlurmRefused
from slurmflash.slurm.pace import read_pace
from slurmflash.slurm.requeue import Fate, History
from slurmflash.slurm.submission import outside_job
from slurmflash.store import open_store
from slurmflash.store.records import decode, encode


class RequeuePolicy:
    def __init__(self, monitor: AllocationMonitor) -> None:
        self.chained = False  # another job will go on, and this one still has to end by itself
        self._monitor = monitor
        self._job = job = monitor.job
        self._slurm = monitor.slurm
        self._emit = monitor.emit
        self._label = monitor.allocation.label
        self._store = open_store(job.config.run.dir, retry_for=10, request_timeout=10)
        self._key = f"slurm/requeues-{(job.submission and job.submission.first) or self._label}.json"
        self._signalled = self._resumable = False

    def conclude(self, outcome: Outcome, state: State | None, *, signalled: bool = False) -> bool:
        """True if Slurm is ending this allocation. Call it once the checkpoint is safe, as it may take minutes."""
        if state:
            self._monitor.remember(state)
        self._resumable = outcome.resumable
        self._signalled = outcome.status == Status.STOPPED and (signalled or outcome.signalled)
        if not (self._resumable or self._signalled):
            return False
        try:
            info = self._slurm.insist(lambda: self._slurm.job(self._label))
            # Nodes that left although Slurm thinks well of them would be the first that it offers again.
            lost = [name for name in state.lost if name in info.nodes] if state else []
            return self._go_on(info, state, outcome.text, self._exclusions(info, lost))
        except SlurmflashError as error:
            return self._decline(str(error))

    def exchange(self, bad: Sequence[str]) -> bool:
        """Before anything has started: gives up an allocation for one without those nodes, if there can be one."""
        self._resumable = True
        try:
            info = self._slurm.insist(lambda: self._slurm.job(self._label))
            excluded = self._exclusions(info, ())
            if not set(bad) <= set(excluded):
                return self._decline("the job asks for those nodes, or its partition has too few others")
            return self._go_on(info, None, f"the allocation has bad nodes: {', '.join(bad)}", excluded)
        except SlurmflashError as error:
            return self._decline(str(error))

    def _fate(self, info: JobInfo) -> Fate:
        turn = self._monitor.allocation.requeues
        return requeue.fate(info, turn, resumable=self._resumable, signalled=self._signalled)

    def _go_on(self, info: JobInfo, state: State | None, why: str, excluded: list[str]) -> bool:
        fate, before = self._fate(info), self._history()
        if fate in (Fate.ENDS, Fate.CANCELLED):
            self._decline("it was cancelled or told to stop")
            return info.state != "RUNNING"
        if not info.batch:
            return self._decline("it is not a batch job")
        history = before
        if fate is Fate.GOES_ON:
            history = requeue.account(before, state.best_step if state else None, trusted=self._trusted(state))
            if objection := requeue.objection(history, self._job.config.slurm):
                return self._decline(objection)
        users = set(info.excluded) - set(before.excluded)
        # Written first, as Slurm ends this process soon after a requeue. A job that cannot count does not go on.
        self._store.put(self._key, encode(replace(history, excluded=tuple(sorted({*excluded} - users)))))
        without = f", without {', '.join(excluded)}" if excluded else ""
        budget = f"{history.requeues} of {self._job.config.slurm.max_requeues}"
        fields = {"reason": why, "requeues": history.requeues, "excluded": excluded}
        if fate is not Fate.REQUEUED:
            try:
                if not info.may_requeue:
                    raise SlurmRefused("Slurm does not let this job requeue")
                if not self._slurm.insist(self._requeue):
                    self._decline("it was cancelled")
                    return True
            except SlurmRefused as refusal:
                if not (submission := self._job.submission):
                    return self._decline(f"{refusal}. Use `sbatch --requeue`, or `slurmflash submit` to chain jobs")
                # One try only: an sbatch that timed out may have queued its job.
                command = submission.successor(self._monitor.allocation, excluded)
                answer = self._slurm.call(*command, env=outside_job(os.environ), cwd=submission.folder)
                job_id = answer.strip().partition(";")[0]
                self._emit("requeue", f"{refusal}, so job {job_id} goes on ({budget}){without}", job=job_id, **fields)
                self.chained = True
                return False
        cost = budget if fate is Fate.GOES_ON else "by Slurm" if fate is Fate.REQUEUED else "after preemption"
        self._emit("requeue", f"job {self._label} is requeued ({cost}){without}", job=self._label, **fields)
        if (wanted := users | {*excluded}) != set(info.excluded):
            try:
                # Few tries, as the nodes wait for us. Slurm 22.05 may refuse them all if the job has lost a node.
                self._slurm.insist(lambda: self._slurm.exclude(self._label, wanted), tries=2)
            except SlurmError as error:
                self._emit("warning", f"{error}; the next allocation will be checked for bad nodes")
        return True

    def _requeue(self) -> bool:
        """It looks before each try: the last may have worked after all, or the user may have cancelled since."""
        fate = self._fate(self._slurm.job(self._label))
        if fate in (Fate.GOES_ON, Fate.PREEMPTED):
            self._slurm.requeue(self._label)
        return fate not in (Fate.ENDS, Fate.CANCELLED)

    def _decline(self, why: str) -> bool:
        self._emit("no_requeue", f"job {self._label} is not requeued: {why}", reason=why)
        return False

    def _history(self) -> History:
        if (data := self._store.get(self._key)) is None:
            return History(excluded=self._job.submission.excluded if self._job.submission else ())
        return decode(History, data, self._store.url(self._key))

    def _trusted(self, state: State | None) -> bool:
        """We cannot see the progress of a script with its own checkpoints, only that it is made to resume."""
        if not state or state.checkpoints or state.restarts < 0:
            return False
        config = self._job.config
        return bool(config.run.done_file or config.worker.resume_args or read_pace(self._store).listens)

    def _exclusions(self, info: JobInfo, lost: Sequence[str]) -> list[str]:
        """Remembered nodes, and for the next allocation only, those that left this one."""
        allocation, wanted = self._monitor.allocation, list(lost)
        with contextlib.suppress(SlurmflashError):  # which was reported at the start
            wanted[:0] = [bad.node for bad in self._monitor.memory.recall(allocation.cluster)]
        if not wanted:
            return []
        try:
            nodes = self._slurm.insist(lambda: self._slurm.nodes(info.partition))
        except SlurmError as error:
            self._emit("warning", f"{error}; no node is excluded")
            return []
        usable = nodes - (set(info.excluded) - set(self._history().excluded))
        return requeue.affordable(wanted, usable, info.required, len(allocation.nodes))
