"""An agent that a supervisor has started: `python -m slurmflash.agent NAME`."""

import sys

from slurmflash.agent.job import Job
from slurmflash.agent.main import serve

serve(Job.from_environment(), sys.argv[1])
