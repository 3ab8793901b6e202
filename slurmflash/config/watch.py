"""The `hang.*` and `straggler.*` settings."""

from dataclasses import dataclass

from slurmflash.config.declare import duration, setting


@dataclass(kw_only=True)
class Hang:
    watch: bool = setting(True, "Watch the workers. Without it there are no hang reports, straggler votes or stacks.")
    timeout: float | None = setting(
        None,
        "Time without progress on any rank before stacks are taken and the workers restart. Default: they restart "
        "only when the job cannot go on, as a rank is stopped or all ranks wait for each other.",
        duration=True,
        above=0,
    )
    start_timeout: float | None = setting(
        None,
        "The same, until the first optimizer step or save. Default: 10 times `hang.timeout`, and at least 2m.",
        duration=True,
        above=0,
    )
    look_after: float = duration(
        300, "Time without progress before stacks are shown, and a job that cannot go on is restarted."
    )


@dataclass(kw_only=True)
class Straggler:
    action: str = setting(
        "warn",
        "What to do about a slow node: `warn`, `swap` it out at the next save, or `off` for no votes.",
        choices=("warn", "swap", "off"),
    )
    ratio: float = setting(1.25, "A rank is slow if its own work takes this many times that of its peers.", above=1)
    window: float = duration(60, "A vote looks back this long, and over at least `straggler.steps` steps.")
    steps: int = setting(20, "The fewest steps in a voting window.", least=8)
