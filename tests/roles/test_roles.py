"""The decisions about jobs with roles, and what is refused."""

from collections import Counter
from unittest.mock import Mock

import pytest
from harness import SCRIPTS
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from slurmflash.agent import messages
from slurmflash.agent.core import AgentCore
from slurmflash.agent.plugins import health
from slurmflash.cli.main import main
from slurmflash.config.load import load
from slurmflash.devices.readings import GpuReading
from slurmflash.errors import UsageError
from slurmflash.integrations.tensorflow import launch
from slurmflash.rendezvous import control, rules
from slurmflash.rendezvous.records import Blame, Failure, Join, Launch, Member, Phase, Policy

PLAN = launch.roles(load(["roles.worker=2", "roles.ps=1", "worker.per_node=4"]))
CHIEF, PS, WORKER, OTHER = range(4)


def running(plan=PLAN, spares=0):
    members = [Member(name=f"n{number}", incarnation="1") for number in range(plan.nodes + spares)]
    joins = {member.id: Join(member=member, ports=tuple(range(1, plan.per_node + 1))) for member in members}
    state = rules.begin(None, Launch(id="a"), Policy(least=plan.nodes, most=plan.nodes, roles=plan, max_restarts=2))
    return rules.conclude(state, rules.Responses(joins, (), (), 0, 0))


@given(st.integers(1, 20), st.integers(1, 6), st.integers(0, 1), st.integers(1, 8))
def test_every_member_gets_processes_that_fit_and_each_role_is_spread(workers, ps, evaluators, per_node):
    plan = replace(PLAN, per_node=per_node).with_counts({"worker": workers, "ps": ps, "evaluator": evaluators})
    state = running(plan, spares=1)
    placed = state.placement
    assert Counter(process.role.name for process in placed) == plan.counts and len(state.spares) == 1
    assert (str(placed[0]), placed[0].group_rank) == ("chief", 0)
    on_node = Counter(process.group_rank for process in placed)
    assert len(on_node) == len(state.members) and max(on_node.values()) <= per_node
    addresses = [(process.group_rank, process.port) for process in placed if process.port]
    assert len(set(addresses)) == 1 + ps + workers
    assert len({process.group_rank for process in placed if process.role.name == "ps"}) == min(ps, plan.nodes)


@pytest.mark.parametrize(("roles", "gpus", "fatal"), [(PLAN, 2, []), (PLAN, 1, [True]), (None, 2, [True])])
def test_processes_with_roles_may_share_gpus_but_lose_none(monkeypatch, roles, gpus, fatal):
    monkeypatch.setattr(health, "count_gpus", lambda env: 2)
    monkeypatch.setattr(health.sources, "GpuSource", source := Mock())
    monkeypatch.setattr(health, "threading", Mock())
    job = Mock(config=load([]), policy=Policy(least=2, most=2, roles=roles), one_host=True)
    health.HealthWatch(job, Mock(me=Member(name="n0", incarnation="1", workers=4)))
    signs = source.call_args.args[1].update([GpuReading(name=f"GPU {number}") for number in range(gpus)], 0)
    assert [sign.fatal for sign in signs] == fatal


class OneNode:
    """The core of an agent that runs all four processes."""

    def __init__(self, signals_job=True, asked=False):
        self.state, self.now, self.asked = running(), 0, asked
        settings = messages.AgentSettings(
            policy=self.state.policy,
            run_dir="",
            signals_job=signals_job,
            park_timeout=60,
            stop_grace=20,
            flush_timeout=1,
        )
        self.core = AgentCore(self.state.members[0], settings)
        self.step(None)
        assert messages.StartWorkers(self.state) in self.step(None)

    def step(self, workers, signal=""):
        seen = messages.Observation(
            state=self.state,
            verdict=None,
            all_finished=-1,
            last_round=self.now,
            store_error="",
            wall_time=0,
            signal=signal,
            master_port=0,
            workers=workers,
            flushed=(-1, ""),
            checkpoints=messages.CheckpointStatus(asked=self.asked),
            may_start=True,
            may_finish=True,
            requests=[],
        )
        return self.core.step(seen, self.now)

    def see(self, rank=None, *, after=1, gone=True, forked=True, signal="", **fields):
        """What the core does when that rank has failed, `after` some seconds."""
        self.now += after
        where = {"generation": self.state.generation, "rank": rank or 0}
        workers = messages.WorkerStatus(
            **where,
            attempt=0,
            pids={str(each): 100 + each for each in range(4)} if forked else {},
            running=[100 + each for each in range(4) if each != rank or not gone],
            failure=None if rank is None else Failure(**where, node="n0", time=0, summary="boom", **fields),
            finished=False,
        )
        return [it for it in self.step(workers, signal) if isinstance(it, messages.RestartWorker | messages.KillWorker)]


@pytest.mark.parametrize(
    ("rank", "how"),
    [(CHIEF, {}), (PS, {}), (WORKER, {"signal": "SIGTERM"}), (WORKER, {"blame": Blame.CERTAIN}), (-1, {"helper": "x"})],
)
def test_these_failures_end_the_generation(rank, how):
    node = OneNode()
    assert node.see(rank, **how) == [] and node.core.local.failure.rank == rank


def test_a_worker_is_restarted_alone_until_it_fails_too_often_in_a_row():
    node = OneNode()
    for after in (1, 1, 301, 1):  # the long run in between is forgiving
        assert node.see(WORKER, after=after) == [messages.RestartWorker(WORKER)] and not node.core.local.failure
    assert node.see(OTHER) == [messages.RestartWorker(OTHER)]
    assert node.see(WORKER) == [] and node.core.local.failure.rank == WORKER


