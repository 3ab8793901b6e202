"""`slurmflash check`: works out where it is run, and then is one node, or starts them all."""

import contextlib
import json
import os
import re
import secrets
import signal
import sys
import time
from collections.abc import Sequence

import msgspec

from slurmflash.check.node import NodeCheck
from slurmflash.check.records import CHECKS, Plan, Verdict
from slurmflash.check.rounds import CheckGroup, verdict_key
from slurmflash.config.schema import Config
from slurmflash.errors import SlurmflashError, Status, UsageError
from slurmflash.net import address
from slurmflash.proc.exits import describe_exit
from slurmflash.proc.spawner import Spawner
from slurmflash.proc.torch_version import require_torch
from slurmflash.slurm import announce_start
from slurmflash.slurm.allocation import Allocation, node_name
from slurmflash.slurm.runner import Runner
from slurmflash.slurm.steps import Steps
from slurmflash.store import Store, open_store
from slurmflash.store.probe import probe
from slurmflash.store.records import decode

_VARIABLE = "SLURMFLASH_CHECK"
_EXIT_S = 5
_POLL_S = 0.05


def run(config: Config, allocation: Allocation | None) -> Verdict | None:
    """None on those of srun's tasks that leave the printing, and the exit status, to another."""
    if allocation and allocation.step and not config.nodes.local and int(os.environ.get("SLURM_LOCALID", 0)):
        return None  # one task checks all of its node
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    address.choose(config.agent.address, config.agent.interface, alone=True)
    probe("run.dir", config.run.dir, coordinates=True)
    with contextlib.suppress(SlurmflashError):  # if this matters, it is a finding
        open_store(config.ckpt.dir, retry_for=0, request_timeout=5).ensure()
    fresh = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    name = config.agent.name or node_name()
    if config.nodes.local:
        names = [f"{config.agent.name or 'local'}{number}" for number in range(config.nodes.local)]
        return _supervise(config, fresh, names, None)
    if allocation and config.agent.name:
        raise UsageError("under Slurm each node has its own name; leave agent.name out")
    if allocation and allocation.step is None:
        return _supervise(config, fresh, allocation.nodes, Steps.plan(allocation, config.slurm, _warn))
    if allocation:
        check_id = f"slurm-{allocation.job_id}-{allocation.requeues}-{allocation.step}"
        verdict, proposed = _take_part(config, _check_group(config, check_id, allocation.step_nodes), name)
        return verdict if proposed else None
    count = config.nodes.max or config.nodes.min or 1
    if count == 1:
        return _take_part(config, _check_group(config, fresh, [name]), name)[0]
    return _among_hosts(config, name, count)


def _check_group(config: Config, check_id: str, names: Sequence[str], count: int = 0) -> CheckGroup:
    wait, dead_after = config.check.wait, config.rdzv.dead_after
    return CheckGroup(id=check_id, names=tuple(names), count=count or len(names), wait=wait, dead_after=dead_after)


def _warn(text: str) -> None:
    print(f"slurmflash: warning: {text}", file=sys.stderr, flush=True)


def _take_part(config: Config, check_group: CheckGroup, name: str) -> tuple[Verdict, bool]:
    require_torch(config.worker.env.get("PYTHONPATH", ""))
    agent = config.agent
    own = address.choose(agent.address, agent.interface, alone=bool(config.nodes.local) or check_group.count == 1)
    interface = address.interfaces().get(own, "lo")
    environment = {"GLOO_SOCKET_IFNAME": interface, "OMP_NUM_THREADS": "1", **os.environ}
    if agent.address or agent.interface:
        environment |= {"GLOO_SOCKET_IFNAME": interface, "NCCL_SOCKET_IFNAME": f"={interface}"}
    spawner = Spawner(
        environment | config.worker.env, warm=False, preload=(), script="", warn=_warn, changed=lambda: None
    )
    try:
        return NodeCheck(config, check_group, name, own, spawner).run(_warn)
    finally:
        spawner.close()


