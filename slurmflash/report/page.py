"""The report as one HTML file. It has no script, and its policy forbids every request."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import jinja2

from slurmflash.report import formatting, terminal
from slurmflash.report.goodput import USES, Span
from slurmflash.report.summary import Summary

_COLUMNS = 1000
_TICKS = 6
_TICK_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400)
_DAY = 86400


def render(summary: Summary) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("slurmflash.report", "."),
        autoescape=True,
        finalize=lambda value: "\n".join(formatting.plain_lines(value)) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    wall = summary.wall or 1
    environment.filters |= {
        "duration": formatting.duration,
        "moment": formatting.moment,
        "hosts": formatting.host_list,
        "count": formatting.count,
        "outcome": terminal.outcome,
        "advice": terminal.advice,
        "at": lambda when: f"{min(max((when - summary.began) / wall, 0), 1):.3%}",
        "share": lambda seconds, digits=3: f"{seconds / wall:.{digits}%}",
    }
    return environment.get_template("page.html").render(
        report=summary,
        facts=terminal.facts(
            replace(summary.status, missing=[], goodput=None, last_failure=None, last_restart=None), formatting.moment
        ),
        mood=terminal.MOODS[summary.status.state],
        uses=USES,
        spans=_drawn(summary),
        ticks=[*_ticks(summary.began, wall)],
        written=time.time(),
        zone=time.strftime("%Z"),
    )


def _drawn(summary: Summary) -> list[Span]:
    """Where spans are finer than the picture, each column gets the use that fills most of it."""
    if len(summary.spans) <= _COLUMNS // 2:
        return summary.spans
    width = summary.wall / _COLUMNS
    filled: list[dict[str, float]] = [defaultdict(float) for _ in range(_COLUMNS)]
    for span in summary.spans:
        start, end = (span.start - summary.began) / width, (span.end - summary.began) / width
        for column in range(int(start), min(int(end) + 1, _COLUMNS)):
            filled[column][span.use] += min(end, column + 1) - max(start, column)
    drawn: list[Span] = []
    for column, uses in enumerate(filled):
        use, start = max(uses, key=uses.__getitem__, default="queue"), summary.began + column * width
        drawn.append(Span(use, drawn.pop().start if drawn and drawn[-1].use == use else start, start + width))
    return drawn


def _ticks(began: float, wall: float) -> Iterator[tuple[float, str]]:
    gap = next((gap for gap in _TICK_S if wall / gap <= _TICKS), _DAY * (wall // _DAY // _TICKS + 1))
    form = "%H:%M:%S" if gap < 60 else "%H:%M" if wall < _DAY else "%b %d %H:%M" if gap < _DAY else "%b %d"
    when = began + -(began + time.localtime(began).tm_gmtoff) % min(gap, _DAY)
    while when < began + 0.95 * wall:
        yield when, time.strftime(form, time.localtime(when))
        when += gap
