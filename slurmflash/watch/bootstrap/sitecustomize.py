"""First on the PYTHONPATH of a worker that is a program, so that the Python which it starts is watched too.

That may be any Python, with or without slurmflash. The `sitecustomize` that this one hides still runs.
"""

import importlib.util
import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.version_info >= (3, 11) and importlib.util.find_spec("slurmflash"):
    from slurmflash.watch.worker import attach_with_torch

    attach_with_torch()

_ours = sys.modules.pop("sitecustomize")
if importlib.util.find_spec("sitecustomize"):
    importlib.import_module("sitecustomize")
else:
    sys.modules["sitecustomize"] = _ours
