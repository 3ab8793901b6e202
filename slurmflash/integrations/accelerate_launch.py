"""`worker.accelerate_config`: the variables that `accelerate launch` would give its processes.

Accelerate's own code works them out, in a process of its own, because it loads torch and agents must not.
"""

import json
import os
import re
import subprocess

from slurmflash.bundled import module_command
from slurmflash.errors import UsageError
from slurmflash.proc.exits import describe_exit

_TIMEOUT_S = 300
_THE_AGENTS = re.compile(r"MASTER_\w+|OMP_NUM_THREADS|KMP_\w+|PYTHONPATH")


def variables(file: str) -> dict[str, str]:
    what = f"worker.accelerate_config={file}"
    if not os.path.isfile(file):
        raise UsageError(f"{what} is not a file")
    try:
        command = [*module_command(__name__), file]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_TIMEOUT_S)
    except subprocess.TimeoutExpired:
        raise UsageError(f"{what}: Accelerate has not read it within {_TIMEOUT_S} s") from None
    if done.returncode < 0:
        raise UsageError(f"{what}: the process that reads it with Accelerate was {describe_exit(done.returncode)}")
    if done.returncode:
        raise UsageError(f"{what}: {done.stderr.strip().rpartition(os.linesep)[2] or 'Accelerate crashed on it'}")
    return dict(json.loads(done.stdout.splitlines()[-1]))


def _translate(file: str) -> dict[str, str]:
    from accelerate.commands import launch
    from accelerate.utils import launch as prepare

    # As a further machine, for which Accelerate opens no port. The world is the agents' business.
    world = [
        "--num_machines=2",
        "--num_processes=2",
        "--machine_rank=1",
        "--main_process_ip=-",
        "--main_process_port=1",
    ]
    parsed = launch.launch_command_parser().parse_args([f"--config_file={file}", *world, "script"])
    args, config, precision_given = launch._validate_launch_command(parsed)
    if args.tpu or config.compute_environment.value != "LOCAL_MACHINE":
        raise SystemExit("slurmflash supports neither TPUs nor SageMaker")
    if args.gpu_ids not in ("all", "[all]", None):
        raise SystemExit("gpu_ids is not supported; set CUDA_VISIBLE_DEVICES for the job instead")
    if args.use_deepspeed:
        fields = [*config.deepspeed_config, *(["mixed_precision"] if precision_given else [])]
        args.deepspeed_fields_from_accelerate_config, args.deepspeed_multinode_launcher = ",".join(fields), "standard"
        _, env = prepare.prepare_deepspeed_cmd_env(args)
    elif args.use_fsdp or args.use_megatron_lm or args.multi_gpu:
        env = prepare.prepare_multi_gpu_env(args)
    else:
        args.mpirun_hostfile = None
        _, env = prepare.prepare_simple_launcher_cmd_env(args)
    return {k: v for k, v in env.items() if os.environ.get(k) != v and not _THE_AGENTS.fullmatch(k)}


if __name__ == "__main__":
    import sys

    print(json.dumps(_translate(sys.argv[1])))
