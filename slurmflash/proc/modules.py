"""Tells installed modules from the user's own, and lets a finder see when each import begins and ends."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

Stamps = dict[str, list[int]]  # by path: what changes with a file's contents
_STANDARD = os.path.dirname(os.path.realpath(os.__file__)) + os.sep


def package_of(name: str) -> str:
    return name.partition(".")[0]


def first_folder(kind: str, target: str) -> str:
    """What Python puts first on `sys.path` for a script or a module."""
    return os.getcwd() if kind == "module" else os.path.dirname(os.path.realpath(target))


@functools.cache
def holds_installed(folder: str) -> bool:
    real = os.path.realpath(folder) + os.sep
    return "/site-packages/" in real or "/dist-packages/" in real or real.startswith(_STANDARD)


def is_users(spec: ModuleSpec) -> bool:
    """Whether it is loaded from outside Python and its site-packages, as an editable package is."""
    if package_of(spec.name) in ("torch", "slurmflash"):
        return False
    if not (spec.has_location and spec.origin):
        return not all(map(holds_installed, spec.submodule_search_locations or ()))
    return not holds_installed(os.path.dirname(os.path.realpath(spec.origin)))


def find(name: str, path: Sequence[str] | None = None, target: ModuleType | None = None) -> ModuleSpec | None:
    """What an import would load, were the module not in `sys.modules`."""
    finders = [finder for finder in sys.meta_path if not type(finder).__module__.startswith("slurmflash.")]
    searches = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
    return next(filter(None, searches), None)


def origin(module: object) -> str | None:
    """Without running a lazy module's code, as `getattr` may."""
    with contextlib.suppress(AttributeError, KeyError):
        return object.__getattribute__(module, "__dict__")["__spec__"].origin  # type: ignore[no-any-return]
    return None


@functools.cache
def names_in(folder: str) -> frozenset[str]:
    try:
        return frozenset(map(package_of, os.listdir(folder or ".")))
    except OSError:
        return frozenset()


def replacement(name: str, module: object) -> str:
    """The file that an import of this top-level name would now load, if it is not the module's."""
    if not (known := origin(module)) or not (spec := find(name)) or not spec.origin:
        return ""
    return "" if os.path.realpath(spec.origin) == os.path.realpath(known) else spec.origin


def describe_namesake(name: str, file: str) -> str:
    return f"{file} takes the place of {name}, which was imported ahead"


def stamp(paths: Iterable[str]) -> Stamps:
    stamps: Stamps = {}
    for path in paths:
        try:
            status = os.stat(path)
            stamps[path] = [status.st_size, status.st_mtime_ns]
        except OSError:
            stamps[path] = []
    return stamps


def changed(stamps: Stamps) -> str:
    """Says which file is no longer as it was, if any."""
    return next((f"{path} has changed" for path, now in stamp(stamps).items() if now != stamps[path]), "")


def patches(names: Iterable[str], by: set[str]) -> list[tuple[str, str]]:
    """The attributes of these modules that are functions of the modules `by`."""
    return [
        (name, key)
        for name in names
        if name not in by and isinstance(module := sys.modules.get(name), ModuleType)
        for key, value in list(vars(module).items())
        if type(value) is FunctionType and value.__globals__.get("__name__") in by
    ]


class _ObservedSpec(ModuleSpec):
    """The import system sets `_initializing` around a module's code. A loader of ours could see that too, but would
    show in tracebacks and take the blame for warnings."""

    observer: Callable[[ModuleSpec, bool], None]

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        if key == "_initializing":
            observer = self.observer
            if not value:
                del self.observer
                self.__class__ = ModuleSpec  # type: ignore[assignment]
            observer(self, value)


def observe(spec: ModuleSpec, observer: Callable[[ModuleSpec, bool], None]) -> ModuleSpec:
    """If the module is imported, `observer` is called before its code runs, with True, and after, with False."""
    if type(spec) is ModuleSpec:
        vars(spec)["observer"] = observer
        spec.__class__ = _ObservedSpec
    return spec


def waited_for_cpu() -> float:
    """Seconds for which this thread could have run, but others did."""
    try:
        with open("/proc/thread-self/schedstat", "rb") as file:
            return int(file.read().split()[1]) / 1e9
    except OSError:
        return 0
