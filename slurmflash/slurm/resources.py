"""What a job was given on each of its nodes. Pure: it only reads Slurm's output and variables."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from slurmflash.slurm.allocation import Allocation, expand_hosts

_NODES = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* Mem=(\d+) GRES\w*=(\S*)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::([^:(,]+))?:(\d+)(?=\(|,|$)")  # gpu:2(IDX:0-1), or gpu:a100:2(IDX:0,3)
# 22.05 writes gres:gpu:2, and 24.11 gres/gpu:2 or gres/gpu=2. A type may precede the number, which may be missing.
_REQUEST = re.compile(
    r"^\s+TresPer(Job|Node|Task)=(?:\S*,)?(?:gres[:/])?gpu(?:[:=][^,\s]*?)??(?:[:=](\d+))?(?=,|$)", re.MULTILINE
)


@dataclass(frozen=True, kw_only=True)
class NodeResources:
    cpus: int
    gpus: int = 0
    gpu_type: str = ""
    memory_mib: int = 0  # 0 where Slurm does not hand out memory


@dataclass(frozen=True, kw_only=True)
class Resources:
    nodes: Mapping[str, NodeResources]  # in Slurm's order
    gpus_asked: int = 0  # in all; with --exclusive, a job may get more
    other_gres: tuple[str, ...] = ()  # what it asked for on each node beside GPUs, such as nic:4

    @classmethod
    def parse(cls, allocation: Allocation, shown: str) -> "Resources":
        """From `scontrol --details show job`. A node that it does not list has gone down, and is left out."""
        cpus, found = dict(zip(allocation.nodes, allocation.cpus, strict=False)), {}
        for hosts, memory, gres in _NODES.findall(shown):
            gpus = _GPUS.findall(gres)
            types, count = "/".join(kind for kind, _ in gpus if kind), sum(int(count) for _, count in gpus)
            for name in cpus.keys() & expand_hosts(hosts):
                found[name] = NodeResources(cpus=cpus[name], gpus=count, gpu_type=types, memory_mib=int(memory))
        tasks = re.search(r"\sNumTasks=(\d+)", shown)
        times = {"Job": 1, "Node": len(cpus), "Task": int(tasks[1]) if tasks else 1}
        asked = max((int(count or 1) * times[per] for per, count in _REQUEST.findall(shown)), default=0)
        per_node = re.search(r"^\s+TresPerNode=(\S+)", shown, re.MULTILINE)
        requests = [
            re.sub("^gres[:/]", "", word).replace("=", ":") for word in (per_node[1].split(",") if per_node else ())
        ]
        return cls(
            nodes={name: found[name] for name in cpus if name in found},
            gpus_asked=asked,
            other_gres=tuple(word for word in requests if word.partition(":")[0] != "gpu"),
        )

    @classmethod
    def estimate(cls, allocation: Allocation, env: Mapping[str, str]) -> "Resources":
        """From the environment, which tells only of this node's GPUs."""
        gpus = int(env.get("SLURM_GPUS_ON_NODE", 0))
        nodes = zip(allocation.nodes, allocation.cpus, strict=False)
        return cls(nodes={name: NodeResources(cpus=cpus, gpus=gpus) for name, cpus in nodes})
