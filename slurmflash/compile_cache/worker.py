"""Runs in a worker: loads its rank's bundle of compile caches as it first compiles, and makes a new one afterwards.

Until the script compiles, it does nothing. Whatever goes wrong here costs only the cache.
"""

import contextlib
import copy
import hashlib
import os
import platform
import re
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from slurmflash.compile_cache import FETCH_S, FETCHED, FETCHING, KEPT, MADE, VARIABLE

_QUIET_S = 1  # after a compile, since more may follow, and kernels are tuned as they first run
_POLL_S = 0.02


class Bundle(msgspec.Struct):
    torch: str
    artifacts: bytes  # as `save_cache_artifacts` gives them
    keys: list[str]  # of those
    machine: str  # that the libraries were built for, with -march=native
    libraries: dict[str, bytes]  # the CPU's kernels, of which the artifacts have only the source; by path in the cache


class CompileHooks:
    """Wraps the calls that run torch's compile callbacks. `torch.compiler.reset` would remove plain callbacks."""

    def __init__(self, handler: Any) -> None:
        self._pid = 0  # the process in which it has loaded
        self._compiling = False
        self._ended_at = 0.0
        handler.run_start_callbacks = _after(self._started, handler.run_start_callbacks)
        handler.run_end_callbacks = _after(self._ended, handler.run_end_callbacks)

    def _started(self) -> None:
        self._compiling = True
        if self._pid != os.getpid():
            self._pid, stem = os.getpid(), os.environ.get(VARIABLE, "")
            if stem and os.path.isdir(os.path.dirname(stem)):  # which a container may not see
                with _warning("load"):
                    _load(stem)
                    if os.path.exists(stem + KEPT):
                        _defer_headers()
                threading.Thread(target=self._keep_saving, args=(stem,), name="compile cache", daemon=True).start()

    def _ended(self) -> None:
        self._compiling, self._ended_at = False, time.monotonic()

    def _keep_saving(self, stem: str) -> None:
        with _warning("save"):
            from torch._dynamo.convert_frame import compile_lock
            from torch.compiler._cache import CacheArtifactManager as manager

            kept, looked = Path(stem + KEPT), 0
            while True:
                time.sleep(_QUIET_S)
                quiet = not self._compiling and time.monotonic() > self._ended_at + _QUIET_S
                if not quiet or looked == len(manager._seen_artifacts):
                    continue
                keys = sorted(artifact.key for artifact in list(manager._seen_artifacts))
                looked = len(keys)
                # After a restart it has met only some of the graphs, and the earlier bundle is the better one.
                if Counter(keys) - Counter(kept.read_text().splitlines() if kept.exists() else ()):
                    with compile_lock, _unchanged(manager):
                        made = sys.modules["torch"].compiler.save_cache_artifacts()
                    if made:
                        _save(stem, made[0], keys)


def install() -> None:
    """Call it once torch's compiler has been imported."""
    handler = sys.modules["torch._dynamo"].callback_handler
    if "run_start_callbacks" not in vars(handler):
        CompileHooks(handler)


def _after(first: Callable[[], None], then: Callable[..., None]) -> Callable[..., None]:
    def both(*arguments: object) -> None:
        first()
        then(*arguments)

    return both


@contextlib.contextmanager
def _warning(verb: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # noqa: BLE001 (torch's errors have no common type)
        print(f"slurmflash: warning: cannot {verb} the caches of torch.compile: {error!r}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _unchanged(manager: Any) -> Iterator[None]:
    """Undoes what saving notes. A second save would append to the first, and torch loads only the last part."""
    names = ("_new_cache_artifacts", "_serializer", "_cache_info")
    before = {name: copy.deepcopy(getattr(manager, name)) for name in names}
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(manager, name, value)


def _load(stem: str) -> None:
    deadline = time.monotonic() + FETCH_S
    while os.path.exists(stem + FETCHING):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {FETCH_S} s for the agent to read them from run.dir")
        time.sleep(_POLL_S)
    if not (fetched := Path(stem + FETCHED)).exists():
        return
    data, torch = fetched.read_bytes(), sys.modules["torch"]
    fetched.unlink()  # later starts on this node find it all in torch's own folder
    bundle = msgspec.msgpack.decode(data, type=Bundle)
    if bundle.torch != torch.__version__:
        raise ValueError(f"they are of torch {bundle.torch}")
    for name, library in bundle.libraries.items() if bundle.machine == _machine() else ():
        if not (path := _cache_folder() / name).exists():
            _write(path, library)
    if torch.compiler.load_cache_artifacts(bundle.artifacts):
        _write(Path(stem + KEPT), "\n".join(bundle.keys).encode())


def _defer_headers() -> None:
    """torch precompiles its C++ headers, for seconds, even if no kernel has to be built. Do that after a miss."""
    from torch._dynamo.utils import counters
    from torch._inductor import codecache

    def once_needed(*arguments: Any, **options: Any) -> Any:
        needed = any(counters["inductor"][f"fxgraph_cache_{how}"] for how in ("miss", "bypass"))
        return precompile(*arguments, **options) if needed else None

    precompile: Any = vars(codecache).get("_precompile_header")  # torch 2.7 has none, and never calls ours
    vars(codecache)["_precompile_header"] = once_needed


def _save(stem: str, artifacts: bytes, keys: list[str]) -> None:
    folder = _cache_folder()
    mapped = re.findall(r" (/.*\.so)$", os.fsdecode(Path("/proc/self/maps").read_bytes()), re.MULTILINE)
    paths = sorted(path for path in map(Path, set(mapped)) if path.is_relative_to(folder) and path.exists())
    libraries = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    bundle = Bundle(str(sys.modules["torch"].__version__), artifacts, keys, _machine(), libraries)
    # Ranks that have compiled the same get the same name, although their bytes differ. So it is stored once.
    name = hashlib.sha256(repr((bundle.torch, bundle.machine, keys, [*libraries])).encode()).hexdigest()[:32]
    _write(Path(f"{stem}.{name}{MADE}"), msgspec.msgpack.encode(bundle))
    _write(Path(stem + KEPT), "\n".join(keys).encode())


def _cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir()).resolve()


def _machine() -> str:
    features = re.search(r"^(flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{platform.machine()} {os.confstr('CS_GNU_LIBC_VERSION')} {features and features[0]}"


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        partial.write_bytes(data)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
