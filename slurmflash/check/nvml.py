"""An NVIDIA GPU's own account of its health. What NVML cannot tell, as without its library, is left out."""

import contextlib

import pynvml

# The power cap and idleness are not here: a healthy GPU reports them.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat (by hardware)", 0x80: "the power brake"}


def health(uuid: str) -> tuple[list[str], list[str]]:
    """Faults and notes."""
    faults: list[str] = []
    notes: list[str] = []
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    except pynvml.NVMLError:
        return faults, notes
    with contextlib.suppress(pynvml.NVMLError):
        reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
        notes += [f"throttled by {text}" for bit, text in _THROTTLES.items() if reasons & bit]
    for kind, word, found in (
        (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, "uncorrected", faults),
        (pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED, "corrected", notes),
    ):
        with contextlib.suppress(pynvml.NVMLError):
            if count := pynvml.nvmlDeviceGetTotalEccErrors(gpu, kind, pynvml.NVML_VOLATILE_ECC):
                found.append(f"{count} {word} ECC errors since the driver was loaded")
    with contextlib.suppress(pynvml.NVMLError):
        _, _, pending, failed = pynvml.nvmlDeviceGetRemappedRows(gpu)
        faults += ["it failed to remap a bad row of its memory"] if failed else []
        notes += ["a bad row of its memory waits for a reset to be remapped"] if pending else []
    return faults, notes
