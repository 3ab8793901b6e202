"""Node checks: the rule on seeded clusters, real healthy checks, and (as root) faults on the Slurm test cluster.

Parts alone: python benchmarks/bench_check.py rule|healthy [CHECKS]|faults [NODES ...]
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from common import HERE, row

sys.path.insert(0, str(HERE.parent / "tests"))
from harness.checks import CHECK, found_slow, seeded_cluster, srun_check
from harness.cluster import Cluster

FAULTS = {
    "slow": "slow",
    "throttled": "slow",
    "wrong": "faulty",
    "crash": "faulty",
    "hang": "faulty",
    "crash in a pair": "faulty",
    "hang in a pair": "faulty",
}
# The faults of n1, n2 and so on, which are the first pair. Each size meets each of the first five faults.
CASES = {
    2: [["", "slow"], ["throttled"], ["wrong"], ["crash", "hang"], ["", "hang in a pair"]],
    3: [["slow", "wrong"], ["", "", "throttled"], ["crash", "", "hang"]],
    4: [["slow", "slow", "wrong"], ["throttled", "throttled"], ["hang", "crash"]],
    5: [["wrong", "crash in a pair", "", "crash"], ["slow", "throttled", "", "", "hang"]],
    8: [["throttled", "hang in a pair", "slow", "", "wrong", "crash", "hang"]],
}


def twice_the_median(rounds: list[dict[int, float]]) -> set[int]:
    """The rule of DLRover's node check, given the mean of the same three measurements."""
    times = {node: sum(1 / speeds[node] for speeds in rounds) for node in rounds[0]}
    limit = 2 * statistics.median(times.values())
    return {node for node, spent in times.items() if spent > limit}


def rule(clusters: int = 10_000) -> Iterator[str]:
    rules = {"slurmflash": found_slow, "2 x median": twice_the_median}
    counts = {(name, size): Counter[str]() for size in ("2 to 1,024", "2", "3", "4") for name in rules}
    for slowed, rounds in map(seeded_cluster, range(clusters)):
        size = len(rounds[0])
        for name, judge in rules.items():
            found = judge(rounds)
            for key in counts.keys() & {(name, "2 to 1,024"), (name, str(size))}:
                counts[key].update(slowed=len(slowed), found=len(found & slowed))
                counts[key].update(healthy=size - len(slowed), condemned=len(found - slowed))
    for (name, size), count in counts.items():
        yield (
            f"{name}, {size} nodes: found {count['found']} of {count['slowed']} slowed 1.3 x "
            f"({count['found'] / count['slowed']:.2%}); condemned {count['condemned']} of {count['healthy']} healthy"
        )


def healthy(folder: Path, checks: int = 50) -> Iterator[str]:
    seconds, rounds, alarms = [], Counter[int](), 0
    for _ in range(checks):
        began = time.perf_counter()
        done = subprocess.run([*CHECK, "--json", "nodes.local=4", f"run.dir={folder}/run"], stdout=subprocess.PIPE)
        seconds.append(time.perf_counter() - began)
        verdict = json.loads(done.stdout)
        rounds[verdict["rounds"]] += 1
        alarms += bool(done.returncode)
        yield from (f"{name}: {found['reason']}" for name, found in verdict["nodes"].items() if found["reason"])
    yield row("a healthy check of 4 local nodes", seconds)
    yield f"false alarms: {alarms} in {checks} checks; checks by their rounds: {dict(sorted(rounds.items()))}"


def faults(sizes: Sequence[int] = ()) -> Iterator[str]:
    cluster = Cluster(max(sizes or CASES), "--fs=cached")
    try:
        for count in sizes or CASES:
            for case in CASES[count]:
                yield _case(cluster, count, {node: f for node, f in zip(cluster.names, case, strict=False) if f})
    finally:
        cluster.down()


def _case(cluster: Cluster, count: int, case: dict[str, str]) -> str:
    began = time.perf_counter()
    done, hardware = srun_check(cluster, count, case, "check.timeout=3")
    found = {node: word for node, word in hardware.verdicts().items() if word != "ok"}
    expected = {node: FAULTS[fault] for node, fault in case.items()}
    if count == 2 and "throttled" in case.values():
        expected = {"n1": "undecided", "n2": "undecided"}
    text = f"{count} nodes, {case or 'healthy'}: {found or 'all ok'} in {time.perf_counter() - began:.1f} s"
    return f"right: {text}" if found == expected else f"WRONG: {text}\n{done.stdout}"


def measure(folder: Path) -> Iterator[str]:
    yield from rule()
    yield from healthy(folder)
    yield from ["the faults need root"] if os.geteuid() else faults()


if __name__ == "__main__":
    numbers = list(map(int, sys.argv[2:]))
    with tempfile.TemporaryDirectory(prefix="slurmflash-bench-") as scratch:
        parts = {
            "rule": rule(),
            "healthy": healthy(Path(scratch), *numbers[:1]),
            "faults": faults(numbers),
        }
        for line in parts[sys.argv[1]]:
            print(line, flush=True)
