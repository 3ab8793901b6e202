"""On PYTHONPATH, this makes every process's writes of checkpoint data slow."""

import os
import time

_replace = os.replace


def _slow_replace(source, target, **options):
    if str(target).endswith(".json") and "/rank-" in str(target):
        time.sleep(float(os.environ["SLOW_STORAGE_S"]))
    _replace(source, target, **options)


os.replace = _slow_replace
