"""On PYTHONPATH, this makes every process's writes of checkpoint data slow, or those below SLOW_STORAGE_IN."""

import os
import time

_replace = os.replace


def _slow_replace(source, target, **options):
    path = str(target)
    if path.endswith(".json") and "/rank-" in path and os.environ.get("SLOW_STORAGE_IN", "") in path:
        time.sleep(float(os.environ["SLOW_STORAGE_S"]))
    _replace(source, target, **options)


os.replace = _slow_replace
