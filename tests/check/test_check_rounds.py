"""The agreement of a check, on threads and a real folder, with the measuring left out."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from slurmflash.check.records import Report
from slurmflash.check.rounds import Abandoned, CheckGroup, CheckParticipant
from slurmflash.config.check import Check
from slurmflash.store.folder import FolderStore


class Start:
    """A node with nothing to measure, so that its check ends after the start."""

    def __init__(self, during=lambda: None):
        self.during = during

    def start(self):
        self.during()
        return Report()


def participants(stores, dead_after=30):
    roster = CheckGroup(id="one", names=tuple(stores), count=len(stores), wait=30, dead_after=dead_after)
    return [CheckParticipant(store, roster, name, Check()) for name, store in stores.items()]


def test_all_get_one_verdict_though_the_first_proposer_dies(tmp_path):
    def die():
        raise Abandoned

    nodes = participants({name: FolderStore(str(tmp_path), 0) for name in "abc"}, dead_after=1)
    with ThreadPoolExecutor(3) as pool:
        first, *others = map(pool.submit, (node.run for node in nodes), [Start(die), Start(), Start()])
    with pytest.raises(Abandoned):
        first.result()
    (verdict, proposed), (same, also_proposed) = (other.result() for other in others)
    assert verdict == same == nodes[0].overtaken() and proposed != also_proposed
    assert verdict.named("faulty") == ["a"] and verdict.nodes["a"].reason == "fell silent during the check"


def test_a_store_that_hangs_for_all_silences_nobody(tmp_path):
    working = threading.Event()
    working.set()

    class Hanging(FolderStore):
        def url(self, key):
            working.wait()
            return super().url(key)

    def outage():
        time.sleep(0.4)  # until the proposer has seen this node's beat
        working.clear()
        time.sleep(1.3)
        working.set()
        time.sleep(0.05)  # the proposer gets through first

    nodes = participants({name: Hanging(str(tmp_path), 0) for name in "ab"}, dead_after=1.2)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(CheckParticipant.run, nodes, [Start(), Start(outage)]))
    assert all(verdict.passed for verdict, _ in results)
