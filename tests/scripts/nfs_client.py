"""One of two clients of a real NFS server; see tests/testbed/realnfs."""

import os
import sys
import time
from pathlib import Path

from slurmflash.store import open_store

me, nfs, sync = os.environ["CLIENT"], os.environ["NFS"], Path(os.environ["SYNC"])
store = open_store(nfs)


def meet(name):
    (sync / f"{name}.{me}").touch()
    deadline = time.monotonic() + 120
    while len(list(sync.glob(f"{name}.*"))) < 2:
        assert time.monotonic() < deadline, f"waited 120 s for the other client at {name}"
        time.sleep(0.02)


store.stamp(f"beats/{me}", b"1")
meet("started")
if me == "A":
    assert store.get("beats/late") is None and store.list("folder") == {} and store.get("beats/B") == b"1"
meet("looked")
if me == "B":
    store.put("beats/late", b"x")
    store.put("folder/file", b"y")
    store.stamp("beats/B", b"2")
meet("written")
if me == "A":
    print("stat is blind:", not os.path.exists(f"{nfs}/beats/late"))
    assert (store.get("beats/late"), store.get("folder/file"), store.get("beats/B")) == (b"x", b"y", b"2")
meet("seen")
print("won", *[race for race in range(20) if store.create(f"races/{race}", me.encode())], flush=True)

fails_once = 'test "$SLURMFLASH_ATTEMPT$RANK" != 01'
settings = [f"run.dir={nfs}/run", "nodes.max=2", f"agent.name={me}", "agent.interface=vec0", "rdzv.timeout=100"]
os.execv(sys.executable, [sys.executable, "-m", "slurmflash", "run", *settings, "--", "sh", "-c", fails_once])
