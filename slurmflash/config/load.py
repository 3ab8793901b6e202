"""Builds the settings: the schema's defaults, then conf/, then files, then the command line."""

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from hydra import compose, initialize_config_dir
from hydra.core.config_store import ConfigStore
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from slurmflash.bundled import bundled
from slurmflash.config.alerts import HOOK_EVENTS
from slurmflash.config.schema import Config, parse_ranks
from slurmflash.config.values import KEYS, location, parse
from slurmflash.errors import UsageError


def load(overrides: Sequence[str], *, files: Sequence[str] = (), default_name: str = "run") -> Config:
    given = [("run.name", default_name)]
    for file in files:
        given += _read_file(file)
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals:
            raise UsageError(f"expected KEY=VALUE, not {override!r}; put -- before the script")
        given.append(parse(key.lstrip("+"), text))

    # The schema's groups go in one by one, so that conf/ may add its own `backends` beside them.
    groups = Config()
    ConfigStore.instance().store(name="slurmflash_schema", node=vars(groups))
    try:
        with initialize_config_dir(str(bundled("conf")), version_base="1.3"):
            tree = compose("config")
        for key, value in given:
            if value != "" or key not in ("run.dir", "run.name", "ckpt.dir"):
                OmegaConf.update(tree, key, _literal(value), force_add=True)
        tree.run.dir = _literal(location("run.dir", tree.run.dir))
        tree.ckpt.s3.prefix = _literal(tree.ckpt.s3.prefix.strip("/") or _prefix(tree.run.dir))
        config = msgspec.convert(OmegaConf.to_container(tree, resolve=True), Config)
    except (HydraException, OmegaConfBaseException, msgspec.ValidationError) as error:
        raise UsageError(f"cannot build the settings: {str(error).splitlines()[0]}") from None
    _check(config)
    return config


def _prefix(run_dir: str) -> str:
    # The hash keeps /a/run and /b/run, which are different runs, apart in one bucket.
    return f"{run_dir.rpartition('/')[2]}-{hashlib.sha256(os.fsencode(run_dir)).hexdigest()[:8]}"


def _literal(value: Any) -> Any:
    """Escapes `${`, which OmegaConf would take for an interpolation."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", value)
    if isinstance(value, list):
        return [_literal(item) for item in value]
    if isinstance(value, dict):
        return {name: _literal(item) for name, item in value.items()}
    return value


class _Loader(yaml.BaseLoader):
    """Reads every value as text, and refuses a key that YAML would let the last one win."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise UsageError(f"{name} is given twice (line {key.start_mark.line + 1})")
            seen.add(name)
        return super().construct_mapping(node, deep)


def _read_file(file: str) -> list[tuple[str, Any]]:
    try:
        tree = yaml.load(Path(file).read_bytes(), _Loader) or {}
        if not isinstance(tree, dict):
            raise UsageError("expected `key: value` lines")
        return [parse(key, raw) for key, raw in _flatten(tree, "")]
    except OSError as error:
        raise UsageError(f"cannot read the settings file {file}: {error.strerror}") from None
    except (yaml.YAMLError, UsageError) as error:
        raise UsageError(f"in the settings file {file}: {' '.join(str(error).split())}") from None


def _flatten(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        key = prefix + name
        if isinstance(value, dict) and key not in KEYS:
            yield from _flatten(value, key + ".")
        elif value != "" or not any(known.startswith(key + ".") for known in KEYS):  # else an empty group
            yield key, value


def _check(config: Config) -> None:
    ckpt = config.ckpt
    if ckpt.storage == "s3" and not ckpt.s3.bucket and ckpt.dir.startswith("s3:///"):
        raise UsageError("ckpt.storage=s3 needs a bucket: add ckpt.s3.bucket=NAME")
    ckpt.dir = location("ckpt.dir", ckpt.dir)
    if ckpt.storage == "s3" and not ckpt.dir.startswith("s3://"):
        raise UsageError(f"ckpt.storage=s3, but ckpt.dir is {ckpt.dir}; leave one of them out")
    if ckpt.s3.bucket and not ckpt.dir.startswith("s3://"):
        raise UsageError("ckpt.s3.bucket is set, but checkpoints would go elsewhere: add ckpt.storage=s3")
    if not ckpt.shm_dir:
        raise UsageError("ckpt.shm_dir must name a folder")
    parse_ranks(config.log.ranks)
    if unknown := [name for name in config.hook.events if name not in HOOK_EVENTS]:
        raise UsageError(f"hook.events must be some of {', '.join(HOOK_EVENTS)}, not {unknown[0]!r}")
    if config.agent.name and not re.fullmatch(r"\w[\w.-]{0,99}", config.agent.name):
        raise UsageError(f"agent.name must be letters, digits, '.', '-' and '_', not {config.agent.name!r}")
