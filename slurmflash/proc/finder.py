"""A worker's first finder on `sys.meta_path`. It gives the script the modules that were imported ahead, each when it
is asked for and only if importing it now would give the same. All other imports it reports, for the rank's standby.
"""

import contextlib
import copy
import importlib
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from slurmflash.proc import effects, modules
from slurmflash.proc.child import Job
from slurmflash.proc.preload import READ_AGAIN, PackagePart, preloaded

_TORCH = ("torch", "torch.cuda", "torch.distributed")  # what any package may call as it is imported
_MACHINERY = ("importlib", "_frozen_importlib", "slurmflash.proc.", "slurmflash.watch.")
_LONGEST_REPORT = 10_000  # characters


def outdated(job_inputs: effects.Inputs) -> str:
    """Why what was imported ahead does not suit a job with these variables and arguments. The script has not run."""
    for part in preloaded.parts:
        for name in sorted(part.reads.keys() & job_inputs.keys()):
            if job_inputs[name] != part.reads[name] and name not in preloaded.replayed:
                return f"{part.package} read {name} when it was imported ahead, and this worker's differs"
    return modules.changed(preloaded.stamps)


def uses_patch(parts: Iterable[PackagePart], patches: Sequence[Sequence[str]]) -> str:
    """Says which of these has taken from another module what the script has since replaced there."""
    for part in parts if patches else ():
        for owner, key in patches:
            takers = (getattr(module, "__dict__", ()) for module in part.modules.values())
            if part.learned and (owner in _TORCH or any(key in names for names in takers)):
                return f"the script replaces {owner}.{key} before {part.package} is imported"
    return ""


