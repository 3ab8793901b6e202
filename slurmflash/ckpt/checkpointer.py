"""The `Checkpointer`: what a training script calls."""

import atexit
import contextlib
import operator
import os
import sys
import time
from collections.abc import Collection, Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, Literal, Self

from slurmflash import progress
from slurmflash.ckpt import link, memory
from slurmflash.ckpt.hyperparameters import Hyperparameters
from slurmflash.ckpt.load.reader import SourceReader
from slurmflash.ckpt.load.restore import Restore
from slurmflash.ckpt.load.saved import Saved
from slurmflash.ckpt.missing import missing
from slurmflash.ckpt.save.writer import Wanted, Writer, park
from slurmflash.ckpt.session import Session
from slurmflash.ckpt.settings import check_pin, settings_for, target, warn_if_run_folder
from slurmflash.ckpt.state import generators
from slurmflash.ckpt.state.hooks import StepHooks
from slurmflash.ckpt.state.notes import Start
from slurmflash.ckpt.state.objects import find
from slurmflash.ckpt.state.walk import Walk
from slurmflash.errors import CheckpointError, StateError, UsageError
from slurmflash.snapshot.coordinator.messages import QUICK_S
from slurmflash.snapshot.format.model import About, Rewind
from slurmflash.snapshot.server import messages


@dataclass(frozen=True)
class Resumed:
    step: int
    source: Literal["memory", "peer", "storage"]
    rollback: bool = False  # nothing has been saved since the last rollback, which went to this step
    abandoned: int | None = None  # then, the step that training had reached
    rollbacks: int = 0  # calls of `rollback` in this folder so far
    skip: int = 0  # batches to leave out before the next step, as the numeric guard has found them bad

    @classmethod
    def by(cls, reader: SourceReader) -> Self:
        source = reader.source
        back = (source.abandoned is not None, source.abandoned, source.rollbacks, source.skip)
        return cls(source.id.step, "peer" if reader.from_peer else source.origin, *back)


