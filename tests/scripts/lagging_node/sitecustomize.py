"""On PYTHONPATH, this holds up the write of the file LAGGING_FILE for as long as LAGGING_WHILE exists."""

import os
import time

_replace = os.replace


def _lagging_replace(source, target, **options):
    while os.path.basename(target) == os.environ["LAGGING_FILE"] and os.path.exists(os.environ["LAGGING_WHILE"]):
        time.sleep(0.05)
    _replace(source, target, **options)


os.replace = _lagging_replace
