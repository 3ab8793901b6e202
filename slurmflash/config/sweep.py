"""Expands a command line in Hydra's sweep grammar, such as `ckpt.keep=1,3 -- train.py --lr 0.1,0.01`, into tasks."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import QuotedString, Transformer
from hydra.errors import HydraException

from slurmflash.config.references import is_shell_command
from slurmflash.errors import UsageError

MOST_TASKS = 1000  # Slurm's default for MaxArraySize


class SweepTask(NamedTuple):
    settings: list[str]
    script: list[str]
    varied: list[str]  # the words in which it differs from other tasks


def expand(settings: Sequence[str], script: Sequence[str]) -> list[SweepTask]:
    """Every combination, the last word changing fastest."""
    parser = OverridesParser.create()
    choices = [[word] if is_shell_command(word.partition("=")[0]) else _choices(parser, word) for word in settings]
    # A script's own `key=value` is most likely for Hydra, which takes the quotes and escapes off itself.
    choices += [_choices(parser, word, as_typed=bool(re.match(r"[+~]*\w[\w./@]*=", word))) for word in script]
    if math.prod(map(len, choices)) > MOST_TASKS:
        raise UsageError(f"the sweep has more than {MOST_TASKS} tasks, which is the limit; split it")
    return [
        SweepTask(
            list(words[: len(settings)]),
            list(words[len(settings) :]),
            [word for word, among in zip(words, choices, strict=True) if len(among) > 1],
        )
        for words in itertools.product(*choices)
    ]


def _choices(parser: OverridesParser, word: str, *, as_typed: bool = False) -> list[str]:
    key, equals, value = word.partition("=") if "=" in word else ("", "", word)
    try:
        override = parser.parse_override(f"key={value}")
    except HydraException:
        return [word]
    if not override.is_sweep_override():
        return [word if as_typed else word.replace("\\,", ",")]
    if not (override.is_choice_sweep() or override.is_range_sweep()):
        raise UsageError(f"cannot sweep over {word}: list the values, as in a,b,c, or give a range(1,4)")
    if re.fullmatch(r"[^][{}()'\"\\]*", value):  # Hydra would turn 1e-3 into 0.001, and 0.10 into 0.1
        return [key + equals + each.strip() for each in value.split(",")]

    def text(each: Any) -> Any:
        return each.text if isinstance(each, QuotedString) and not as_typed else Transformer.encode(each)

    if not (values := [*itertools.islice(override.sweep_iterator(text), MOST_TASKS + 1)]):
        raise UsageError(f"cannot sweep over {word}: it has no values")
    return [f"{key}{equals}{each}" for each in values]
