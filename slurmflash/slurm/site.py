"""How a site's slurm.conf limits the job steps that one job can run side by side. Pure."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

_PORTS_PER_SRUN = 4
_SHARE_OF_PORTS = 0.75  # the rest is for the standby monitors, the user's own steps and other jobs on the host
_VNIS = ("job_vni", "single_node_vni")  # a one-node step gets the job's virtual network only with both


@dataclass(frozen=True, kw_only=True)
class StepLayout:
    nodes_per_step: int = 1
    reason: str = ""  # for more than one
    network: tuple[str, ...] = ()  # for srun's --network


def parse_config(shown: str) -> dict[str, str]:
    """From `scontrol show config`."""
    return dict(re.findall(r"^(\w+)\s*= *(.*?) *$", shown, re.MULTILINE))


def step_layout(config: Mapping[str, str], nodes: int, network: str) -> StepLayout:
    """A step for each node where the site allows that. `network` is the job's own --network."""
    asked = tuple(filter(None, network.split(",")))
    if "slingshot" in config.get("SwitchType", "") and nodes > 1 and "no_vni" not in asked:
        parameters = dict(word.partition("=")[::2] for word in config.get("SwitchParameters", "").lower().split(","))
        if missing := [name for name in _VNIS if parameters.get(name, "none") == "none"]:
            reason = f"separate steps would share no Slingshot network (SwitchParameters lacks {' and '.join(missing)})"
            return StepLayout(nodes_per_step=nodes, reason=reason, network=asked)
        asked += tuple(name for name in _VNIS if parameters[name] == "user" and name not in asked)
    ports = re.fullmatch(r"([1-9]\d*)-(\d+)", config.get("SrunPortRange", ""))
    most = max(1, int((int(ports[2]) - int(ports[1]) + 1) * _SHARE_OF_PORTS) // _PORTS_PER_SRUN) if ports else nodes
    if ports and nodes > most:
        reason = f"SrunPortRange={ports[0]} has too few ports for {nodes} sruns"
        return StepLayout(nodes_per_step=math.ceil(nodes / most), reason=reason, network=asked)
    return StepLayout(network=asked)
