"""Formats a drill's result for the terminal."""

from collections import Counter
from collections.abc import Iterator, Sequence

from slurmflash.drill.procedure import DrillResult, Recovery
from slurmflash.report.formatting import coloured, count, duration, plain, plain_lines
from slurmflash.report.terminal import SOURCES

_FAULTS = {"worker": "killed rank {rank}", "agent": "killed the agent of rank {rank}", "freeze": "froze rank {rank}"}
_MOODS = {"ok": "good", "unclear": "fair", "FAILED": "bad"}
_SHOWN = 8
_ADVICE = (
    "Something that these depend on is missing from the state, or is reset after load.",
    "Look at the scheduler, the sampler, the scaler, counters and private generators.",
)


def lines(verdict: DrillResult) -> Iterator[str]:
    for recovery in verdict.recoveries:
        yield _line("ok" if recovery.worked else "FAILED", _recovery(recovery))
    if verdict.trouble:
        head, *rest = plain_lines(verdict.trouble)
        yield from [_line("FAILED", head), *rest]
    if verdict.unsteady:
        text = f"two undisturbed runs differ in {_grouped(verdict.unsteady)}, so those cannot be compared"
        yield _line("unclear", f"{text}. Seed all generators, and see torch.use_deterministic_algorithms")
    if found := verdict.differences:
        yield _line("FAILED", f"at step {verdict.step} the state differs from an undisturbed run's:")
        for it in found[:_SHOWN]:
            yield from [plain(f"{'':10}{it.key} is {it.values[0]}, and should be {it.values[1]}")] if it.values else []
        if rest := [it.key for place, it in enumerate(found) if place >= _SHOWN or not it.values]:
            yield plain(f"{'':10}{_grouped(rest)}")
        yield from (f"{'':8}{line}" for line in _ADVICE)
    elif (steady := verdict.keys - len(verdict.unsteady)) > 0:
        which = f"the other {steady}" if verdict.unsteady else f"all {steady}"
        yield _line("ok", f"up to step {verdict.step}, {which} saved values are bit-equal to an undisturbed run's")
    kept = f"; the runs are in {plain(verdict.folder)}" if verdict.folder else ""
    caveat = ", but an exact resume is not shown" if verdict.unsteady else ""
    yield f"drill {'passed' + caveat if verdict.passed else 'failed'}{kept}"


def _line(word: str, text: str) -> str:
    return coloured(f"{word:8}", _MOODS[word]) + plain(text)


def _recovery(it: Recovery) -> str:
    what = _FAULTS[it.fault].format(rank=it.rank)
    if not it.node:
        return f"never {what}, as the run did not come to step {it.step}"
    what = f"{what} on {it.node} at step {it.step}"
    if it.seconds is None:
        return f"{what}: the job never came back to that step"
    if not it.worked:
        return f"{what}: the script did not load its checkpoint, and began again"
    noticed = "" if it.detection is None else f"noticed after {duration(it.detection)}, "
    source = SOURCES.get(it.source, it.source)
    return f"{what}: {noticed}resumed at step {it.resumed} from {source}; it cost {duration(it.seconds)}"


def _grouped(keys: Sequence[str]) -> str:
    groups = Counter(key.partition(".")[0] for key in keys)
    if len(keys) <= _SHOWN // 2:
        return ", ".join(keys)
    first = {key.partition(".")[0]: key for key in reversed(keys)}
    return ", ".join(
        f"{count(number, 'value')} of {top} (as {first[top]})" for top, number in groups.most_common(_SHOWN)
    )
