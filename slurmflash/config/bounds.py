"""Settles `nodes.min` and `nodes.max`, whose defaults depend on the nodes at hand."""

from slurmflash.config.schema import Nodes
from slurmflash.errors import UsageError


def bounds(nodes: Nodes, available: int | None) -> tuple[int, int]:
    """`available` is the size of the allocation or `nodes.local`; None on bare metal."""
    if nodes.min and nodes.max and nodes.min > nodes.max:
        raise UsageError(f"nodes.min ({nodes.min}) is above nodes.max ({nodes.max})")
    if available is None:
        most = nodes.max or nodes.min or 1
    else:
        if nodes.spares >= available:
            raise UsageError(f"nodes.spares ({nodes.spares}) leaves none of the {available} nodes to train")
        most = nodes.max or available - nodes.spares
        least = nodes.min or nodes.max or 0
        if least > min(available, most):
            key = "nodes.min" if nodes.min else "nodes.min, which defaults to nodes.max,"
            less = f" less {nodes.spares} spare" if least <= available else ""
            raise UsageError(f"{key} is {least}, but the job has {available} nodes{less}")
    usable = most - most % nodes.unit
    if usable < (nodes.min or 1):
        raise UsageError(
            f"no multiple of nodes.unit ({nodes.unit}) lies between "
            f"nodes.min ({nodes.min or most}) and nodes.max ({most})"
        )
    return nodes.min or usable, usable
