"""An agent that a launcher has started: `python -m slurmflash.agent NAME`, or without a name as a job step."""

import os
import sys

from slurmflash.agent.guard import fork_agent
from slurmflash.slurm import announce_start


def main() -> None:
    in_step = len(sys.argv) == 1
    name = os.environ.get("SLURMD_NODENAME", os.uname().nodename) if in_step else sys.argv[1]
    if in_step:
        announce_start()
    restarted = in_step and fork_agent(name)

    from slurmflash.agent import container
    from slurmflash.agent.job import VARIABLE, Job
    from slurmflash.agent.main import serve
    from slurmflash.errors import Status, UsageError

    try:
        if VARIABLE not in os.environ:
            raise UsageError(
                f"{VARIABLE} did not reach the agent; slurm.wrapper and slurm.srun_args must pass the environment on"
            )
        job = Job.from_environment()
        if in_step:
            container.enter_folder(job)
        if in_step and not restarted:  # later, storage that is away is no mistake of the user's
            container.check_access(job)
    except UsageError as error:
        print(f"slurmflash: error on {name}: {error}", file=sys.stderr)
        sys.exit(Status.USAGE)
    serve(job, name)


main()
