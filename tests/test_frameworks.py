"""DeepSpeed, Trainer, Accelerate and Lightning on two ranks, through kills and cleared memory."""

import hashlib
import json
import os
import re
import shutil
import signal

import pytest
import torch
import yaml
from harness import SCRIPTS, until
from harness.jobs import cli, commits
from harness.remotes import places
from harness.tours import example, live, travel

from slurmflash.store import is_url, open_store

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


def with_zero(folder, stage):
    zero = {"stage": stage, "reduce_bucket_size": 1e6, "allgather_bucket_size": 1e6}
    zero |= {"stage3_gather_16bit_weights_on_model_save": True} if stage == 3 else {}
    config = {
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "zero_optimization": zero,
    }
    (file := folder / f"zero{stage}.json").write_text(json.dumps(config))
    return [*WARMUP, "--deepspeed", str(file)], {}


def with_fsdp(folder, kind):
    (file := folder / f"{kind}.json").write_text(json.dumps({"version": 2, "state_dict_type": f"{kind}_STATE_DICT"}))
    return [*WARMUP, "--fsdp", "--fsdp_config", str(file)], {}


def opens_with_from_pretrained(folder, stop):
    from transformers import AutoModelForCausalLM

    weights = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    return fingerprint(weights[name] for name in sorted(weights)) == stop.weights


@pytest.mark.parametrize("stages", [(2, 3), pytest.param((1,), marks=pytest.mark.frameworks)], ids=str)
def test_deepspeed_zero(machine, stages):
    def to_fp32(out):
        return [{"argv": [f"{out}/zero_to_fp32.py", str(out), f"{out}-fp32"], "alone": True}]

    variants = {f"zero{stage}": ([f"--stage={stage}"], {}) for stage in stages}
    for name, stop in live(machine, "deepspeed", variants, preload=["deepspeed"], afterwards=to_fp32, env=CPU).items():
        assert fingerprint(torch.load(machine.folder / f"{name}-fp32/pytorch_model.bin").values()) == stop.weights
        assert (machine.folder / name / "latest").read_text() == "global_step12"


def test_trainer(machine):
    variants = {"ddp": ([*WARMUP, "--samples=72", "--eval_strategy=epoch"], {})}  # step 9 ends an epoch
    stops = live(machine, "transformers", variants, preload=[*TRAINER, "deepspeed"], env=CPU)  # Trainer imports it
    assert opens_with_from_pretrained(machine.folder / "ddp/checkpoint-12", stops["ddp"])


@pytest.mark.frameworks
def test_trainer_with_sharded_fsdp_and_with_deepspeed(machine):
    variants = {"fsdp": with_fsdp(machine.folder, "SHARDED"), "zero2": with_zero(machine.folder, 2)}
    stops = live(machine, "transformers", variants, preload=[*TRAINER, "deepspeed"], env=CPU)
    assert (machine.folder / "fsdp/checkpoint-12/optimizer_0/.metadata").exists()
    assert (machine.folder / "zero2/checkpoint-12/global_step12").exists()
    assert opens_with_from_pretrained(machine.folder / "zero2/checkpoint-12", stops["zero2"])


@pytest.mark.frameworks
def test_trainer_with_full_fsdp_zero_3_and_accumulation(machine):
    variants = {
        "fsdp": with_fsdp(machine.folder, "FULL"),
        "zero3": with_zero(machine.folder, 3),
        "accumulating": ([*WARMUP, "--samples=72", "--gradient_accumulation_steps=2"], {}),
    }
    stops = live(machine, "transformers", variants, preload=[*TRAINER, "deepspeed"], env=CPU)
    assert opens_with_from_pretrained(machine.folder / "zero3/checkpoint-12", stops["zero3"])


@pytest.mark.frameworks
def test_accelerate_with_the_fsdp_of_its_config_file(machine):
    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "FSDP", "num_processes": 64}
    config["fsdp_config"] = FSDP | {"fsdp_state_dict_type": "SHARDED_STATE_DICT"}
    (file := machine.folder / "fsdp.yaml").write_text(yaml.safe_dump(config))
    preload = ["accelerate", "torch.distributed.checkpoint"]
    stops = live(machine, "accelerate", {"out": ([], {})}, f"worker.accelerate_config={file}", preload=preload)
    assert stops["out"].find("training as FSDP")


def test_lightning(machine):
    stops = live(machine, "lightning", {"out": ([], {})}, preload=[])
    names = sorted(path.name for path in (machine.folder / "out").glob("*.ckpt"))
    assert len(names) == 3 and "last.ckpt" in names, "the best two, and no last-v1.ckpt"
    assert os.path.exists(stops["out"].find("^best (.*)")[0])


