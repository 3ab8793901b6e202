"""Several ranks on one GPU, over gloo. The first attempt saves three steps and dies; later ones check the load."""

import copy
import os
import signal

import torch
import torch.distributed as dist

from slurmflash import Checkpointer

dist.init_process_group("gloo")
rank = dist.get_rank()


def make(steps):
    torch.manual_seed(rank)
    layers = torch.nn.Sequential(torch.nn.Linear(1024, 1024), torch.nn.BatchNorm1d(1024), torch.nn.Dropout())
    model = torch.nn.parallel.DistributedDataParallel(layers.cuda())
    state = {"model": model, "optim": torch.optim.AdamW(model.parameters(), fused=True)}
    state |= {"strided": torch.zeros(64, 32, dtype=torch.bfloat16, device="cuda").T, "host": torch.zeros(3)}
    for step in range(1, steps + 1):
        model(torch.randn(8, 1024, device="cuda")).square().mean().backward()
        state["optim"].step()
        state["strided"] += torch.rand(32, 64, device="cuda")
        state["host"] += rank
        yield step, state
    yield 0, state


def plain(state):
    return copy.deepcopy(
        [state["model"].state_dict(), state["optim"].state_dict()["state"], state["strided"], state["host"]]
    )


ckpt = Checkpointer()
if os.environ["SLURMFLASH_ATTEMPT"] == "0":
    for step, state in make(3):
        if step:
            torch.cuda._sleep(200_000_000)  # the copy must wait for work that is still queued
            ckpt.save(step, state)
            if step == 3:
                expected = [plain(state), torch.rand(4, device="cuda")]
                state["model"](torch.randn(8, 1024, device="cuda")).sum().backward()  # none of this is in the snapshot
                state["optim"].step()
    torch.save(expected, f"expected-{rank}.pt")
    ckpt.wait_for_copy()
    print("pinned:", {view.is_pinned() for slot in ckpt._session.mappings._mapped.values() for view in slot.views[1]})
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)

((_, state),) = make(0)
step = ckpt.load(state)
torch.testing.assert_close(
    [plain(state), torch.rand(4, device="cuda")], torch.load(f"expected-{rank}.pt"), rtol=0, atol=0
)
print(f"checked step {step} from {ckpt.resumed.source}")
ckpt.close()
