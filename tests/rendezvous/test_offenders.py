"""Nodes that fail first again and again, and bugs that only look like them."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from simulation.world import World

from slurmflash.config.load import load
from slurmflash.launcher.monitor import AllocationMonitor
from slurmflash.rendezvous import control, offenders
from slurmflash.rendezvous.records import Blame, Exclusion, Failure, FailureKind, Phase, Policy, Strike
from slurmflash.slurm.allocation import Allocation


class Job:
    def __init__(self, nodes=4, least=2, max_restarts=3):
        self.world = World(Policy(least=least, most=2, dead_after=5, timeout=60, settle=2, max_restarts=max_restarts))
        self.agents = {f"n{number}": self.world.start(f"n{number}") for number in range(nodes)}
        self.world.run(10)

    @property
    def members(self):
        return " ".join(member.name for member in self.world.head.members)

    @property
    def out(self):
        return self.world.head.barred_as(Exclusion.SUSPECT)

    def fail(self, *ranks, blame=Blame.POSSIBLE, times=1):
        for _ in range(times):
            for rank in ranks:
                agent = self.agents[self.members.split()[rank]]
                assert agent.fail("killed by SIGSEGV")
                agent.workers.failure = replace(agent.workers.failure, blame=blame, kind=FailureKind.DEVICE)
            self.world.failures += 1
            self.world.run(10)


def test_the_third_failure_replaces_a_node_until_it_is_let_back_in():
    (job := Job()).fail(1, times=2)
    assert (job.members, job.out) == ("n0 n1", {})
    job.fail(1)
    assert (job.members, job.out) == ("n0 n2", {"n1": "failed first 3 times, most recently with: killed by SIGSEGV"})
    job.fail(0)
    assert list(job.out) == ["n1"]
    job.world.ask(lambda state, here: control.scale(state, here, None, [], ["n1"]))
    job.world.run(20)
    assert not job.out


def test_a_crash_that_follows_its_rank_takes_one_spare_and_gives_it_back():
    (job := Job()).fail(0, times=3)
    assert (job.members, list(job.out)) == ("n2 n1", ["n0"])
    for _ in range(10):
        job.fail(0)
        assert (job.members, job.out) == ("n2 n1", {})


@pytest.mark.parametrize(("ranks", "blame"), [([0], Blame.NONE), ([0, 1], Blame.POSSIBLE), ([0, 1], Blame.CERTAIN)])
def test_failures_that_single_out_no_node_leave_no_strike(ranks, blame):
    (job := Job()).fail(*ranks, blame=blame, times=5)
    assert (job.members, job.world.head.strikes) == ("n0 n1", ())


def test_a_fault_of_the_hardware_replaces_its_node_at_once_and_so_does_the_next():
    (job := Job()).fail(1, blame=Blame.CERTAIN, times=2)
    assert (job.members, job.out) == ("n0 n3", dict.fromkeys(["n1", "n2"], "device fault: killed by SIGSEGV"))


@pytest.mark.parametrize("least", [1, 2])
def test_without_a_spare_a_suspect_trains_on(least):
    (job := Job(nodes=2, least=least)).fail(1, times=4)
    assert (job.members, job.out) == ("n0 n1", {})


def test_a_job_that_gives_up_accuses_no_node_that_it_has_not_tried_to_do_without():
    (job := Job()).fail(0, times=2)
    state = offenders.add_strike(job.world.head, job.world.head.strikes[0])
    assert offenders.bar(state).barred and not offenders.bar(replace(state, outcome=object())).barred


def test_a_fault_that_is_certain_outranks_the_vaguer_error_that_it_gave_a_peer_first():
    job = Job()
    for name, blame in (("n0", Blame.POSSIBLE), ("n1", Blame.CERTAIN)):
        agent = job.agents[name]
        assert agent.fail("CUDA error")
        agent.workers.failure = replace(agent.workers.failure, blame=blame, kind=FailureKind.DEVICE)
    job.world.failures += 1
    job.world.run(10)
    assert (job.members, list(job.out)) == ("n0 n2", ["n1"])


def test_a_certain_fault_is_remembered_at_once_and_a_suspect_when_the_launch_ends(tmp_path):
    (job := Job(nodes=5)).fail(0, times=3)
    job.fail(1, blame=Blame.CERTAIN)
    assert sorted(job.out) == ["n0", "n1"]
    config = load([f"run.dir={tmp_path}/run", f"slurm.nodes_dir={tmp_path}/bad"])
    allocation = Allocation.find({"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[0-4]"})
    monitor = AllocationMonitor(SimpleNamespace(config=config), allocation, lambda *_, **__: None)
    monitor.remember(job.world.head)
    assert [(bad.node, bad.reason) for bad in monitor.memory.recall()] == [("n1", "device fault: killed by SIGSEGV")]
    monitor.remember(replace(job.world.head, phase=Phase.CLOSED))
    assert sorted(bad.node for bad in monitor.memory.recall()) == ["n0", "n1"]


def strikes_of(nodes, hours=1):
    """Node s has the ranks that a had. A capital is a fault that is certain."""
    ranks = nodes.lower().replace("s", "a").encode()
    facts = {"kind": FailureKind.DEVICE, "text": "CUDA error"}
    return [
        Strike(node=node.lower(), group_rank=ranks[n], time=n * hours * 3600, certain=node.isupper(), **facts)
        for n, node in enumerate(nodes)
    ]


@pytest.mark.parametrize(
    ("nodes", "found"),
    {"aaab": "a", "ababa": "", "abababab": "", "abcabcabc": "", "ababaa": "a", "aaabbb": "ab"}.items(),
)
def test_an_offender_stands_out(nodes, found):
    assert "".join(offenders.find(strikes_of(nodes))) == found


@pytest.mark.parametrize(("nodes", "found"), {"aaas": "", "aaasssaaa": "", "asss": "s", "Asss": "as"}.items())
def test_only_the_successor_of_an_offender_is_excused(nodes, found):
    assert "".join(sorted(offenders.find(strikes_of(nodes)))) == found


def test_a_crash_now_and_then_in_a_job_of_days_costs_no_node():
    assert not offenders.find(strikes_of("a" * 20, hours=13))
    assert offenders.find(strikes_of("aaa", hours=11))


def test_any_rank_of_the_spare_clears_the_node_that_it_has_replaced():
    state = Job().world.head
    for node, rank in (("n1", 9), ("n1", 12), ("n1", 14), ("n2", 10)):
        failure = Failure(generation=0, node=node, rank=rank, time=0, summary="SIGSEGV", blame=Blame.POSSIBLE)
        assert bool(state.barred) == (node == "n2")
        state = offenders.bar(offenders.note_failure(replace(state, last_members=("n0", node)), failure, [failure]))
    assert not state.barred
