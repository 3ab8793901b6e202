"""An accelerator plug-in: checks CPU nodes in double precision, and reads their memory's ECC counters.

    slurmflash check check.accelerator=examples/plugins/fp64_cpu.py:Fp64Cpu

Or, to call it `check.accelerator=fp64`, in the pyproject.toml of a package that holds this file:

    [project.entry-points."slurmflash.accelerators"]
    fp64 = "fp64_cpu:Fp64Cpu"

For another kind of device, subclass `Accelerator` and set `device_type` and `backend`.
"""

from pathlib import Path

import torch

from slurmflash.check.accelerators import Cpu


class Fp64Cpu(Cpu):
    dtype = torch.float64

    def model(self, index: int) -> str:
        return f"{super().model(index)} (fp64)"

    def health(self, index: int) -> tuple[list[str], list[str]]:
        def errors(kind: str) -> int:
            return sum(int(file.read_text()) for file in Path("/sys/devices/system/edac/mc").glob(f"mc*/{kind}_count"))

        uncorrected, corrected = errors("ue"), errors("ce")
        faults = [f"{uncorrected} uncorrected memory errors"] if uncorrected else []
        return faults, [f"{corrected} corrected memory errors"] if corrected else []
