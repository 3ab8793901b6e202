"""What is decided about a job's steps and topology, without a cluster."""

import os
import time
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurmflash.config.slurm import SlurmSettings as Settings
from slurmflash.slurm import STARTED
from slurmflash.slurm.allocation import Allocation, switches
from slurmflash.slurm.resources import NodeResources, Resources
from slurmflash.slurm.runner import Runner
from slurmflash.slurm.site import StepLayout, step_layout
from slurmflash.slurm.steps import Steps, step_environment
from slurmflash.snapshot.coordinator import plan
from slurmflash.snapshot.format.model import Peer

JOB = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURM_JOB_CPUS_PER_NODE": "8(x2),4"}


@pytest.mark.parametrize(
    ("gres", "gpus", "kind"),
    [
        ("", 0, ""),
        ("gpu:8(IDX:0-7)", 8, ""),
        ("gpu:h100:3(IDX:0,2-3)", 3, "h100"),
        ("nic:4(CNT:4),gpu:a100:1(IDX:0),gpu:1g.10gb:2(IDX:1,4),gpumem:80(CNT:80)", 3, "a100/1g.10gb"),
        ("gpu:2080:4(IDX:0-3)", 4, "2080"),
        ("shard:2(2/4,0/4)", 0, ""),
    ],
)
def test_gpus_are_counted_on_each_node_that_is_still_up(gres, gpus, kind):
    shown = f"JobId=7\n   NumNodes=3 NumTasks=3\n     Nodes=n[1,3] CPU_IDs=0-7 Mem=512 GRES={gres}\n"
    assert Resources.parse(Allocation.find(JOB), shown).nodes == {
        "n1": NodeResources(cpus=8, gpus=gpus, gpu_type=kind, memory_mib=512),
        "n3": NodeResources(cpus=4, gpus=gpus, gpu_type=kind, memory_mib=512),
    }


@pytest.mark.parametrize(
    ("line", "asked"),
    [
        ("TresPerJob=gres:gpu:5", 5),
        ("TresPerNode=gres/gpu:a100:2", 6),
        ("TresPerNode=gres/nic:4,gres/gpu", 3),
        ("TresPerNode=gres:gpu:a100", 3),
        ("TresPerNode=gpu:2080:2", 6),
        ("TresPerTask=cpu=4,gres/gpu:a100=2", 8),
        ("TresPerNode=gres/gpumem:80", 0),
    ],
)
def test_the_request_is_read_as_each_release_writes_it(line, asked):
    assert Resources.parse(Allocation.find(JOB), f"JobId=7\n   NumNodes=3 NumTasks=4\n   {line}\n").gpus_asked == asked


def test_a_step_keeps_the_jobs_other_devices_and_yields_to_the_users_options():
    allocation = Allocation.find(JOB)
    shown = "\n  Nodes=n[1-3] CPU_IDs=0 Mem=0 GRES=gpu:2(IDX:0-1)\n  TresPerNode=gres/nic:4,gres/gpu:a100:2\n"

    def options(*args):
        steps = Steps(allocation, Settings(srun_args=list(args)), Resources.parse(allocation, shown), StepLayout())
        return {word for word in steps.command(["n1"], "m") if word.startswith(("--gres", "--whole", "--mem"))}

    assert options() == {"--gres=gpu:2,nic:4", "--whole", "--mem=0"}
    assert options("--exact", "--mem-per-cpu=1G", "--gres=gpu:1") == {"--gres=gpu:1", "--mem-per-cpu=1G"}


