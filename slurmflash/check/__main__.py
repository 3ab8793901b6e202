"""`python -m slurmflash.check` is `python -m slurmflash check`."""

import runpy
import sys

sys.argv.insert(1, "check")
runpy.run_module("slurmflash", run_name="__main__")
