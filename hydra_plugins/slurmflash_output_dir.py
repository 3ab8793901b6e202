"""Gives a Hydra script one output folder for a whole run. Hydra imports this by itself.

Hydra names the folder by `${now:...}`, which would differ at each restart, and even between ranks. In a worker, that
is the time when the run was created. Without an agent, nothing changes.
"""

import os
from datetime import datetime, tzinfo
from typing import Self

from hydra.core import utils


class _RunCreated(datetime):
    @classmethod
    def now(cls, tz: tzinfo | None = None) -> Self:
        created = os.environ.get("SLURMFLASH_RUN_CREATED")
        return cls.fromtimestamp(float(created), tz) if created else super().now(tz)


utils.datetime = _RunCreated  # type: ignore[attr-defined]
