"""Prints, for each commit, the hash that examples/train_gpt.py gives of its weights. Stock torch reads it."""

import hashlib
import sys
import tempfile

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from examples.train_gpt import GPT

for commit in sys.argv[1:]:
    with tempfile.NamedTemporaryFile() as file:
        dcp_to_torch_save(commit, file.name)
        state = torch.load(file.name, weights_only=False)
    model = GPT(context=64, width=64, layers=2, dropout=0)
    model.load_state_dict(state["model"])
    weights = torch.cat([parameter.detach().flatten() for parameter in model.parameters()])
    print(hashlib.sha256(weights.numpy()).hexdigest()[:16])
