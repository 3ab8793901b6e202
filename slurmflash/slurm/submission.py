"""A call of sbatch, in a form that a job can repeat where it may not requeue."""

import json
import re
from collections.abc import Collection, Mapping, Sequence

import msgspec

from slurmflash.bundled import bundled
from slurmflash.errors import UsageError
from slurmflash.slurm.allocation import Allocation, expand_hosts

_FIRST_JOB_ONLY = ("--wait", "-W", "--hold", "-H", "--parsable", "--quiet", "-Q")
_SITE = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")


class Submission(msgspec.Struct, frozen=True, kw_only=True):
    options: tuple[str, ...]  # the user's, for sbatch
    words: tuple[str, ...]  # for `slurmflash run`
    folder: str
    python: str
    excluded: tuple[str, ...] = ()  # by us
    first: str = ""  # the label of the chain's first job; empty in that job

    @classmethod
    def from_text(cls, text: str) -> "Submission":
        try:
            return msgspec.convert(json.loads(text), cls)
        except (ValueError, msgspec.ValidationError):
            raise UsageError("--submitted is for `slurmflash submit` to set; leave it out") from None

    def command(self, *more: str) -> list[str]:
        """sbatch takes the last of an option that is given twice."""
        users = option(self.options, "--exclude", "-x")  # if it is a file, that named no host
        excluded = sorted({*expand_hosts("" if "/" in users else users), *self.excluded})
        return [
            "sbatch",
            *self.options,
            *([f"--exclude={','.join(excluded)}"] if self.excluded else []),
            *more,
            str(bundled("sbin/flashrun.sbatch")),
            f"--python={self.python}",  # not in the environment, which --export may empty
            f"--submitted={json.dumps(msgspec.to_builtins(self))}",
            *self.words,
        ]

    def successor(self, allocation: Allocation, excluded: Collection[str]) -> list[str]:
        """The command for a job that goes on after this one; in an array, after this task alone."""
        again = msgspec.structs.replace(
            self,
            options=tuple(word for word in self.options if word not in _FIRST_JOB_ONLY),
            excluded=tuple(excluded),
            first=self.first or allocation.label,
        )
        task = [f"--array={allocation.task}"] if allocation.task else []
        return again.command("--parsable", "--begin=now", f"--dependency=afterany:{allocation.label}", *task)


def option(options: Sequence[str], long: str, short: str) -> str:
    """The last value of one of sbatch's options, in any of its four spellings."""
    value = ""
    for word, following in zip(options, [*options[1:], ""], strict=False):
        if word in (long, short):
            value = following
        elif found := re.fullmatch(rf"(?:{long}=|{short})(.+)", word):
            value = found[1]
    return value


def hosts(options: Sequence[str], long: str, short: str) -> tuple[str, ...]:
    """Of an option that takes a host list or, if it has a slash, a file of those."""
    text = value = option(options, long, short)
    try:
        if "/" in value:
            with open(value, encoding="utf-8-sig") as file:
                text = ",".join(re.sub("#.*", "", file.read()).split())
        if re.fullmatch(r"([^][]|\[[^][]*\])*", text):
            return expand_hosts(text)
    except OSError as error:
        raise UsageError(f"{long}: cannot read {value}: {error.strerror}") from None
    except ValueError:
        pass
    raise UsageError(f"{long} takes a host list such as n[1-4],gpu7, or a file of those, not {value!r}")


def outside_job(env: Mapping[str, str]) -> dict[str, str]:
    """Without what describes this job, which the next would inherit."""
    ours = ("SLURM_", "SLURMD_", "SRUN_", "SLURMFLASH_JOB", "CUDA_VISIBLE_", "ROCR_VISIBLE_", "GPU_DEVICE_ORDINAL")
    return {name: value for name, value in env.items() if name in _SITE or not name.startswith(ours)}
