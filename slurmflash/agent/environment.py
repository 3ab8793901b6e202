"""What workers find in their environment: all of torchrun's, with torch's meanings, and a little more."""

import json
import os
import socket
import sys
from collections.abc import Mapping

import msgspec

from slurmflash.agent.identity import RunIdentity
from slurmflash.agent.job import Job
from slurmflash.config.schema import Config
from slurmflash.devices.allocation import count_gpus
from slurmflash.errors import Status, UsageError
from slurmflash.net import address
from slurmflash.proc.torch_version import require_torch
from slurmflash.rendezvous.records import Member, State
from slurmflash.snapshot.format.model import Peer, World


def count_workers(config: Config, env: Mapping[str, str]) -> int:
    """For an agent with this environment."""
    return config.worker.per_node or count_gpus({**env, **config.worker.env}) or 1


def common(job: Job, me: Member) -> dict[str, str]:
    """What is the same in every attempt, and so is in place when the warm parent imports torch."""
    env = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "HYDRA_FULL_ERROR": "1"}
    env |= flight_recorder({**os.environ, **job.config.worker.env})
    if me.workers > 1 or job.config.nodes.local > 1:
        env["OMP_NUM_THREADS"] = "1"
    interface = address.interfaces().get(me.address, "lo")
    if me.address != address.resolve(socket.gethostname()):  # which is what gloo would use
        env["GLOO_SOCKET_IFNAME"] = interface
    # Scripts read these. A job step is started without them, as they would be requests to srun.
    for asked, given in (("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"), ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE")):
        if given in os.environ:
            env[asked] = os.environ[given]
    env |= os.environ
    if job.command.kind == "program" and sys.prefix != "/usr":  # so that `python` in a shell script means ours
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), env.get("PATH", os.defpath)])
    if job.config.agent.interface or job.config.agent.address:
        env |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    return env | job.config.worker.env


def flight_recorder(env: Mapping[str, str]) -> dict[str, str]:
    """Turns it on, as older torch does not. 2.7 knows only the old variable, of which later releases warn."""
    old, new = "TORCH_NCCL_TRACE_BUFFER_SIZE", "TORCH_FR_BUFFER_SIZE"
    if old in env or new in env:
        return {}
    try:
        return {old if require_torch(env.get("PYTHONPATH", "")) < (2, 8) else new: "2000"}
    except UsageError:  # a program may bring its own
        return {new: "2000"}


def ranks_of(state: State) -> dict[Member, range]:
    if state.placement:
        total, nodes = len(state.placement), len(state.members)
        return {member: range(group_rank, total, nodes) for group_rank, member in enumerate(state.members)}
    ranks, first = {}, 0
    for member in state.members:
        ranks[member] = range(first, first := first + member.workers)
    return ranks


def checkpoint_world(state: State) -> World:
    """Who is in a generation, in the checkpoint server's terms."""
    ranks = ranks_of(state) if state.training else {}
    nodes = tuple(
        Peer(
            name=member.name,
            address=member.address,
            port=member.port,
            fast=member.fast,
            incarnation=member.incarnation,
            ranks=tuple(ranks.get(member, ())),
            switches=member.switches,
        )
        for member in (*state.members, *state.spares)
    )
    finished = state.outcome is not None and state.outcome.status == Status.FINISHED
    return World(
        generation=state.generation,
        nodes=nodes,
        attempt=state.attempt,
        finished=finished,
        checkpoints=state.checkpoints,
    )


def for_workers(job: Job, state: State, me: Member, run: RunIdentity, server_socket: str) -> list[dict[str, str]]:
    ranks = ranks_of(state)
    world_size = sum(map(len, ranks.values()))
    shared = {
        "GROUP_RANK": state.members.index(me),
        "NODE_RANK": state.members.index(me),  # as the `composer` launcher sets it
        "GROUP_WORLD_SIZE": len(state.members),
        "LOCAL_WORLD_SIZE": len(ranks[me]),
        "WORLD_SIZE": world_size,
        "ROLE_WORLD_SIZE": world_size,
        "ROLE_NAME": "default",
        "MASTER_ADDR": state.members[0].address,
        "MASTER_PORT": state.master_port,
        "TORCHELASTIC_RUN_ID": run.id,
        "TORCHELASTIC_RESTART_COUNT": state.restarts,
        "TORCHELASTIC_MAX_RESTARTS": job.policy.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": hosts_store(job),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        "SLURMFLASH_RUN_DIR": job.config.run.dir,
        "SLURMFLASH_RUN_ID": run.id,
        "SLURMFLASH_RUN_CREATED": run.created,
        "SLURMFLASH_ATTEMPT": state.attempt,
        "SLURMFLASH_NODE": me.name,
        "SLURMFLASH_GENERATION": state.generation,
        "SLURMFLASH_CAUSE": "update" if state.update else state.cause.kind,  # new code may follow a fault too
        "SLURMFLASH_SOCKET": server_socket,
        "SLURMFLASH_CKPT": msgspec.json.encode(job.config.ckpt).decode(),
    }
    return [
        {name: str(value) for name, value in (shared | {"RANK": rank, "ROLE_RANK": rank, "LOCAL_RANK": local}).items()}
        | _of_role(state, rank)
        for local, rank in enumerate(ranks[me])
    ]


def _of_role(state: State, rank: int) -> dict[str, str]:
    """In a job with roles: the process's own, and the addresses of all that listen."""
    if not (plan := state.policy.roles):
        return {}
    own, cluster = state.placement[rank], dict[str, list[str]]()
    for process in state.placement:
        if process.port:
            where = f"{state.members[process.group_rank].address}:{process.port}"
            cluster.setdefault(process.role.name, []).append(where)
    return {
        plan.variable: json.dumps({"cluster": cluster, "task": {"type": own.role.name, "index": own.index}}),
        "ROLE_NAME": own.role.name,
        "ROLE_RANK": str(own.index),
        "ROLE_WORLD_SIZE": str(own.role.count),
    }


def hosts_store(job: Job) -> bool:
    """Whether node 0 runs torch's key-value store beside its workers. Otherwise rank 0 does."""
    return job.config.worker.warm and job.command.kind != "program"
