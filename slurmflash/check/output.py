"""A verdict for people, and as the file `check.out`."""

import os

import msgspec

from slurmflash.check.records import Finding, Verdict
from slurmflash.store import open_store

_HEAD = ("node", "verdict", "GFLOP/s", "memory GB/s", "all-reduce GB/s", "all-gather GB/s", "latency us", "devices")


def excluded(verdict: Verdict) -> list[str]:
    return verdict.named("faulty", "slow")


def table(verdict: Verdict) -> str:
    rows = [_HEAD, *(_row(name, finding) for name, finding in verdict.nodes.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for name, finding in verdict.nodes.items():
        lines += [f"{name} is {finding.verdict}: {finding.reason}"] if finding.reason else []
        lines += [f"note on {name}: {note}" for note in finding.notes]
    lines.append(summary(verdict))
    if names := excluded(verdict):
        lines.append(f"--exclude={','.join(names)}")
    return "\n".join(lines)


def summary(verdict: Verdict) -> str:
    counts = [
        f"{len(names)} {word}" for word in ("ok", "slow", "faulty", "undecided") if (names := verdict.named(word))
    ]
    counts += [f"{verdict.missing} never showed up (check.wait)"] if verdict.missing else []
    return f"check {'passed' if verdict.passed else 'failed'}: {', '.join(counts)}"


def as_json(verdict: Verdict) -> bytes:
    whole = msgspec.to_builtins(verdict) | {"exclude": excluded(verdict)}
    return msgspec.json.format(msgspec.json.encode(whole)) + b"\n"


def write(path: str, verdict: Verdict) -> None:
    folder, name = os.path.split(path)
    store = open_store(folder, retry_for=3)
    store.ensure()
    store.put(name, as_json(verdict))


def _row(name: str, finding: Finding) -> tuple[str, ...]:
    speeds = finding.speeds
    values = [speeds.get(metric) for metric in ("matmul", "memory", "all_reduce", "all_gather")]
    values.append(1e6 / speeds["round_trips"] if "round_trips" in speeds else None)
    cells = ["-" if value is None else f"{value:.0f}" if value >= 100 else f"{value:.3g}" for value in values]
    return name, finding.verdict, *cells, finding.hardware or "-"
