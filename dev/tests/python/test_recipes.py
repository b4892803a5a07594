"""What the recipes choose, and the two for the Llama family. test_scripts.py runs those for GPT-2."""

import json
import re
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

PRETRAIN, FINETUNE = "scripts/llama_135m.sh", "scripts/llama_8b_finetune.sh"
GPT2 = ["scripts/gpt2_124m.sh", "scripts/gpt2_1558m.sh", "scripts/gpt2_7b.sh"]
SMALL = ("--device", "cpu", "-t", 8, "-b", 2, "-d", 32, "--steps", 3, "--generate", 0, "--val-batches", 2)


def plan(commands, recipe, *flags):
    return json.loads(commands.output(recipe, "--plan", "--json", *flags))


@pytest.mark.parametrize("recipe", [*GPT2, PRETRAIN, FINETUNE])
def test_a_recipe_fits_and_no_stage_sends_less(commands, recipe):
    chosen = plan(commands, recipe)
    assert chosen["bytes_per_rank"]["total"] < 75e9  # That leaves room for the libraries.
    stage1, stage3 = (plan(commands, recipe, "--stage", stage) for stage in (1, 3))
    assert chosen["wire_bytes_per_step"] == stage1["wire_bytes_per_step"] < stage3["wire_bytes_per_step"]
    assert chosen["bytes_per_rank"]["total"] < stage1["bytes_per_rank"]["total"]


def assert_trains_and_resumes(commands, recipe, *flags):
    commands.environment["RANKS"] = "2"
    commands.output(recipe, *SMALL, *flags, "--stop-after", 1)
    commands.output(recipe, *SMALL, *flags)
    out = commands.folder / "runs" / Path(recipe).stem
    events = commands.events(out)
    assert ([event["step"] for event in events["step"]], len(events["start"])) == ([1, 2, 3], 2)
    return AutoModelForCausalLM.from_pretrained(out / "model", dtype="auto")


def test_pretraining_when_scaled_down(commands, sample_file, tokenizer_folder):
    folder = re.search(r"run: data/prepare.py --preset .* --out (\S+)", commands.refusal(PRETRAIN))[1]
    commands.output("data/prepare.py", sample_file, "--out", folder, "--tokenizer", tokenizer_folder)
    sizes = ("--layers", 1, "--heads", 2, "--kv-heads", 1, "--width", 8, "--mlp-width", 12, "--vocab", 500)
    assert isinstance(assert_trains_and_resumes(commands, PRETRAIN, *sizes), LlamaForCausalLM)


def test_fine_tuning_when_scaled_down(commands, tmp_path, sample_file, tokenizer_folder):
    assert "set MODEL" in commands.refusal(FINETUNE)
    commands.environment["MODEL"] = "my model"
    assert r"--tokenizer my\ model --out runs/data/finetune" in commands.refusal(FINETUNE)

    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=500, **sizes)).save_pretrained(tmp_path / "my model")
    commands.output("data/prepare.py", sample_file, "--out", "runs/data/finetune", "--tokenizer", tokenizer_folder)
    assert assert_trains_and_resumes(commands, FINETUNE).dtype == torch.bfloat16
