"""The sbatch headers that people use, on each release of Slurm. The table in docs/slurm.md is the list of cases."""

import re
import sys
from collections import defaultdict

import pytest
from harness import ROOT, until
from harness.cluster import SBATCH_SCRIPT, SlurmJob

pytestmark = pytest.mark.cluster
TABLE = re.findall(r"(?m)^\| `(.+?)` \| (\d.*?) \| (\d.*?) \|$", (ROOT / "docs/slurm.md").read_text())
# A worker names the GPUs that it was told of, and those that its cgroup lets it open.
PROBE = """
for gpu in 0 1; do cat $MINICLUSTER_DIR/etc/gpu$gpu 2>&1 | grep -q 'not permitted' || allowed=$allowed,$gpu; done
echo "on $SLURMFLASH_NODE local $LOCAL_RANK of $WORLD_SIZE told ${CUDA_VISIBLE_DEVICES:-none} allowed ${allowed#,}"
group=/sys/fs/cgroup/memory$(sed -n 's/.*:memory://p' /proc/self/cgroup)
mib=$(awk '/hierarchical_memory_limit/ { print $2 / 2 ^ 20 }' $group/memory.stat)
[ "$SLURM_GPUS_PER_NODE" = "$LOCAL_WORLD_SIZE" ] || echo "SLURM_GPUS_PER_NODE differs"
echo "may use $SLURM_CPUS_PER_TASK CPUs, $((mib / 1024)) GiB"
"""
RUN = f"{sys.executable} -m slurmflash run"


def start(site, header, *settings, own_script):
    folder = site.folder()
    (folder / "probe.sh").write_text(PROBE)
    (folder / "own.sbatch").write_text(f'#!/bin/bash\n{RUN} "$@"\n')
    env = dict(re.findall(r"(SBATCH_\w+)=(\S+)", header))
    options = "-N2 -p gpu " + re.sub(r"SBATCH_\S+", "", header)
    script = folder / "own.sbatch" if own_script else SBATCH_SCRIPT
    return site.sbatch(folder, options, *settings, "--", "sh", "probe.sh", script=script, env=env)


def workers(job):
    """How many each node had, after making sure that each could use a GPU of its own."""
    seen = defaultdict(list)
    for node, local, world, told, allowed in job.find(r"on (n\d) local (\d) of (\d) told (\S+) allowed (\S*)"):
        assert len(told.split(",")) == len(allowed.split(",")) > int(local) and allowed, job.console
        seen[node].append((int(world), len(told.split(","))))
    total = sum(map(len, seen.values()))
    assert all(found == [(total, len(found))] * len(found) for found in seen.values()), job.console
    return " + ".join(map(str, sorted(map(len, seen.values()), reverse=True)))


@pytest.mark.parametrize("script", ["own", pytest.param("flashrun", marks=pytest.mark.further)])
def test_each_header_gives_one_worker_for_each_gpu(site, script):
    assert len(TABLE) >= 12
    own = script == "own"
    jobs = [(header, start(site, header, own_script=own), cells[not own]) for header, *cells in TABLE]
    for header, job, wanted in jobs:
        assert workers(job.wait()) == wanted, f"{header}:\n{job.console}"
        first = job.console.partition("\n")[0]
        assert all(re.search(rf"with {n} a100 GPUs?, .* for {n} worker", first) for n in wanted.split(" + ")), first
        threads = 2 if "nomultithread" in header else 1  # the job then counts a core as one CPU, and its step as two
        has = {(str(int(cpus) * threads), gib) for cpus, gib in re.findall(r"(\d+) CPUs?, (\d+) GiB", first)}
        assert set(job.find(r"may use (\d+) CPUs, (\d+) GiB")) == has, f"{header}:\n{job.console}"
        assert not job.find("srun: error|will be idle|differs"), f"{header}:\n{job.console}"


@pytest.mark.parametrize(("gpus", "wanted"), [(8, "2 + 2 + 2 + 2"), (6, "2 + 2 + 1 + 1")])
def test_a_total_of_gpus_reaches_the_later_nodes_too(site, gpus, wanted):
    assert workers(start(site, f"-N4 --gpus={gpus}", own_script=True).wait()) == wanted


def test_the_first_lines_say_what_is_used_and_what_is_not(site):
    idle = start(site, "-w n1,n3 --gpus-per-node=2", "worker.per_node=1", "nodes.spares=1", own_script=False)
    whole = start(site, "--gpus-per-node=1", own_script=False)
    starved = start(site, "--gpus-per-node=2", "worker.per_node=3", own_script=True)
    has = r"has 2 nodes: n\[1,3\] each with 2 a100 GPUs, 8 CPUs, 8 GiB for 1 worker; 1 node will stand by\n"
    assert idle.wait().find(rf"^\[slurmflash \S+\] job {idle.id} {has}"), idle.console
    assert idle.find(r"warning: 2 GPUs on n\[1,3\] will be idle: worker.per_node=1")
    assert whole.wait().find(r"warning: the job asked for 2 GPUs, but has whole nodes \(--exclusive\) and uses all 4")
    assert starved.wait().find("warning: there are fewer CPUs than workers on .*; ask with sbatch --cpus-per-gpu")
    assert starved.find("warning: worker.per_node=3 is more than the GPUs on")


def test_an_allocation_that_cannot_work_is_refused_with_the_option_to_change(site):
    mixed = start(site, "-p main -w n4,n5", own_script=False).wait(2)
    assert mixed.find(r"^slurmflash: error: the job has no GPU on n5, .* sbatch --gpus-per-node=N"), mixed.console
    folder = site.folder()
    (folder / "het.sbatch").write_text(f"#!/bin/bash\n#SBATCH -N1\n#SBATCH hetjob\n#SBATCH -N1\n{RUN} -- true\n")
    parts = site.sbatch(folder, "", script=folder / "het.sbatch", run_dir="")
    until(lambda: parts.find("is heterogeneous.*leave out `:` and `#SBATCH hetjob`"), lambda: parts.console)
    assert not (folder / "runs").exists()


@pytest.mark.parametrize("shell", ["-N1 -c2 --gpus=1 --mem=1G --cpu-bind=cores", "-N2 -w n1,n3"])
def test_a_job_that_is_submitted_from_an_srun_shell_uses_all_its_nodes(site, shell):
    folder = site.folder()
    (folder / "probe.sh").write_text(PROBE)
    (folder / "own.sbatch").write_text(f"#!/bin/bash\n{RUN} -- sh probe.sh\n")
    submit = "[ $SLURM_PROCID != 0 ] || sbatch --parsable -N2 -w n1,n3 --gpus-per-node=2 own.sbatch"
    job_id = site.command("srun", *shell.split(), "sh", "-c", submit, cwd=folder).strip()
    assert workers(SlurmJob(site, job_id, folder / f"slurm-{job_id}.out", "").wait()) == "2 + 2"


def test_ranks_follow_the_switches(site):
    job = site.sbatch(site.folder(), "-N4 -p gpu", "worker.per_node=1", "--", "true")
    assert job.wait().find("attempt 0: 4 ranks on n1, n3, n2, n4")