def test_a_step_is_told_from_the_variables_that_an_srun_shell_left():
    step = {"SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "n1", "SLURMD_NODENAME": "n1", "SLURM_STEP_NUM_NODES": "1"}
    assert Allocation.find(JOB | step | {"SLURM_NNODES": "1"}).step == "0"
    assert Allocation.find(JOB | step | {"SLURM_NNODES": "3"}).step is None
    assert Allocation.find(JOB | step | {"SLURM_NNODES": "1", "SLURMD_NODENAME": "n2"}).step is None
    stale = {"SLURM_CPU_BIND_LIST": "0x3", "SLURM_MEM_PER_NODE": "1", "SLURM_TRES_BIND": "x", "SLURM_GPUS": "1"}
    assert step_environment(JOB | stale) == JOB | {"SLURM_OOM_KILL_STEP": "0"}


@pytest.mark.parametrize(
    ("parameters", "network", "size", "asked"),
    [
        ("(null)", "", 64, ()),
        ("vnis=32768-65535,job_vni", "", 64, ()),
        ("job_vni=all,single_node_vni=none", "depth=8", 64, ("depth=8",)),
        ("job_vni,single_node_vni=all", "", 1, ()),
        ("job_vni=user,single_node_vni=user", "job_vni", 1, ("job_vni", "single_node_vni")),
        ("(null)", "no_vni", 1, ("no_vni",)),
    ],
)
def test_slingshot_steps_are_separate_only_where_they_can_share_a_network(parameters, network, size, asked):
    layout = step_layout({"SwitchType": "switch/hpe_slingshot", "SwitchParameters": parameters}, 64, network)
    assert (layout.nodes_per_step, layout.network, bool(layout.reason)) == (size, asked, size > 1)


@given(st.integers(1, 4096), st.integers(100, 5000))
def test_the_steps_leave_ports_to_spare(nodes, ports):
    size = step_layout({"SrunPortRange": f"60001-{60000 + ports}"}, nodes, "").nodes_per_step
    each = 4 + 2 * ((size - 1) // 48)  # by slurm.conf's manual
    assert size > 48 or -(-nodes // size) * each + 3 * 4 <= ports
    assert size == 1 or 4 * nodes > ports / 2
    assert step_layout({"SrunPortRange": "0-0"}, nodes, "") == StepLayout()


def test_steps_start_at_a_bounded_rate(tmp_path, monkeypatch):
    (tmp_path / "srun").write_text(f"#!/bin/sh\necho '{STARTED.decode()}'\n")
    (tmp_path / "srun").chmod(0o755)
    allocation = Allocation.find({"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-6]"})
    steps = Steps(allocation, Settings(), Resources.estimate(allocation, {}), StepLayout())
    began = time.monotonic()
    runner = Runner("module", allocation.nodes, steps, os.environ | {"PATH": str(tmp_path)}, pytest.fail)
    while runner.running:
        runner.poll()
        assert len(runner.started) <= 1 + 10 * (time.monotonic() - began)
        time.sleep(0.01)
    runner.close()
    assert runner.statuses == dict.fromkeys(allocation.nodes, 0)


def test_a_node_knows_its_switches_its_block_and_its_segment():
    tree = {"SLURM_TOPOLOGY_ADDR": "top.leaf3.n2.example.org", "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.switch.node"}
    block = {"SLURM_TOPOLOGY_ADDR": "b1.n3", "SLURM_TOPOLOGY_ADDR_PATTERN": "block.node"}
    assert (
        switches(JOB, "n1")
        == switches({"SLURM_TOPOLOGY_ADDR": "n1", "SLURM_TOPOLOGY_ADDR_PATTERN": "node"}, "n1")
        == ()
    )
    assert switches(JOB | tree, "n2") == ("top", "leaf3")
    assert switches(JOB | block | {"SLURM_JOB_SEGMENT_SIZE": "2"}, "n3") == ("b1", "segment 1")


@given(st.lists(st.sampled_from("abc"), min_size=2, max_size=12).map(sorted))
def test_a_mirror_is_on_another_switch_and_no_node_holds_many(names):
    nodes = [Peer(name=f"n{n}", address="", port=0, ranks=(n,), switches=(name,)) for n, name in enumerate(names)]
    files = {node.name: SimpleNamespace(size=1 << 30) for node in nodes}
    held = SimpleNamespace(files=files, holders={node.name: [node] for node in nodes})
    tasks = plan.mirrors(held, plan.mirror_ring(nodes), 1)
    pairs = [(holder, mirror) for mirror, copies in tasks.items() for _, holder in copies]
    assert sorted(holder.name for holder, _ in pairs) == sorted(files) and all(a != b for a, b in pairs)
    assert max(map(len, tasks.values())) <= 2
    if max(Counter(names).values()) <= (len(nodes) + 1) // 2:
        assert all(holder.switches != mirror.switches for holder, mirror in pairs)
