"""Flash checkpoints for Megatron-Core, and for Megatron-LM's `pretrain`. docs/megatron.md is the manual."""

from slurmflash.integrations.megatron.checkpointer import MegatronCheckpointer
from slurmflash.integrations.megatron.pretrain import enable

__all__ = ["MegatronCheckpointer", "enable"]
