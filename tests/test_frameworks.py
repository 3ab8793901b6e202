"""DeepSpeed, Trainer, Accelerate and Lightning on two ranks, through kills and cleared memory."""

import hashlib
import os

import pytest
import torch
import yaml
from harness.tours import live

pytestmark = pytest.mark.slow
CPU = {"DS_ACCELERATOR": "cpu"}
TRAINER = ["transformers.trainer", "transformers.models.gpt2.modeling_gpt2", "torch.distributed.checkpoint"]
WARMUP = ["--lr_scheduler_type=constant_with_warmup", "--warmup_steps=20", "--learning_rate=3e-3"]
FSDP = {"fsdp_version": 2, "fsdp_reshard_after_forward": True, "fsdp_cpu_ram_efficient_loading": False}


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def fingerprint(tensors):
    return hashlib.sha256(b"".join(tensor.detach().float().numpy().tobytes() for tensor in tensors)).hexdigest()[:16]


def test_deepspeed_zero_1_2_and_3(machine):
    def to_fp32(out):
        return [{"argv": [f"{out}/zero_to_fp32.py", str(out), f"{out}-fp32"], "alone": True}]

    variants = {f"zero{stage}": ([f"--stage={stage}"], {}) for stage in (1, 2, 3)}
    for name, stop in live(machine, "deepspeed", variants, preload=["deepspeed"], afterwards=to_fp32, env=CPU).items():
        assert fingerprint(torch.load(machine.folder / f"{name}-fp32/pytorch_model.bin").values()) == stop.weights
        assert (machine.folder / name / "latest").read_text() == "global_step12"


def test_accelerate_with_the_fsdp_of_its_config_file(machine):
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 64}
    config["fsdp_config"] = FSDP | {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}
    (file := machine.folder / "fsdp.yaml").write_text(yaml.safe_dump(config))
    preload = ["accelerate", "torch.distributed.checkpoint"]
    stops = live(machine, "accelerate", {"out": ([], {})}, f"worker.accelerate_config={file}", preload=preload)
    assert stops["out"].find("training as FSDP")


def test_lightning(machine):
    stops = live(machine, "lightning", {"out": ([], {})}, preload=["lightning"])
    names = sorted(path.name for path in (machine.folder / "out").glob("*.ckpt"))
    assert len(names) == 3 and "last.ckpt" in names, "the best two, and no last-v1.ckpt"
    assert os.path.exists(stops["out"].find("^best (.*)")[0])