class Checkpointer:
    """Saves to shared memory in the time of one copy, and from there to a folder or S3 in the background.

    Args:
        dir: A folder or a URL such as `s3://...`. Default: the agent's `ckpt.dir`, and without an agent `checkpoints`.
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
        self._settings = settings_for(dir, settings)
        self.dir = self._settings.dir
        self.resumed: Resumed | None = None
        self._rank, world_size = link.identity()
        savers = None if ranks is None else tuple(sorted(set(ranks)))
        if savers is not None and not (savers and savers[0] >= 0 and savers[-1] < world_size):
            raise UsageError(f"ranks={list(savers)} must name some of the ranks 0 to {world_size - 1}")
        self._about = About(world_size=world_size, savers=savers, run=os.environ.get("SLURMFLASH_RUN_ID", ""))
        self._rng = rng
        self._seeding: dict[str, int] = {}  # of the generators, as the script had them before its first load or save
        self._checks_state = self._rank == self._about.ranks[0]  # at the next save, for what it lacks
        self._allow_pickle = allow_pickle
        session = self._session = Session(self._settings, self._rank, self._about)
        self._writer = Writer(session.link, self._settings, self._rank, self._about, session.mappings)
        self._hooks = StepHooks()
        self._loaded: tuple[MutableMapping[Any, Any], Collection[str], bool] | None = None  # for `rollback`
        self._start: Start | None = None
        self._hyperparameters = Hyperparameters()
        self._pid = os.getpid()
        if not session.link.managed:
            atexit.register(self._at_exit)

    @progress.phase("checkpoint")
    def load(
        self,
        state: MutableMapping[Any, Any],
        *,
        step: int | str | None = None,
        init_from: str | os.PathLike[str] | None = None,
        init_skip: Collection[str] = (),
        skip: Collection[str] = (),
        strict: bool = True,
        keep: Collection[str] = (),
    ) -> int | None:
        """Fills `state` in place from the newest whole snapshot. Returns its step, or None if there is none.

        If the state does not match, nothing is changed.

        Args:
            step: Reads this step or pin instead. Later steps stay valid, unlike with `rollback`.
            init_from: A commit, DCP, safetensors or `torch.save` checkpoint, used only while there is no snapshot.
            init_skip: Dotted keys not to take from there.
            skip: Dotted keys to leave as they are.
            strict: Whether keys that only the checkpoint has are an error.
            keep: Hyperparameters of the optimizers, such as `lr`, for which the script's new value wins.
        """
        skip, init_skip = ({keys} if isinstance(keys, str) else set(keys) for keys in (skip, init_skip))
        self._hyperparameters.note(state, {keep} if isinstance(keep, str) else keep)
        with self._loading():
            done = self._load(state, None if step is None else Rewind("read", target("step", step)), skip, strict)
            if done is None and init_from is not None:
                from slurmflash.ckpt.convert import initial  # most starts do without it

                path, retry_for = os.fspath(init_from), self._settings.retry_for
                with progress.phase("checkpoint", self._settings.timeout):
                    filled = initial.init_from(
                        state, path, skip | init_skip, strict=strict, retry_for=retry_for, pickled=self._allow_pickle
                    )
                self._tell("init", f"there is no checkpoint yet; took {', '.join(filled) or 'nothing'} from {path}")
            elif done is None and self._rank == 0:
                warn_if_run_folder(self.dir)
        self._loaded = (state, skip, strict)
        self._expect(state)
        return done

    @progress.phase("checkpoint")
    def rollback(self, state: MutableMapping[Any, Any] | None = None, *, to: int | str | None = None) -> int:
        """Goes back to the newest commit, and abandons all later steps for good. Returns the step.

        Every saver calls it at the same point. `state` defaults to that of `load`. `to` is a pin, or the
        latest step that will do.
        """
        if not self._session.saves:
            raise UsageError("only the ranks that save call rollback; the others call load after a barrier")
        if state is None and not self._loaded:
            raise UsageError("rollback needs the state, as load has not been called: rollback(state)")
        loaded, skip, strict = self._loaded or ({}, (), True)
        rewind = Rewind("rollback", target("to", to), self._session.step)
        with self._loading():
            step = self._load(loaded if state is None else state, rewind, skip, strict)
        assert step is not None
        return step

    @progress.phase("checkpoint")
    def peek(self, key: str, default: Any = None) -> Any:
        """One value of the snapshot that `load` would use, by its dotted key, or else `default`.

        After a save, it is like `load` in that every saver must call it.
        """
        self.wait_for_copy()
        try:
            with self._session.explained("peek"):
                if not (reader := self._session.reader(None)) or not (saved := Saved.root(reader).find(key)):
                    return default
                return Restore(reader, (), self._allow_pickle).value(saved)
        finally:
            self._session.done_reading("", 0)

    def save(
        self, step: int, state: Mapping[Any, Any], *, persist: bool = False, pin: str | None = None, loss: Any = None
    ) -> bool:
        """Copies `state` to shared memory. With `persist`, it is also committed to storage, in the background.

        Every saver calls it with the same steps, and with `{}` if it has nothing. A `pin` persists, and keeps
        the commit until a later one takes that name. Returns False if `ckpt.every` passed this call over.
        `loss` is a number or a tensor of one, for the run's loss curve and `ckpt.spike_factor`.
        """
        session = self._session
        if not session.saves:
            return False
        step = operator.index(step)
        if step < session.step:
            after = f" after step {session.step}" if session.serial else ""
            raise StateError(f"cannot save step {step}{after}: steps count up from 0")
        if pin is not None:
            check_pin(pin)
        with session.explained("save"):
            self.wait_for_copy()
            session.open()
            self.note_loss(step, loss)
            due, timed = session.pace.due()
        if not (due or persist or pin):
            session.pace.pass_over(state)
            session.step = step
            return False
        self._save(step, state, Wanted(bool(persist or pin), timed, pin or ""))
        return True

    def note_loss(self, step: int, loss: Any) -> None:
        """As `save(..., loss=loss)`, for code that has the loss in another place. The next save takes it along."""
        if loss is not None:
            self._writer.losses.add(step, loss)

    def wait_for_copy(self) -> None:
        """With `ckpt.overlap`, returns once the last save is in memory, as every optimizer step does.

        Call it before anything else changes parameters or optimizer state, such as a swap for averaged weights.
        """
        if self._writer.overlap:
            self._writer.overlap.finish()

    def wait(self) -> None:
        """Returns once every persist asked for has ended. Raises if the last one was not committed.

        If that one was given up after `ckpt.max_wait`, the newest save is committed in its place.
        """
        self.wait_for_copy()
        gave_up, self._writer.gave_up = self._writer.gave_up, False
        if failure := self._session.settle(flush=gave_up):
            raise CheckpointError(failure)

    def close(self) -> None:
        """Commits the last save too, if it is only in memory, and waits as `wait` does."""
        session = self._session
        if session.closed:
            return
        try:
            self.wait_for_copy()
            self._writer.end_overlap()
            if (state := session.pace.passed_over) is not None and session.pace.trained_on:
                self._tell("warning", f"step {session.step} is not saved: an optimizer has stepped since (ckpt.every)")
            elif state is not None:
                self._save(session.step, state, Wanted())
            if failure := session.settle(flush=True):
                raise CheckpointError(failure)
            if not session.has_saved:
                self._writer.give_back_slots()
            if not session.link.managed:
                session.link.anchor.call(messages.CloseSaver(), QUICK_S)
        finally:
            self._abandon()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, *_: object) -> None:
        if kind is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self._abandon()  # waiting would hold up the restart; the node persists what is whole

    def _abandon(self) -> None:
        self._writer.end_overlap()
        self._hooks.remove()
        self._loaded = self._start = None
        self._session.close()
        atexit.unregister(self._at_exit)

    def _at_exit(self) -> None:
        if os.getpid() == self._pid and not hasattr(sys, "last_value"):  # that marks an uncaught exception
            self.close()

    def _save(self, step: int, state: Mapping[Any, Any], wanted: Wanted) -> None:
        session = self._session
        with memory.uncollected(), progress.saving(step), session.explained("save"), session.saving(step) as serial:
            walk = Walk(state, self._about.world_size, self._allow_pickle, self._start)
            self._hooks.remove()
            self._session.pace.forget()
            random = generators.capture() | {"seeding": self._seeded()} if self._rng else None
            beside = {"generators": random, **self._hyperparameters.recorded}
            parks = self._writer.save(self._session.open(), serial, step, walk, beside, wanted)
        checks, self._checks_state = self._checks_state, False
        if checks and session.alone and (lacking := missing(state, walk)):
            self._tell("warning", f"the saved state lacks {'; '.join(lacking)}. A resume will not restore that")
        if parks:
            park(step)

    def _seeded(self) -> dict[str, int]:
        if self._rng and not self._seeding:
            self._seeding = generators.seeding()
        return self._seeding

    def _loading(self) -> contextlib.AbstractContextManager[None]:
        self._seeded()
        return self._session.loading()

    @memory.uncollected()
    def _load(
        self, state: MutableMapping[Any, Any], rewind: Rewind | None, skip: Collection[str], strict: bool
    ) -> int | None:
        if not isinstance(state, MutableMapping):
            raise StateError(f'the state must be a dict such as {{"model": model}}, not a {type(state).__name__}')
        self.wait_for_copy()
        self._writer.losses.take()  # they are of steps that the load abandons
        began, origin = time.monotonic(), ""
        start = self._start if self._start and self._start.state is state else Start(state, skip)
        self._start = self._start if self._session.has_saved else start
        try:
            if not (reader := self._session.reader(rewind)):
                return None
            Restore(reader, skip, self._allow_pickle, strict=strict).into(state, Saved.root(reader), start)
            if self._rng:
                self._restore_generators(reader)
            saved = reader.index_of(reader.source.about.ranks[0] if reader.rank is None else reader.rank)
            if overridden := self._hyperparameters.settle(state, saved):
                self._tell("warning", overridden)
            self.resumed = Resumed.by(reader)
            self._skip_batches(state, self.resumed.skip)
            origin = self.resumed.source
            # The workers before the fault have looked, and it would slow the restart.
            self._checks_state &= os.environ.get("SLURMFLASH_CAUSE") not in ("failure", "lost")
            return self.resumed.step
        finally:
            self._session.done_reading(origin, time.monotonic() - began)

    def _skip_batches(self, state: Mapping[Any, Any], count: int) -> None:
        if not count:
            return
        kind = getattr(sys.modules.get("slurmflash.data.sampler"), "ElasticSampler", None)
        samplers = {id(sampler): sampler for _, sampler in find(state, kind)} if kind else {}
        for sampler in [*samplers.values()] * count:
            sampler.advance()
        if not samplers:
            self._tell("warning", f"the state has no ElasticSampler: the script must skip ckpt.resumed.skip={count}")

    def _tell(self, kind: str, text: str) -> None:
        if self._rank == self._about.ranks[0]:
            self._session.tell(text, kind)

    def _restore_generators(self, reader: SourceReader) -> None:
        source = reader.source
        ranks = source.about.ranks if reader.rank is None else [reader.rank]
        saved = [state for rank in ranks if (state := reader.index_of(rank).get("generators"))]
        if saved and reader.rank is None:
            generators.reseed(saved, self._seeded(), source.id.step, self._rank)
        elif saved:
            generators.restore(saved[0])

    def _expect(self, state: Mapping[Any, Any]) -> None:
        """Readies slots for the first save."""

        def ready() -> None:
            # `save` reports a fault, if it is given this state at all. A lazy module raises RuntimeError until it runs.
            with contextlib.suppress(StateError, RuntimeError):
                if opened := self._session.opened:
                    self._writer.expect(opened, Walk(state, self._about.world_size, self._allow_pickle))

        if self._session.opened:
            self._hooks.when_complete(state, ready)
