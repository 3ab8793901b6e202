"""On PYTHONPATH, this sets every process's wall clock off by $CLOCK_SKEW_S."""

import os
import time

_time = time.time
time.time = lambda: _time() + float(os.environ["CLOCK_SKEW_S"])
