"""Finds accelerators and site checks by name. Only `load`, which runs in a probe, imports any of them."""

import importlib
import os
import runpy
from importlib import metadata
from typing import Any

from slurmflash.errors import UsageError

_BUILT_IN = {
    "auto": "detect",
    "cpu": "Cpu",
    "cuda": "Cuda",
    "rocm": "Rocm",
    "xpu": "Xpu",
    "npu": "Npu",
}


def accelerator(name: str) -> str:
    """Where an accelerator is: `MODULE:NAME` or `FILE.py:NAME`."""
    if name in _BUILT_IN:
        return f"slurmflash.check.accelerators:{_BUILT_IN[name]}"
    source, colon, _ = name.rpartition(":")
    if source.endswith(".py") and not os.path.isfile(source):
        raise UsageError(f"check.accelerator={name}: there is no file {source} (in {os.getcwd()})")
    if colon:
        return name
    installed = _entry_points("slurmflash.accelerators")
    if name not in installed:
        known = ", ".join([*_BUILT_IN, *sorted(installed)])
        raise UsageError(
            f"unknown check.accelerator {name!r}; known are {known}, or give MODULE:CLASS or FILE.py:CLASS"
        )
    return installed[name]


def site_checks() -> dict[str, str]:
    return _entry_points("slurmflash.checks")


def load(target: str) -> Any:
    source, _, name = target.rpartition(":")
    found = runpy.run_path(source) if source.endswith(".py") else vars(importlib.import_module(source))
    if name not in found:
        raise ImportError(f"{source} has no {name}")
    return found[name]


def _entry_points(group: str) -> dict[str, str]:
    return {point.name: point.value for point in metadata.entry_points(group=group)}
