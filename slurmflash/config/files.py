"""Reads a YAML file of settings. Keys may be nested or dotted, and each value is read by the type of its key."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from slurmflash.config.values import KEYS
from slurmflash.errors import UsageError


class _Loader(yaml.BaseLoader):
    """Reads every value as text, and refuses a key that YAML would let the last one win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise UsageError(f"{name} is given twice (line {key.start_mark.line + 1})")
            seen.add(name)
        return super().construct_mapping(node, deep)


@contextlib.contextmanager
def reading(file: str | Path) -> Iterator[dict[str, Any]]:
    """Gives the file's content. Any mistake found in the block is put down to the file."""
    try:
        tree = yaml.load(Path(file).read_bytes(), _Loader) or {}
        if not isinstance(tree, dict):
            raise UsageError("expected `key: value` lines")
        yield tree
    except OSError as error:
        raise UsageError(f"cannot read the settings file {file}: {error.strerror}") from None
    except (yaml.YAMLError, UsageError) as error:
        raise UsageError(f"in the settings file {file}: {' '.join(str(error).split())}") from None


def flatten(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + name
        if isinstance(value, dict) and key not in KEYS:
            yield from flatten(value, key + ".")
        elif value != "" or not any(known.startswith(key + ".") for known in KEYS):  # else an empty section
            yield key, value
