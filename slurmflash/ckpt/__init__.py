"""From a worker's state to a snapshot, and back."""

from slurmflash.proc.torch_version import require_torch

require_torch()  # under torchrun or plain python, no agent has checked it