@pytest.mark.frameworks
def test_distilgpt2_through_the_loss_of_a_node(machine, monkeypatch):
    """The node that is lost has rank 0, and so all of the weights. They come back from its mirror."""
    from huggingface_hub import snapshot_download

    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # sums depend on it
    model = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    script = [example("transformers"), f"--model={model}", "--steps=2", "--per_device_train_batch_size=1"]
    preload = f"worker.preload=[{','.join(TRAINER)}]"
    stock = ["--out=reference", "--stock", "--save_strategy=no"]
    reference = machine.run("nodes.local=2", preload, "--", *script, *stock, run_dir=machine.folder / "first").wait()

    def start(name):
        words = [
            "nodes.max=2",
            f"agent.name={name}",
            f"ckpt.shm_dir={machine.shm / name}",
            "rdzv.dead_after=6",
            preload,
        ]
        return machine.run(*words, "agent.address=127.0.0.1", "--", SCRIPTS / "held.py", "1", *script, "--out=out")

    first, second = start("a"), start("b")
    jobs = {"a": first, "b": second}
    until(lambda: first.events("mirrored"), lambda: first.console, 200)
    (lost,) = [name for name, job in jobs.items() if job.find("step 1 loss")]
    jobs.pop(lost).kill()
    shutil.rmtree(machine.shm / lost)
    assert not list(machine.folder.glob("out/checkpoint-*")), "nothing has reached storage"
    jobs["c"] = start("c")
    console = "".join(job.wait(timeout=200).console for job in jobs.values())
    assert {(e["step"], e["source"]) for e in first.events("restore")} == {(1, "peer")}
    assert re.findall(r"step 2 loss .*", console) == reference.find(r"step 2 loss .*")
    assert f"weights {reference.weights}" in console
    assert opens_with_from_pretrained(machine.folder / "out/checkpoint-2", reference)
    assert (machine.folder / "out/checkpoint-2/tokenizer.json").exists()


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["deepspeed", "transformers", "accelerate", "lightning"])
def test_under_torchrun(machine, name):
    def stop(out, *words, **more):
        return {"argv": [example(name), f"--out={machine.folder / out}", "--steps=8", "--save-steps=4", *words], **more}

    stops = [stop("reference", "--stock"), stop("out", kill=6), stop("out")]
    reference, _, resumed = travel(machine, stops, torchrun=True, env=CPU)
    assert resumed.resumed == [(6, "memory")] and resumed.weights == reference.weights


@pytest.mark.frameworks
@pytest.mark.parametrize("name", ["deepspeed", "transformers", "accelerate", "lightning"])
@places("s3", "sftp", "bucket-mount")
def test_a_stop_saves_to_remote_storage_and_the_next_job_goes_on(machine, name, place):
    url = place
    words = ["nodes.local=2", f"ckpt.dir={url}", "--", example(name), "--save-steps=1000", "--memory-steps=5"]
    out = f"--out={url if name == 'lightning' or not is_url(url) else 'out'}"
    job = machine.run(*words, out, "--steps=900", *(WARMUP if name == "transformers" else []), env=CPU)
    job.expect("step 7 loss")
    job.process.send_signal(signal.SIGTERM)
    last = int(job.wait(3).find(r"step (\d+) loss")[-1])
    (step,) = (commit["step"] for commit in commits(url))
    assert step in (last // 5 * 5, (last - 1) // 5 * 5)  # the signal may come between a step's line and its save
    shown = {"deepspeed": "latest", "transformers": f"checkpoint-{step}/model.safetensors", "lightning": "last.ckpt"}
    assert open_store(url).size(shown.get(name, f"step_{step}/optimizer.bin"))
    more = [f"--steps={step + 3}", *(WARMUP if name == "transformers" else [])]
    resumed = machine.run(f"ckpt.shm_dir={machine.shm}/new", *words, out, *more, env=CPU).wait()
    assert {(e["step"], e["source"]) for e in resumed.events("restore")} == {(step, "storage")}
    reference = machine.run(*words, "--out=reference", "--stock", *more, run_dir=machine.folder / "other", env=CPU)
    assert resumed.weights == reference.wait().weights


@pytest.mark.frameworks
def test_accelerate_config_for_deepspeed_and_bad_files(machine):
    from slurmflash.integrations.accelerate_launch import variables

    config = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "DEEPSPEED", "mixed_precision": "bf16"}
    (file := machine.folder / "ds.yaml").write_text(yaml.safe_dump(config | {"deepspeed_config": {"zero_stage": 3}}))
    found = variables(str(file))
    assert (found["ACCELERATE_DEEPSPEED_ZERO_STAGE"], found["ACCELERATE_MIXED_PRECISION"]) == ("3", "bf16")
    assert found["ACCELERATE_USE_DEEPSPEED"] == "true" and "MASTER_PORT" not in found
    file.write_text(yaml.safe_dump(config | {"zero": 3}))
    for path, why in [(file, "unknown keys"), ("absent.yaml", "is not a file")]:
        done = cli("run", f"worker.accelerate_config={path}", "--", example("accelerate"), cwd=machine.folder)
        assert done.returncode == 2 and why in done.stderr and "Traceback" not in done.stderr
