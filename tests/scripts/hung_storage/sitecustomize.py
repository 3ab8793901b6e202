"""On PYTHONPATH, this makes every call to the checkpoint folder hang while the file HANG_WHILE exists."""

import os
import time


def _hanging(real):
    def call(*paths, **options):
        while paths and "/checkpoints" in str(paths[0]) and os.path.exists(os.environ["HANG_WHILE"]):
            time.sleep(0.1)
        return real(*paths, **options)

    return call


for _name in ("open", "scandir", "mkdir", "replace"):
    setattr(os, _name, _hanging(getattr(os, _name)))
