"""Keeps a job's settings in its run, so that a file that is edited meanwhile cannot split the job's nodes.

A launcher hands its settings to all its agents. This is for agents that start one by one, on bare metal or under the
user's own srun: one that joins a live job takes from here what its own files now say differently.
"""

import contextlib
import copy
import functools
import json
import re
import time
from collections.abc import Callable, Collection
from typing import Any

import msgspec

from slurmflash.agent.job import Job
from slurmflash.config.files import flatten
from slurmflash.config.references import has_reference, masked
from slurmflash.config.schema import Config
from slurmflash.config.values import KEYS
from slurmflash.errors import DamagedError
from slurmflash.rendezvous.control import some_heartbeats
from slurmflash.rendezvous.driver import newest_state
from slurmflash.rendezvous.records import Launch, Phase, State
from slurmflash.store import Store, open_store
from slurmflash.store.records import Record, decode, printable

# These often hold tokens, so they are not stored.
_PRIVATE = ("worker.env", "worker.resume_args", "slurm.srun_args", "slurm.wrapper", "hook.command", "hook.on_commit")
_OF_ONE_NODE = re.compile(r"agent\.|worker\.(per_node|bind_numa|accelerate_config)|.*(_dir|_file)$|(run|log|metrics)\.")


class KeptSettings(Record, frozen=True, kw_only=True):
    settings: dict[str, Any]  # by dotted key
    typed: tuple[str, ...]  # the keys on the command line, which is each host's own


def settle(job: Job, typed: Collection[str], warn: Callable[[str], None], *, first: bool) -> Config:
    """The settings to run with. If the job has yet to begin, they are its own, and its `first` node stores them."""
    store = open_store(job.config.run.dir)
    own = {name: masked(value) for name, value in flatten(msgspec.to_builtins(job.config)) if name not in _PRIVATE}
    state = None if job.supervised else newest_state(store)
    if state and state.launch.id == job.launch.id and state.phase is not Phase.CLOSED:
        try:
            kept = _read(store, job.launch)
        except DamagedError:
            return job.config  # an earlier release began the job
        changed = {
            name: value
            for name, value in kept.settings.items()
            if own.get(name, value) != value and name not in (*typed, *kept.typed)
            if not (_OF_ONE_NODE.match(name) or has_reference(value))
        }
        if not changed or _lives(store, state):
            return _with(job.config, changed, warn)
    if first:
        record = KeptSettings(settings=own, typed=tuple(name for name in typed if name in KEYS))
        store.put(
            _key(job.launch), printable(json.dumps(msgspec.to_builtins(record), indent=1, ensure_ascii=False)).encode()
        )
    return job.config


def newest(store: Store) -> dict[str, Any]:
    """The settings of the run's latest job, by dotted key, where they were kept."""
    with contextlib.suppress(DamagedError):
        if state := newest_state(store):
            return _read(store, state.launch).settings
    return {}


def _key(launch: Launch) -> str:
    return f"settings/{re.sub(r'[^A-Za-z0-9.-]', '_', launch.id)[:200]}.json"


def _read(store: Store, launch: Launch) -> KeptSettings:
    return decode(KeptSettings, store.get(_key(launch)), store.url(_key(launch)))


def _with(config: Config, changed: dict[str, Any], warn: Callable[[str], None]) -> Config:
    config = copy.deepcopy(config)
    for name, value in changed.items():
        *sections, field = name.split(".")
        section = functools.reduce(getattr, sections, config)
        warn(f"keeping {name}={value}, with which the job began; the new value holds from its next start")
        setattr(section, field, value)
    return config


def _lives(store: Store, state: State) -> bool:
    deadline, first = time.monotonic() + state.policy.dead_after, None
    while time.monotonic() < deadline:
        beats = some_heartbeats(store, state)
        if beats != (first := first or beats):
            return True
        time.sleep(state.policy.tick / 2)
    return False
