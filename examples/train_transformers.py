"""Trains GPT-2 with Hugging Face's Trainer. The lines for slurmflash are marked "flash:".

    slurmflash run nodes.local=2 -- examples/train_transformers.py                   a tiny one, from scratch
    slurmflash run nodes.local=2 -- examples/train_transformers.py --model distilbert/distilgpt2

Any other option is one of TrainingArguments, such as --fsdp, --deepspeed FILE or --save_total_limit 2.
"""

import argparse
import os
from pydoc_data.topics import topics

import on_cpu
import torch
import toy
import transformers
from transformers.trainer_utils import get_last_checkpoint

from slurmflash.integrations.transformers import enable  # flash:


class Losses(transformers.TrainerCallback):
    def on_log(self, args, state, control, logs, **_):
        if state.is_world_process_zero and "loss" in logs:
            print(f"step {state.global_step} loss {logs['loss']!r}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--out", default="runs/transformers")
    parser.add_argument("--model", help="on the hub, or a folder")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-steps", type=int, default=20)
    parser.add_argument("--memory-steps", type=int, default=1)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--stock", action="store_true", help="without slurmflash")
    args, more = parser.parse_known_args()

    with_deepspeed = "--deepspeed" in more or "ACCELERATE_USE_DEEPSPEED" in os.environ
    if with_deepspeed:
        on_cpu.deepspeed()
    on_cpu.accelerate(sharded=with_deepspeed or "--fsdp" in more or "ACCELERATE_USE_FSDP" in os.environ)
    words = [f"--output_dir={args.out}", f"--max_steps={args.steps}", f"--save_steps={args.save_steps}"]
    words += [f"--per_device_train_batch_size={toy.BATCH}", "--logging_steps=1", "--disable_tqdm=true", *more]
    (training,) = transformers.HfArgumentParser(transformers.TrainingArguments).parse_args_into_dataclasses(words)

    transformers.set_seed(0)
    text, tokenizer = "\n".join(topics.values())[:200_000], None
    if args.model:
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model, tokens = (
            transformers.AutoModelForCausalLM.from_pretrained(args.model),
            tokenizer.encode(text, verbose=False),
        )
    else:
        sizes = {"n_embd": args.width, "n_layer": args.layers, "n_head": 4, "n_positions": toy.CONTEXT}
        config = transformers.GPT2Config(vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes)
        model, tokens = transformers.GPT2LMHeadModel(config), list(text.encode())
    rows = [{"input_ids": row, "labels": row} for row in torch.tensor(tokens).unfold(0, toy.CONTEXT, toy.CONTEXT)]
    trainer = transformers.Trainer(
        model,
        training,
        data_collator=transformers.default_data_collator,
        train_dataset=rows[: args.samples],
        eval_dataset=rows[-16:],
        processing_class=tokenizer,
        callbacks=[Losses()],
    )
    trainer.remove_callback(transformers.PrinterCallback)

    if args.stock:
        trainer.train(get_last_checkpoint(args.out) if os.path.isdir(args.out) else None)
    else:
        enable(trainer, memory_steps=args.memory_steps)  # flash:
        trainer.train()

    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    if trainer.is_world_process_zero():
        print("best", trainer.state.best_model_checkpoint)
        print("weights", toy.fingerprint(weights[name] for name in sorted(weights)))


if __name__ == "__main__":
    main()
