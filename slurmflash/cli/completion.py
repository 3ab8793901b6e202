"""`slurmflash completion`, and what the shell is offered for a setting."""

import argparse
import os
import shlex
from collections.abc import Iterator
from typing import Any, get_args

from slurmflash.cli.common import Commands, command
from slurmflash.errors import UsageError


def add_to(commands: Commands) -> None:
    summary = "print the shell code that completes commands, settings and groups"
    parser = command(commands, "completion", summary, 'eval "$(slurmflash completion bash)"')
    parser.add_argument("shell", choices=["bash", "zsh", "fish"])
    parser.set_defaults(handler=_print)


def _print(arguments: argparse.Namespace) -> int:
    from argcomplete.shell_integration import shellcode

    print(shellcode(["slurmflash"], shell=arguments.shell))
    return 0


def complete(parser: argparse.ArgumentParser) -> None:
    """Answers the shell, and exits."""
    import argcomplete

    if " -- " in os.environ["COMP_LINE"][: int(os.environ["COMP_POINT"])]:
        raise SystemExit(1)  # the script and its arguments are left to the shell
    argcomplete.autocomplete(parser, always_complete_options=False, default_completer=_complete)  # type: ignore[arg-type]


def _complete(prefix: str, action: argparse.Action, **more: Any) -> list[str]:
    from argcomplete.completers import FilesCompleter

    if action.dest in ("settings", "words"):
        return [*_settings(prefix)]
    return list(FilesCompleter()(prefix, **more))


def _settings(prefix: str) -> Iterator[str]:
    from slurmflash.cli.submit import sort_words
    from slurmflash.config import groups
    from slurmflash.config.values import KEYS

    try:
        own = sort_words(shlex.split(os.environ["COMP_LINE"]))[1]
        path = groups.search_path([*own.config_dir, *filter(os.path.isdir, [os.environ.get("SLURMFLASH_CONFIG", "")])])
    except (UsageError, ValueError):
        return
    key, equals, _ = prefix.partition("=")
    if not equals:
        yield from (f"{name}=" for name in (*KEYS, *groups.names(path)))
    elif key in KEYS:
        kind, declared = KEYS[key]
        booleans = ["true", "false"] if bool in (kind, *get_args(kind)) else []
        yield from (f"{key}={value}" for value in declared.metadata.get("choices", booleans))
    else:
        yield from (f"{key}={option}" for option in groups.options(path, key))
