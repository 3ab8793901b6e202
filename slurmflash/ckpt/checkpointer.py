"""The `Checkpointer`: what a training script calls."""

import atexit
import dataclasses
import operator
import os
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import msgspec
import torch

from slurmflash.ckpt import generators, link
from slurmflash.ckpt.memory import Mappings
from slurmflash.ckpt.objects import find
from slurmflash.ckpt.reader import Reader
from slurmflash.ckpt.restore import Restore
from slurmflash.ckpt.saved import Saved
from slurmflash.ckpt.walk import Walk
from slurmflash.ckpt.writer import Writer
from slurmflash.config.ckpt import Ckpt
from slurmflash.config.values import location, parse
from slurmflash.errors import CheckpointError, PeerError, StateError, UsageError
from slurmflash.snapshot.model import About, SessionKey, Source
from slurmflash.snapshot.peers import QUICK_S
from slurmflash.snapshot.worker_service import Opened

_PARK_S = 3600
_openings: Counter[str] = Counter()  # of this process, for each checkpoint folder


@dataclass(frozen=True)
class Resumed:
    step: int
    source: Literal["memory", "peer", "storage"]
    rollback: bool = False


class Checkpointer:
    """Saves to shared memory in the time of one copy, and from there to a folder or S3 in the background.

    Args:
        dir: A folder or `s3://...`. Default: the agent's `ckpt.dir`, and without an agent `checkpoints`.
        ranks: The ranks that save. Default: all. The others may load, and their `save` does nothing.
        rng: Whether each rank's global random generators are saved and restored.
        allow_pickle: Whether other objects may be pickled. Loading those runs code from the checkpoint.
        **settings: Any `ckpt.*` setting, such as `keep=5`.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] | None = None,
        *,
        ranks: Iterable[int] | None = None,
        rng: bool = True,
        allow_pickle: bool = False,
        **settings: Any,
    ) -> None:
        self._settings = _settings(dir, settings)
        self.dir = self._settings.dir
        self.resumed: Resumed | None = None
        self._rank, world_size = link.identity()
        savers = None if ranks is None else tuple(sorted(set(ranks)))
        if savers is not None and not (savers and savers[0] >= 0 and savers[-1] < world_size):
            raise UsageError(f"ranks={list(savers)} must name some of the ranks 0 to {world_size - 1}")
        self._about = About(world_size=world_size, savers=savers)
        self._saves = savers is None or self._rank in savers
        self._rng = rng
        self._allow_pickle = allow_pickle
        self._link = link.connect(self._settings, self._rank, world_size, self._about.ranks)
        self._mappings = Mappings()
        self._writer = Writer(self._link, self._settings, self._rank, self._about, self._mappings)
        self._opened: Opened | None = None
        self._serial = 0
        self._step = 0
        self._hooks: list[Any] = []
        self._closed = False
        self._pid = os.getpid()
        if not self._link.managed:
            atexit.register(self._at_exit)

    def load(self, state: MutableMapping[Any, Any], *, skip: Collection[str] = ()) -> int | None:
        """Fills `state` in place from the newest whole snapshot. Returns its step, or None if there is none.

        `skip` names dotted keys to leave as they are. If the state does not match, nothing is changed.
        """
        if not isinstance(state, MutableMapping):
            raise StateError(f'the state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
        began, origin = time.monotonic(), ""
        try:
            if reader := self._reader():
                Restore(reader, {skip} if isinstance(skip, str) else set(skip), self._allow_pickle).into(state)
                source = reader.source
                if self._rng:
                    self._restore_generators(reader)
                self.resumed = Resumed(source.id.step, "peer" if reader.from_peer else source.origin)
                origin = self.resumed.source
        finally:
            self._done_reading(origin, time.monotonic() - began)
        if self._saves:
            self._expect(state)
        return reader.source.id.step if reader else None

    def peek(self, key: str, default: Any = None) -> Any:
        """One value of the snapshot that `load` would use, by its dotted key, or else `default`."""
        try:
            if not (reader := self._reader()):
                return default
            saved, rest = Saved.root(reader), key
            while rest:
                names = [*saved.names(), rest.partition(".")[0], rest]
                fitting = [name for name in names if f"{rest}.".startswith(f"{name}.") and saved.has(name)]
                if not fitting:
                    return default
                name = max(fitting, key=lambda name: len(str(name)))
                saved, rest = saved.child(name), rest[len(str(name)) + 1 :]
            return Restore(reader, (), self._allow_pickle).value(saved)
        finally:
            self._done_reading("", 0)

    def save(self, step: int, state: Mapping[Any, Any], *, persist: bool = False) -> None:
        """Copies `state` to shared memory. With `persist`, it is also committed to storage, in the background.

        Every saver calls it with the same steps, and with `{}` if it has nothing.
        """
        if not self._saves:
            return
        step = operator.index(step)
        if step < self._step:
            after = f" after step {self._step}" if self._serial else ""
            raise StateError(f"cannot save step {step}{after}: steps count up from 0")
        walk = Walk(state, self._about.world_size, self._allow_pickle)
        opened = self._open()
        self._unhook()
        random = generators.capture() if self._rng else None
        park = self._writer.save(opened, self._serial + 1, step, walk, random, bool(persist))
        self._serial, self._step = self._serial + 1, step
        if park:
            time.sleep(_PARK_S)
            raise PeerError(f"parked at step {step}, but the agent did not end this worker in {_PARK_S} s")

    def wait(self) -> None:
        """Returns once every persist asked for has ended. Raises if the last one was not committed."""
        self._settle(flush=False)

    def close(self) -> None:
        """Commits the last save too, if it is only in memory, and waits as `wait` does."""
        if self._closed:
            return
        try:
            self._settle(flush=True)
            if not self._link.managed:
                self._link.client.call("close", None, QUICK_S)
        finally:
            self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()  # waiting would hold up the restart; the keeper persists what is whole

    def _abandon(self) -> None:
        self._closed = True
        self._unhook()
        self._link.client.close()
        self._mappings.keep(())
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):  # that marks an uncaught exception
            self.close()

    def _open(self) -> Opened:
        if self._closed:
            raise CheckpointError("this Checkpointer is closed")
        if self._opened is None:
            key = SessionKey(self._link.generation, _openings[self.dir])
            _openings[self.dir] += self._saves
            where: dict[str, Any] = {
                "settings": self._settings,
                "key": key,
                "rank": self._rank,
                "savers": self._about.ranks,
            }
            self._opened = self._link.client.call("open", Opened, 2 * self._settings.timeout, **where)
        assert self._opened
        return self._opened

    def _settle(self, *, flush: bool) -> None:
        if self._serial and not self._closed:
            limit = self._settings.saver_timeout + 6 * self._settings.timeout
            if failure := self._link.client.call("settle", str, limit, serial=self._serial, flush=flush):
                raise CheckpointError(failure)

    def _reader(self) -> Reader | None:
        if self._serial or not self._saves:  # there may be newer saves than this session began with
            self._settle(flush=False)
            self._opened, self._serial, self._step = None, 0, 0
        self._open()
        client, limit = self._link.client, 4 * self._settings.timeout
        if not (source := client.call("source", Source | None, limit)):
            return None
        same = source.about.world_size == self._about.world_size and self._rank in source.about.ranks
        return Reader(client, source, self._mappings, limit, self._rank if same else None)

    def _done_reading(self, origin: str, seconds: float) -> None:
        if self._opened and not self._closed:
            self._mappings.keep(self._link.client.call("loaded", list[str], QUICK_S, origin=origin, seconds=seconds))

    def _restore_generators(self, reader: Reader) -> None:
        source = reader.source
        saved = reader.index_of(source.about.ranks[0] if reader.rank is None else reader.rank).get("generators")
        if saved and reader.rank is None:
            generators.reseed(saved, source.id.step, self._rank)
        elif saved:
            generators.restore(saved)

    def _expect(self, state: Mapping[Any, Any]) -> None:
        """Readies slots for the first save: now, or once every optimizer has made its state."""
        self._unhook()
        fresh = {optimizer for _, optimizer in find(state, torch.optim.Optimizer) if not optimizer.state}

        def stepped(optimizer: Any = None, *_: Any) -> None:
            was_last = fresh == {optimizer} or optimizer is None
            fresh.discard(optimizer)
            if was_last and self._opened:
                try:
                    self._writer.expect(self._opened, Walk(state, self._about.world_size, self._allow_pickle))
                except StateError:
                    return  # `save` reports it, if it is given this state at all

        if not fresh:
            stepped()
        hookable = [optimizer for optimizer in fresh if hasattr(optimizer, "_optimizer_step_post_hooks")]
        self._hooks = [optimizer.register_step_post_hook(torch.compiler.disable(stepped)) for optimizer in hookable]

    def _unhook(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()


def _settings(folder: str | os.PathLike[str] | None, given: dict[str, Any]) -> Ckpt:
    inherited = os.environ.get("SLURMFLASH_CKPT")
    settings = msgspec.json.decode(inherited, type=Ckpt) if inherited else Ckpt(dir="checkpoints")
    changes = {name: parse(f"ckpt.{name}", str(value))[1] for name, value in given.items()}
    settings = dataclasses.replace(settings, **changes)
    settings.dir = location("the checkpoint folder", settings.dir if folder is None else os.fspath(folder))
    settings.shm_dir = os.path.abspath(settings.shm_dir)
    return settings
