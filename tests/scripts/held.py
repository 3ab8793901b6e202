"""Runs a framework's example, but in the first attempt goes no further than a step's save: held.py STEP SCRIPT ..."""

import os
import runpy
import signal
import sys

from slurmflash.ckpt.native import NativeCheckpointer

_, last, *sys.argv = sys.argv
write = NativeCheckpointer.write


def write_and_stay(self, step, *args, **options):
    write(self, step, *args, **options)
    while step == int(last) and os.environ["SLURMFLASH_ATTEMPT"] == "0":
        signal.pause()


NativeCheckpointer.write = write_and_stay
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