class Finder:
    def __init__(self, report: Callable[..., None], differs: Callable[[str, PackagePart], None], job: Job) -> None:
        """`differs` is called with the reason, and need not return."""
        script = job["kind"] == "script"
        self.users_files = modules.stamp([os.path.abspath(job["target"])] * script)  # as they were when they were read
        self.initial: effects.Inputs = {}  # as the script found them
        effects.watch_seed()
        self._report = report
        self._differs = differs
        self._own_package = "" if script else modules.package_of(job["target"])  # the user's, wherever it lies
        self._namesakes: dict[tuple[frozenset[str], str], frozenset[str]] = {}  # on each `sys.path` so far
        self._users = {"__main__"}
        self._imported = dict.fromkeys(_TORCH)  # by name, and not only as part of another import
        self._outermost: dict[int, tuple[ModuleSpec, float, dict[str, Any]]] = {}  # by thread

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = modules.find(name, path, target)
        if (part := preloaded.hidden.get(name)) and not part.shown and not self._other_file(part):
            spec = copy.copy(spec) if spec else ModuleSpec(name, None)
            spec.loader = _ShowingLoader(spec.loader, lambda: self._show(name, part))  # type: ignore[assignment]
            return spec
        if part and not part.shown:
            self._differs(self._other_file(part), part)
            for one in preloaded.parts:
                one.shown |= one.package == part.package
        if spec and (modules.is_users(spec) or modules.package_of(name) == self._own_package):
            self._users.add(name)
            self.users_files |= (files := modules.stamp([spec.origin] if spec.origin else []))
            if threading.get_ident() not in self._outermost:  # else a package may have generated it
                self._report("sources", files=files)
            return spec
        return spec and modules.observe(spec, self._observe)

    def shadowed(self) -> str:
        """Says which module that was imported ahead has a namesake on `sys.path`."""
        return next(filter(None, map(self._other_file, preloaded.parts)), "")

    def show_all(self, parts: Iterable[PackagePart]) -> None:
        for part in parts:
            if not part.shown and part.modules:
                importlib.import_module(min(part.modules))

    def _other_file(self, part: PackagePart) -> str:
        name, key = part.package, (part.path, repr(sys.path))
        if key not in self._namesakes:
            folders = part.path ^ set(map(str, sys.path))
            self._namesakes[key] = frozenset().union(*map(modules.names_in, folders))
        if name in part.modules and name in self._namesakes[key]:
            if other := modules.replacement(name, part.modules[name]):
                return modules.describe_namesake(name, other)
        return ""

    def _show(self, name: str, first: PackagePart) -> ModuleType:
        self._imported[name] = None
        sys.modules.pop(name, None)  # the import system's blank
        shown: list[PackagePart] = []
        others = {os.fsdecode(key) for key, _ in effects.variables().items() ^ preloaded.variables.items()}
        self._put_back(first, shown, others | {effects.ARGV, effects.HANDLERS, effects.SEED})
        if any(part.learned for part in shown) and (why := uses_patch(shown, self._patches())):
            self._differs(why, first)
        module = sys.modules.setdefault(name, first.modules[name])
        for other in list(sys.meta_path):  # ours that wait for a module, which may have come along unasked
            if type(other).__module__.startswith("slurmflash.") and hasattr(other, "imported"):
                for part in shown:
                    other.imported(part.modules)
        return module

    def _put_back(self, part: PackagePart, shown: list[PackagePart], suspects: set[str]) -> None:
        # With torch, its compiler is checked too. An optimizer imports that, when it is too late for a cold start.
        for one in preloaded.parts if "torch" in part.modules and not part.learned else [part]:
            if one is part or (one.package == "torch" and not one.learned):
                if why := self._other_file(one) or self._other_input(one, suspects):
                    self._differs(why, one)
        there = {name: sys.modules[name] for name in part.modules.keys() & sys.modules.keys()}
        if there.get(part.package, own := part.modules.get(part.package)) is not own:
            self._differs(f"the script has put its own {part.package} into sys.modules", part)
        sys.modules.update(part.modules | there)
        if part.shown:  # by another thread
            return
        part.shown = True
        for needed in part.needs:
            if not needed.shown:
                self._put_back(needed, shown, suspects)
        for parent, child, module in part.attributes:
            if parent in sys.modules:
                vars(sys.modules[parent]).setdefault(child, module)
        for change in part.changes:
            if change.variable != READ_AGAIN or READ_AGAIN not in os.environ:
                with contextlib.suppress(ValueError):  # only the main thread may handle a signal
                    change.redo()
        if part.output:
            os.write(2, part.output)
        shown.append(part)

    def _other_input(self, part: PackagePart, suspects: set[str]) -> str:
        for name, value in part.read(suspects | part.unusual).items():
            if (now := effects.get_input(name)) != value and now != preloaded.written.get(name, value):
                return f"the script sets {name} before it imports {part.package}, which reads that on import"
        return ""

    def _patches(self) -> list[tuple[str, str]]:
        found = modules.patches(list(self._imported), self._users)
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        importer = next((name for name in frames if not name.startswith(_MACHINERY)), "")
        # Libraries change these defaults too, for a moment, and then import nothing that minds.
        if importer in self._users and (torch := sys.modules.get("torch")) and hasattr(torch, "get_default_device"):
            if torch.get_default_dtype() != torch.float32 or torch._C._len_torch_function_stack():
                found.append(("torch", "get_default_dtype() or its default device"))
        return found

    def _observe(self, spec: ModuleSpec, begins: bool) -> None:
        """Reports an import that is not part of another, with the inputs that the script has changed by then."""
        thread, name = threading.get_ident(), spec.name
        if begins and thread not in self._outermost:
            now = effects.inputs()
            inputs = {key: now.get(key) for key in {*now, *self.initial} if now.get(key) != self.initial.get(key)}
            patches = [] if modules.package_of(name) in sys.stdlib_module_names else self._patches()
            self._report("importing")
            began = time.monotonic() - modules.waited_for_cpu()  # so that a busy node does not make it look slow
            self._outermost[thread] = (spec, began, {"name": name, "inputs": inputs, "patches": patches})
        elif not begins and self._outermost.get(thread, [None])[0] is spec:
            _, began, entry = self._outermost.pop(thread)
            seconds = -modules.waited_for_cpu() + time.monotonic() - began
            usable = not any(owner in _TORCH for owner, _ in entry["patches"])
            usable = usable and name in sys.modules and len(str(entry)) < _LONGEST_REPORT
            self._imported[name] = None
            self._report("imported", entry=usable and entry | {"seconds": round(max(0, seconds), 4)})


class _ShowingLoader:
    """Stands for a module's real loader, so that `importlib.util.find_spec` alone shows nothing."""

    def __init__(self, real: object, show: Callable[[], ModuleType]) -> None:
        self._real = real
        self._show = show

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__.get("_real"), name)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, blank: ModuleType) -> None:
        module = self._show()  # the import system takes it from `sys.modules`
        vars(blank).update(getattr(module, "__dict__", {}))  # for a caller that does not
