"""An agent that a supervisor has started: `python -m slurmflash.agent [--guarded] NAME`."""

import sys

from slurmflash.agent.guard import fork_agent


def main() -> None:
    name = sys.argv[-1]
    if "--guarded" in sys.argv[1:-1]:
        fork_agent(name)

    from slurmflash.agent.job import VARIABLE, Job
    from slurmflash.agent.main import serve
    from slurmflash.errors import Status

    try:
        job = Job.from_environment()
    except KeyError:
        why = f"{VARIABLE} did not reach the agent; slurm.wrapper and slurm.srun_args must pass the environment on"
        print(f"slurmflash: error on {name}: {why}", file=sys.stderr)
        sys.exit(Status.USAGE)
    serve(job, name)


main()
