"""Runs the schedules of many seeds on all cores."""

import importlib
import multiprocessing
import os
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

_PER_PROCESS = 100  # fewer seeds do not pay for its start


def count_fired(simulation, seeds):
    """How often each fault fired. `simulation` is a module with `run(seed)`, which raises if a rule is broken."""
    work = partial(_fired, simulation.__name__)
    if (processes := min(len(os.sched_getaffinity(0)), len(seeds) // _PER_PROCESS)) < 2:
        return sum(map(work, seeds), Counter())
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return sum(pool.map(work, seeds, chunksize=20), Counter())


def _fired(name, seed):
    try:
        result = importlib.import_module(name).run(seed)
    except Exception as error:
        error.add_note(f"the whole history: cd tests && python -m {name} {seed}")
        raise
    return (result[1] if isinstance(result, tuple) else result).fired