def test_a_failed_worker_that_lingers_is_killed_first_and_waited_for_only_so_long():
    node = OneNode()
    assert node.see(WORKER, gone=False) == []
    assert node.see(WORKER, gone=False, after=3) == [messages.KillWorker(WORKER)]
    assert node.see(WORKER) == [messages.RestartWorker(WORKER)]
    assert node.see(WORKER, gone=False, after=100) == [] and not node.core.local.failure
    node.see(WORKER, gone=False, after=21)
    assert node.core.local.failure.rank == WORKER


def test_the_fork_of_a_worker_that_is_restarted_late_has_a_deadline_of_its_own():
    node = OneNode()
    assert node.see(WORKER, after=10_000) and not node.see(forked=False) and not node.core.local.failure
    assert node.see(OTHER, forked=False) == [] and node.see(OTHER) == [messages.RestartWorker(OTHER)]


@pytest.mark.parametrize("signals_job", [True, False])
@pytest.mark.parametrize("asked", [True, False])
def test_after_a_signal_a_chief_that_can_save_has_the_grace_for_that(signals_job, asked):
    node = OneNode(signals_job, asked)
    for after, waits in ((1, asked), (19, asked), (2, False)):
        node.see(signal="SIGTERM", after=after)
        local = node.core.local
        assert (not local.leaving and not local.stop_request.now) == waits


def test_a_requeue_forgets_a_scale_with_roles_as_without():
    for policy, size, counts in ((Policy(least=1, most=3), 2, {}), (running().policy, None, {"worker": 1})):
        state = rules.begin(None, Launch(id="a"), policy)
        scaled = control.scale(state, ["n0", "n1", "n2"], size, [], [], counts)
        requeued = rules.begin(scaled, Launch(id="b"), policy)
        assert (scaled.policy, scaled.target) != (requeued.policy, requeued.target) == (policy, state.target)


def test_scale_changes_the_counts_and_with_them_the_nodes():
    state = running(replace(PLAN, per_node=1, max_nodes=6))
    asked = control.scale(state, [f"n{n}" for n in range(6)], None, [], [], {"worker": 3, "ps": 2})
    assert (asked.phase, asked.target, asked.policy.least) == (Phase.PAUSING, 6, 6)
    assert asked.placement == state.placement and asked.cause.text == "asked to scale to worker=3 ps=2"


@pytest.mark.parametrize(
    ("size", "drain", "counts", "message"),
    [
        (3, [], {}, "give ROLE=COUNT"),
        (None, [], {"worker": 0}, "roles.worker must be at least 1"),
        (None, [], {"chief": 2}, "roles.chief must be at most 1"),
        (None, [], {"workers": 2}, "no role 'workers'; it has chief, ps, worker, evaluator"),
        (None, [], {"worker": 5}, "need 7 nodes at worker.per_node=1, but the job has 6.* worker.per_node=2"),
        (None, ["n0", "n1"], {"worker": 3}, "need 5 nodes .* but the job has 4"),
        (None, [], {"worker": 4}, "but nodes.max allows 5"),
    ],
)
def test_scale_refuses(size, drain, counts, message):
    state = running(replace(PLAN, per_node=1, max_nodes=5))
    with pytest.raises(UsageError, match=message):
        control.scale(state, [f"n{n}" for n in range(6)], size, drain, [], counts)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (
            "run nodes.local=2 roles.worker=2 roles.ps=1",
            "4 nodes (sbatch -N, or nodes.local), or with worker.per_node=2",
        ),
        ("run nodes.local=3 nodes.spares=1 roles.worker=1 roles.ps=1", "beside nodes.spares=1 the job has 2"),
        ("submit -N2 roles.worker=2 roles.ps=1", "need 4 nodes at worker.per_node=1, but the job has 2"),
        ("run nodes.local=4 nodes.min=4 roles.worker=1 roles.ps=1", "run on 3 nodes; leave nodes.min"),
        ("run nodes.local=4 roles.worker=2", "roles.ps must be at least 1, not 0"),
        ("run nodes.local=4 roles.ps=1", "roles.worker must be at least 1, not 0"),
        ("run roles.worker=1 roles.ps=1 roles.chief=2", "roles.chief must be at most 1, not 2"),
        ("run roles.worker=1 roles.ps=1 worker.env.PYTHONPATH=old", "TensorFlow 2.15.1, which slurmflash does not"),
        ("scale run worker=two", "ROLE=COUNT once for each role, not 'worker=two'"),
        ("scale run worker=1 roles.worker=2", "not 'roles.worker=2'"),
    ],
)
def test_commands_refuse_before_anything_starts(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (info := tmp_path / "old/tensorflow_cpu-2.15.1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: tensorflow_cpu\nVersion: 2.15.1\n")
    assert main([*words.split(), "--", str(SCRIPTS / "roles.py")]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "runs").exists()


def test_the_node_check_runs_at_the_start_only_if_it_is_asked_for():
    def checks(*words):
        config = load(["check.on_start=true", *words])
        launch.adapt(config, [word.partition("=")[0] for word in words])
        return config.check.on_start, config.check.after_failure

    assert checks() == (False, True)
    assert checks("check.on_start=true") == checks("check.commands.a=true") == (True, True)
