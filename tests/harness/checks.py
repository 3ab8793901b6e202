"""Node checks on bad hardware (see scripts/bad_hardware.py), for the tests and the benchmark."""

import json
import math
import os
import random
import subprocess
import sys

from harness import SCRIPTS
from slurmflash.check import speed
from slurmflash.config.check import Check

CHECK = [sys.executable, "-m", "slurmflash.check"]
THROTTLE = "100mbit"


class BadHardware:
    def __init__(self, folder, **faults):
        self.folder = folder / "hardware"
        self.folder.mkdir(exist_ok=True)
        self.out = folder / "check.json"
        self.env = {"BAD_HARDWARE": str(self.folder)}
        self.settings = [f"check.accelerator={SCRIPTS / 'bad_hardware.py'}:Bad", f"check.out={self.out}"]
        self.faults = {}
        self.add(**faults)

    def add(self, **faults):
        self.faults |= faults
        for node, fault in faults.items():
            (self.folder / node).write_text(fault)

    def fired(self, node):
        return (self.folder / f"{node}.fired").exists()

    def findings(self):
        assert all(map(self.fired, self.faults)), "every fault fired"
        return json.loads(self.out.read_text())["nodes"]

    def verdicts(self):
        return {node: finding["verdict"] for node, finding in self.findings().items()}


def srun_check(cluster, count, faults, *settings):
    """Checks n1 to n`count`. The fault `throttled` is the cluster's, and the others are the plug-in's."""
    folder = cluster.folder()
    hardware = BadHardware(folder, **{node: fault for node, fault in faults.items() if fault != "throttled"})
    throttled = faults.keys() - hardware.faults.keys()
    try:
        for node in throttled:
            cluster.control("slow", node, THROTTLE)
        done = subprocess.run(
            ["srun", f"-N{count}", f"--nodelist=n[1-{count}]", *CHECK, *hardware.settings, *settings],
            env=os.environ | cluster.env | hardware.env,
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=240,
        )
    finally:
        for node in throttled:
            cluster.control("slow", node, "off")
    assert hardware.out.exists(), done.stdout + done.stderr
    return done, hardware


def seeded_cluster(seed):
    """2 to 1,024 nodes, as many in each octave. Every other cluster has nodes slowed 1.3 x: 5%, at least one.

    Returns them, and three rounds of speeds with a normal noise of 5%.
    """
    seeded = random.Random(seed)
    count = min(1024, int(2 ** seeded.uniform(1, math.log2(1025))))
    slowed = set(seeded.sample(range(count), max(1, count // 20))) if seed % 2 else set()
    times = [1.3 if node in slowed else 1 for node in range(count)]
    return slowed, [{n: 1 / (time * seeded.gauss(1, 0.05)) for n, time in enumerate(times)} for _ in range(3)]


def found_slow(rounds):
    """As a check does it, which stops measuring once nobody is in doubt."""
    ratio = Check().slow_ratio
    used = next((count for count in (1, 2) if not speed.suspects(rounds[:count], ratio)), speed.MEASUREMENTS)
    return set(speed.slow(rounds[:used], ratio))
