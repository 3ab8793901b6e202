"""Runs a script with a pause after each save, so that a test has time for its faults: paced.py SECONDS SCRIPT..."""

import runpy
import sys
import time

from slurmflash import Checkpointer

pause, *sys.argv = sys.argv[1:]
real_save = Checkpointer.save


def save(*arguments, **options):
    real_save(*arguments, **options)
    time.sleep(float(pause))


Checkpointer.save = save
runpy.run_path(sys.argv[0], run_name="__main__")
