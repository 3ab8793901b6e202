"""What several commands share."""

import argparse
import os
import textwrap
from dataclasses import MISSING
from typing import Any, TypeAlias

from slurmflash.config.schema import keys

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def command(commands: Commands, name: str, summary: str, examples: str, **options: Any) -> argparse.ArgumentParser:
    return commands.add_parser(
        name,
        help=summary,
        description=summary[0].upper() + summary[1:] + ".",
        epilog="examples:\n" + textwrap.indent(textwrap.dedent(examples).strip(), "  ") + options.pop("more", ""),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        **options,
    )


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE", help="settings")
    parser.add_argument("--config", action="append", default=[], metavar="FILE", help="a YAML file of settings")


def with_site_file(files: list[str]) -> list[str]:
    return [*filter(None, [os.environ.get("SLURMFLASH_CONFIG")]), *files]


def settings_table() -> list[tuple[str, str, str]]:
    """Each key, its default as a user would type it, and its meaning."""
    rows = []
    for key, (_, field) in keys().items():
        default = "" if field.default in (MISSING, None) else field.default
        text = f"{default:g}" if isinstance(default, float) else str(default)
        rows.append((key, text.lower() if isinstance(default, bool) else text, field.metadata["doc"]))
    return rows


def settings_help() -> str:
    lines = ["\n\nsettings (durations are seconds, or 90s, 10m, 2h):"]
    for key, default, doc in settings_table():
        lines += [f"  {key}={default}", textwrap.indent(textwrap.fill(doc, 90), "      ")]
    return "\n".join(lines)
