#!/usr/bin/env python3
"""One epoch of TRL's SFTTrainer on the CPU, with the loss on the completions. It writes OUT/metrics.jsonl.

    dev/bench/sft.py MODEL_FOLDER chat.jsonl --micro-batch 1 --accumulate 8 --out runs/trl

A step is timed from its first forward pass to the end of its update, so reading and logging are left out.
"""

import argparse
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "twin"))

from failure import Parser, require, run_main
from twin import cores


def parse() -> argparse.Namespace:
    parser = Parser(__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder with a chat template")
    parser.add_argument("data", type=Path, help='JSON Lines, with lists of messages as "prompt" and "completion"')
    parser.add_argument("--out", type=Path, required=True, help="a folder for the results")
    parser.add_argument("--micro-batch", type=int, default=1, help="conversations, padded to the longest (1)")
    parser.add_argument("--accumulate", type=int, default=8, help="micro-batches a step (8)")
    parser.add_argument("--precision", choices=("fp32", "bf16"), default="fp32", help="bf16 keeps fp32 weights (fp32)")
    parser.add_argument(
        "--lora-rank", type=int, default=0, help="train PEFT's adapters on every block matrix (0: none)"
    )
    parser.add_argument("--compile", action="store_true", help="use torch.compile")
    return parser.parse_args()


def train(options: argparse.Namespace) -> list[dict[str, Any]]:
    """Returns the steps' events."""
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    steps: list[dict[str, Any]] = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            steps.append({"event": "step", "step": len(steps) + 1, "counted_tokens": 0, "computed_tokens": 0})
            self.start = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            steps[-1]["seconds"] = time.perf_counter() - self.start

    class CountingTrainer(SFTTrainer):
        def training_step(self, model: Any, inputs: Any, *rest: Any, **named: Any) -> Any:
            steps[-1]["counted_tokens"] += int((inputs["labels"] != -100).sum())
            steps[-1]["computed_tokens"] += inputs["input_ids"].numel()
            return super().training_step(model, inputs, *rest, **named)

    torch.set_num_threads(cores())
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32, attn_implementation="sdpa")
    if options.compile:
        # The blocks share one compilation, and it serves every length. Each new length would otherwise need its own.
        for module in model.modules():
            if type(module).__name__ in model._no_split_modules:
                module.compile(dynamic=True)
    settings = SFTConfig(
        output_dir=str(options.out),
        use_cpu=True,
        num_train_epochs=1,
        per_device_train_batch_size=options.micro_batch,
        gradient_accumulation_steps=options.accumulate,
        completion_only_loss=True,
        max_length=None,  # The default would cut the long conversations.
        bf16=options.precision == "bf16",
        gradient_checkpointing=False,  # It would save memory at the cost of time.
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    lora = None
    if options.lora_rank:
        lora = LoraConfig(task_type="CAUSAL_LM", r=options.lora_rank, lora_alpha=32, target_modules="all-linear")
    trainer = CountingTrainer(
        model=model,
        args=settings,
        train_dataset=Dataset.from_list([json.loads(line) for line in options.data.read_text().splitlines()]),
        processing_class=AutoTokenizer.from_pretrained(options.model),
        callbacks=[Timer()],
        peft_config=lora,
    )
    trainer.train()
    trainer.save_model(str(options.out / "model"))
    return steps


def main() -> int:
    options = parse()
    require("trl")
    require("peft")
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS=str(cores()))
    events = [{"event": "start", "device": "cpu"}, *train(options)]
    (options.out / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return 0


if __name__ == "__main__":
    run_main(main)
