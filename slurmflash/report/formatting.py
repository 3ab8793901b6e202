"""Formats times, host lists and untrusted text for a reader."""

import itertools
import os
import re
import sys
import time
from collections.abc import Iterable

from slurmflash.rendezvous.rules import natural

# Control characters, and those that turn the direction of text or cannot be encoded.
_UNSAFE = re.compile("[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_COLOURING = re.compile(r"\x1b\[[0-9;]*m")
_COLOURS = {"good": "32", "fair": "33", "bad": "31", "bold": "1"}
_LONGEST_LIST = 100


def plain(text: str) -> str:
    """One line that no terminal acts on."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), _COLOURING.sub("", text))


def plain_lines(text: str) -> list[str]:
    """Of a line that was drawn over, as by a progress bar, only the last drawing."""
    return [plain(line.rstrip("\r").rpartition("\r")[2]) for line in text.rstrip().split("\n")] if text.strip() else []


def coloured(text: str, mood: str) -> str:
    wanted = sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return f"\x1b[{_COLOURS[mood]}m{text}\x1b[0m" if wanted else text


def duration(seconds: float) -> str:
    if seconds < 59.95:
        return f"{seconds * 1000:.2g} ms" if 0 < seconds < 0.01 else f"{seconds:.{2 if seconds < 10 else 1}f} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days} d {hours} h" if days else f"{hours} h {minutes} min" if hours else f"{minutes} min {rest} s"


def moment(when: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when))


def ago(when: float) -> str:
    seconds = max(time.time() - when, 0)
    return f"{seconds:.0f} s ago" if seconds < 59.5 else f"{duration(seconds)} ago"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def host_list(names: Iterable[str]) -> str:
    """As Slurm writes it: n[1-3,7]. A long list is cut short."""
    names, parts = sorted(set(names), key=natural), []
    split = [re.fullmatch(r"(.*?)([0-9]{0,18})", name, re.DOTALL) for name in names]
    for (stem, numbered), group in itertools.groupby(filter(None, split), lambda found: (found[1], bool(found[2]))):
        numbers = [found[2] for found in group]
        if len(numbers) == 1 or not numbered:
            parts.append(stem + numbers[0])
            continue
        runs: list[list[str]] = []
        for number in numbers:
            follows = runs and number == str(int(runs[-1][-1]) + 1).zfill(len(runs[-1][0]))
            runs.append([runs.pop()[0], number] if follows else [number])
        parts.append(f"{stem}[{','.join(map('-'.join, runs))}]")
    text = ",".join(parts)
    return text if len(text) <= _LONGEST_LIST else f"{text[:_LONGEST_LIST]}... ({count(len(names), 'node')})"
