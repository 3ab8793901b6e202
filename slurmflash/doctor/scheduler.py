"""What Slurm's settings mean for a job."""

import re
import shutil
from collections.abc import Iterator

from slurmflash.doctor.findings import Diagnosis
from slurmflash.slurm.commands import Slurm, SlurmError
from slurmflash.slurm.site import parse_config
from slurmflash.snapshot.format.model import human

_OVERLAP_SINCE, _TESTED = (20, 11), ((22, 5), (24, 11))
_SHORT_GRACE_S = 30


def examine(timeout: float, partition: str, rate: float, state: int) -> list[Diagnosis]:
    if not shutil.which("scontrol"):
        return [Diagnosis("note", "slurm", "there is no scontrol on PATH, so Slurm was not examined")]
    slurm = Slurm(timeout, lambda _: None)
    try:
        config, partitions = slurm.call("scontrol", "show", "config"), slurm.call("scontrol", "-o", "show", "partition")
    except SlurmError as error:  # outside a job, this may be a host with only the client installed
        remedy = "without scontrol, a job sees no time limit and cannot requeue"
        return [Diagnosis("problem" if partition else "warning", "slurm", str(error), remedy)]
    return [*judge(config, partitions, partition, rate, state)]


def judge(shown: str, partitions: str, partition: str, rate: float, state: int) -> Iterator[Diagnosis]:
    """From `scontrol show config` and `scontrol -o show partition`. Without a partition's name, the default one."""
    config = parse_config(shown)
    rows = [dict(re.findall(r"(\w+)=(\S*)", line)) for line in partitions.splitlines()]
    key, value = ("PartitionName", partition) if partition else ("Default", "YES")
    own = next((row for row in rows if row.get(key) == value), {})
    name = config.get("SLURM_VERSION", "of an unknown version")
    version = tuple(map(int, re.findall(r"\d+", name)[:2]))
    if version and version < _OVERLAP_SINCE:
        yield Diagnosis(
            "problem", "slurm", f"Slurm {name} has no `srun --overlap`", "start it as `srun slurmflash run`"
        )
    elif version not in _TESTED:
        yield Diagnosis(
            "note", "slurm", f"Slurm {name}; only 22.05 and 24.11 have been tested", "try `slurmflash drill` in a job"
        )
    else:
        yield Diagnosis("ok", "slurm", f"Slurm {name}")

    if config.get("JobRequeue") == "0":
        remedy = "add `#SBATCH --requeue` to your own batch scripts, or use `slurmflash submit`"
        yield Diagnosis("warning", "requeue", "jobs do not requeue unless they ask to (JobRequeue=0)", remedy)
    else:
        yield Diagnosis("ok", "requeue", "jobs may requeue")
    mode, where = own.get("PreemptMode", config.get("PreemptMode", "OFF")), own.get("PartitionName", "")
    if "CANCEL" in mode:
        text = f"a job in partition {where} is cancelled when it is preempted (PreemptMode={mode})"
        yield Diagnosis(
            "warning", "preemption", text, "submit it again with the same run.dir, or use another partition"
        )

    kill_wait = _seconds(config.get("KillWait", ""))
    grace = _seconds(own.get("GraceTime", "")) if mode != "OFF" else 0
    text = f"there are {kill_wait + grace} s from SIGTERM to SIGKILL (KillWait {kill_wait}, GraceTime {grace})"
    text += f", enough to commit {human((kill_wait + grace) * rate)} from each node" if rate else ""
    short = state > (kill_wait + grace) * rate if state and rate else kill_wait + grace < _SHORT_GRACE_S
    if short:
        remedy = "a preempted job may fall back to its last commit: set ckpt.persist_every, or ask for a GraceTime"
        yield Diagnosis("warning", "grace", text, remedy)
    else:
        yield Diagnosis("ok", "grace", text)


def _seconds(text: str) -> int:
    return int(found[0]) if (found := re.match(r"\d+", text)) else 0
