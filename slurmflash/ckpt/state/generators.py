"""A rank's global random generators: Python's, numpy's, torch's and those of the accelerators that it uses.

At another world size, each generator is treated on its own. The script's seeding before `load` says which ranks share
a stream, as those of a tensor-parallel group must. So a snapshot records a fingerprint of that seeding.
"""

import base64
import hashlib
import random
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

State = dict[str, Any]
_KINDS = ("python", "numpy", "torch", "device")


def capture() -> State:
    version, words, gauss = random.getstate()
    state: State = {
        "seed": torch.initial_seed(),
        "python": [version, _text(array("I", words).tobytes()), gauss],
        "torch": _text(torch.get_rng_state().numpy().tobytes()),
    }
    legacy: Any = np.random.get_state(legacy=False)
    if legacy["bit_generator"] == "MT19937":
        inner = legacy["state"]
        state["numpy"] = [_text(inner["key"].tobytes()), inner["pos"], legacy["has_gauss"], legacy["gauss"]]
    if used := _used_devices():
        module = torch.get_device_module()
        state["devices"] = [[index, _text(module.get_rng_state(index).numpy().tobytes())] for index in used]
        state["device"], state["current"] = state["devices"][0][1], _current_device()
    return state


def restore(state: State) -> None:
    if "python" in state:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(array("I", base64.b64decode(words))), gauss))
    if "torch" in state:
        torch.set_rng_state(_tensor(state["torch"]))
    if "numpy" in state:
        key, position, has_gauss, gauss = state["numpy"]
        np.random.set_state(("MT19937", np.frombuffer(base64.b64decode(key), np.uint32), position, has_gauss, gauss))
    if "device" in state and (module := torch.get_device_module()) is not torch.cpu:
        saved, used = dict(state.get("devices") or [(None, state["device"])]), _used_devices()
        if used and not (saved.keys() >= set(used) and state.get("current") == _current_device()):
            saved = dict(zip(used, saved.values(), strict=False))  # the rank has moved to other devices
        for index, text in saved.items():  # this creates no context, and waits if the device is not initialised yet
            if index is not None and index < module.device_count():
                module.set_rng_state(_tensor(text), index)


def seeding() -> dict[str, int]:
    """A fingerprint of each generator as it is now. The device's is torch's until the script has used it."""
    state = capture()
    return {kind: _hash(state.get(kind, state["torch"])) for kind in _KINDS}


def reseed(savers: Sequence[State], own: dict[str, int], step: int, rank: int) -> None:
    """For a rank that saved no generators. `own` is its `seeding` from before the load."""
    for kind in _KINDS:
        streams = [_hash(state.get(kind, state["torch"])) for state in savers]
        seedings = [state.get("seeding", {}).get(kind, state["seed"]) for state in savers]
        if (sharing := _sharing(streams)) != _sharing(seedings):  # they were seeded, or drew apart, after the load
            _seed(kind, _hash((streams[0], step, _extended(sharing, rank))))
        elif own[kind] in seedings and kind in (alike := savers[seedings.index(own[kind])]):
            _seed(kind, _hash((alike[kind], step)))  # for the devices that are not in use yet
            restore({kind: alike[kind]})
        else:
            _seed(kind, _hash((streams[0], step, own[kind])))


def _sharing(values: list[int]) -> list[int]:
    """For each position, the first that has the same value."""
    first: dict[int, int] = {}
    return [first.setdefault(value, position) for position, value in enumerate(values)]


def _extended(sharing: list[int], rank: int) -> tuple[int, int]:
    """The stream of any rank. A pattern such as 0 1 0 1 repeats, and one such as 0 0 2 2 goes on with new streams."""
    count = len(sharing)
    if any(sharing == sharing[:period] * (count // period) for period in range(1, count) if not count % period):
        return 0, sharing[rank % count]
    return rank // count, sharing[rank % count]


def _seed(kind: str, seed: int) -> None:
    if kind == "python":
        random.seed(seed)
    elif kind == "numpy":
        np.random.seed(seed % 2**32)
    elif kind == "torch":
        torch.default_generator.manual_seed(seed)
    elif (module := torch.get_device_module()) is not torch.cpu:
        getattr(module, "manual_seed_all", module.manual_seed)(seed)


def _used_devices() -> list[int]:
    """The current one first. A script that has not called `set_device` may never have touched that one."""
    module = torch.get_device_module()
    if module is torch.cpu or not getattr(module, "is_initialized", lambda: True)():
        return []
    current = _current_device()
    if module is not torch.cuda:
        return [current]
    used = filter(torch._C._cuda_hasPrimaryContext, range(module.device_count()))  # type: ignore[attr-defined]
    return sorted(used, key=lambda index: index != current)


def _current_device() -> int:
    return getattr(torch.get_device_module(), "current_device", lambda: 0)()


def _hash(value: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(value).encode()).digest()[:8]) >> 1


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _tensor(text: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(base64.b64decode(text)), dtype=torch.uint8)
