"""A rank's global random generators: Python's, numpy's, torch's and those of its accelerator."""

import base64
import hashlib
import random
from array import array
from typing import Any

import numpy as np
import torch


def capture() -> dict[str, Any]:
    version, words, gauss = random.getstate()
    state: dict[str, Any] = {
        "seed": torch.initial_seed(),
        "python": [version, _text(array("I", words).tobytes()), gauss],
        "torch": _text(torch.get_rng_state().numpy().tobytes()),
    }
    legacy: Any = np.random.get_state(legacy=False)
    if legacy["bit_generator"] == "MT19937":
        inner = legacy["state"]
        state["numpy"] = [_text(inner["key"].tobytes()), inner["pos"], legacy["has_gauss"], legacy["gauss"]]
    if device := _device_module():
        state["device"] = _text(device.get_rng_state().numpy().tobytes())
    return state


def restore(state: dict[str, Any]) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(array("I", base64.b64decode(words))), gauss))
    torch.set_rng_state(_tensor(state["torch"]))
    if "numpy" in state:
        key, position, has_gauss, gauss = state["numpy"]
        np.random.set_state(("MT19937", np.frombuffer(base64.b64decode(key), np.uint32), position, has_gauss, gauss))
    if "device" in state and (device := _device_module()):
        device.set_rng_state(_tensor(state["device"]))


def reseed(saved: dict[str, Any], step: int, rank: int) -> None:
    """For a rank that has no saved generators: reproducible, and different on each rank."""
    seed = int.from_bytes(hashlib.sha256(f"{saved['seed']} {step} {rank}".encode()).digest()[:8]) >> 1
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _device_module() -> Any:
    """Only if the script has used the device, because asking for its generator would initialise it."""
    module = torch.get_device_module()
    in_use = module is not torch.cpu and getattr(module, "is_initialized", lambda: True)()
    return module if in_use else None


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