def _among_hosts(config: Config, name: str, count: int) -> Verdict:
    """Hosts have nothing in common but `run.dir`, so their checks are numbered, and each joins the one that is open."""
    store = open_store(config.run.dir)
    numbers = [int(found[1]) for entry in store.list(CHECKS) if (found := re.fullmatch(r"hosts-(\d+)", entry))]
    number = max(numbers, default=0)
    check_id = f"hosts-{number if number and _is_open(store, f'{CHECKS}/hosts-{number}', name) else number + 1}"
    print(f"slurmflash: {name} waits for {count} hosts in {store.url(f'{CHECKS}/{check_id}')}", file=sys.stderr)
    try:
        return _take_part(config, _check_group(config, check_id, (), count), name)[0]
    except KeyboardInterrupt:
        store.put(f"{CHECKS}/{check_id}/interrupted", b"\n")
        raise


def _is_open(store: Store, folder: str, name: str) -> bool:
    if {"interrupted", "round-1", "verdict.json"}.isdisjoint(files := store.list(folder)):
        # A roll call may have closed on the answer that an earlier command left here. We stand in for that one.
        key = f"{folder}/plan-1.json"
        return "plan-1.json" not in files or name in decode(Plan, store.get(key), store.url(key)).nodes
    return False


def _supervise(config: Config, check_id: str, names: Sequence[str], steps: Steps | None) -> Verdict:
    store, key = open_store(config.run.dir), verdict_key(check_id)
    orders = json.dumps(msgspec.to_builtins((config, _check_group(config, check_id, names))))
    deadline, begun = time.monotonic() + config.check.wait, False
    nodes = Runner(__name__, names, steps, os.environ | {_VARIABLE: orders}, _warn)
    try:
        while nodes.running and store.get(key) is None:
            before = nodes.running
            nodes.poll(restart=False)
            for name in sorted(before - nodes.running):
                if (status := nodes.statuses[name]) not in tuple(Status):  # with those, it has said why itself
                    _warn(f"the check's process on {name} died: {describe_exit(status)}")
            time.sleep(_POLL_S)
            # Once one node is in, its own deadlines hold.
            if not begun and time.monotonic() > deadline + config.rdzv.dead_after:
                if not (begun := bool(store.list(f"{CHECKS}/{check_id}"))):
                    raise SlurmflashError(f"no node has begun the check within {config.check.wait:g} s (check.wait)")
        if (data := store.get(key)) is None:
            statuses = ", ".join(f"{name}: {nodes.statuses[name]}" for name in names if name in nodes.statuses)
            kind = UsageError if set(nodes.statuses.values()) == {Status.USAGE} else SlurmflashError
            raise kind(f"all nodes ended before there was a verdict (exit statuses: {statuses})")
        verdict = decode(Verdict, data, store.url(key))
        _join(nodes, {name for name in names if not verdict.nodes[name].absent})
        return verdict
    finally:
        nodes.send_signal(signal.SIGTERM)
        _join(nodes, nodes.started)
        nodes.close()


def _join(nodes: Runner, names: set[str]) -> None:
    deadline = time.monotonic() + _EXIT_S
    while nodes.running & names and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        nodes.poll(start=False)


if __name__ == "__main__":  # a node that `_supervise` has started; in a job step, without a name
    _name = sys.argv[1] if sys.argv[1:] else node_name()
    if not sys.argv[1:]:
        announce_start()
    _config, _orders = msgspec.convert(json.loads(os.environ.pop(_VARIABLE)), tuple[Config, CheckGroup])
    try:
        _take_part(_config, _orders, _name)
    except SlurmflashError as _error:
        print(f"slurmflash: error on {_name}: {_error}", file=sys.stderr)
        sys.exit(Status.USAGE if isinstance(_error, UsageError) else Status.FAILED)
    except KeyboardInterrupt:
        sys.exit(Status.STOPPED)
