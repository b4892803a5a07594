"""--quantize nf4 against bitsandbytes and PEFT."""

import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from prepared import edit_json
from test_finetune import FINETUNE, ON_CPU, write_conversations
from test_llama import (
    TRAIN,
    Model,
    assert_steps_alike,
    loss_of,
    open_without_warning,
    train,
    write_model,
    write_tokens,
)
from test_lora import ALL, EXPORTS, distance, open_adapter, write_adapter, write_gpt2
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

QUANTIZED = ("-e", "base", "--adapter", "adapter", "--quantize", "nf4", *TRAIN)
LLAMA = {"hidden_size": 64, "num_attention_heads": 4, "intermediate_size": 192, "attention_bias": True}


def write_base(folder, family):
    if family == "llama":
        return write_model(folder, Model("llama", LLAMA, dtype=torch.bfloat16))
    return write_gpt2(folder, heads=2, width=64)


@torch.no_grad()
def round_frozen_matrices(model):
    for name, weight in model.named_parameters():
        if name.endswith("base_layer.weight"):
            matrix = weight.T if model.config.model_type == "gpt2" else weight
            matrix.copy_(dequantize_4bit(*quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")))


@pytest.mark.parametrize(("family", "ranks"), [("gpt2", 2), ("llama", 3)])
def test_eight_steps_agree_with_peft_and_the_exports_are_for_the_original(commands, tmp_path, family, ranks):
    base, batches = write_base(tmp_path / "base", family), write_tokens(tmp_path)
    peft = write_adapter(base, tmp_path / "adapter", r=5, lora_alpha=7, **ALL)
    round_frozen_matrices(peft)
    events = commands.train(*QUANTIZED, *EXPORTS, ranks=ranks)
    assert_steps_alike(events, *train(peft, batches))

    over_original = open_adapter(tmp_path / "exported")
    assert distance(open_without_warning(tmp_path / "merged"), over_original, batches[0]) < 1e-4
    assert distance(over_original, peft, batches[0]) > 1e-2

    four_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)
    theirs = AutoModelForCausalLM.from_pretrained(base, quantization_config=four_bits, dtype=torch.float32)
    theirs = PeftModel.from_pretrained(theirs, tmp_path / "exported")
    for layer in theirs.modules():
        layer.training = isinstance(layer, Linear4bit)  # Otherwise some CPUs get a kernel that multiplies in bf16.
    assert loss_of(theirs, batches[0]).item() == pytest.approx(events["val"][-1]["loss"], abs=2e-5, rel=0)


def test_the_bits_hold_across_stages_ranks_and_a_resume(commands, tmp_path):
    write_adapter(write_base(tmp_path / "base", "llama"), tmp_path / "adapter", r=2, **ALL)
    write_tokens(tmp_path)
    flags = (*QUANTIZED, "--precision", "bf16")
    alone = commands.train(*flags, "--stage", 0)["end"][0]["state_hash"]
    commands.output("train_gpt", *flags, "-o", "run", "--stop-after", 3, "--recompute", "block", ranks=3)
    assert "over frozen blocks in 4 bits" in commands.output("train_gpt", "-o", "run", "--resume", "-z", 2, ranks=2)
    assert commands.events("run")["end"][-1]["state_hash"] == alone
    assert commands.train(*flags, "--quantize", "none")["end"][0]["state_hash"] != alone
    # An older release would go on over the whole base, so it must refuse the checkpoint.
    assert json.loads((tmp_path / "run/checkpoints/step_00000008/manifest.json").read_text())["format_version"] == 3


def test_finetune_takes_the_flag_and_names_it_for_a_model_that_is_quantised(commands, tmp_path, chat_folder):
    write_conversations(tmp_path / "chat.jsonl", [3, 9, 5, 7] * 5)
    tokens = {"vocab_size": 502, "max_position_embeddings": 256, "bos_token_id": 0, "eos_token_id": 501}
    write_model(chat_folder, Model("llama", LLAMA | tokens))
    edit_json(shutil.copytree(chat_folder, tmp_path / "chat-bnb-4bit") / "config.json", quantization_config={"bits": 4})

    refusal = commands.refusal(FINETUNE, "chat-bnb-4bit", "chat.jsonl", *ON_CPU, "-x", 2, "-o", "run")
    words = refusal.partition("finetune.sh chat ")[2].split()
    assert words[-4:] == ["--lora-rank", "16", "--quantize", "nf4"]
    assert "over a base in 4 bits" in commands.output(FINETUNE, "chat", *words)
    assert commands.events("run")["start"][0]["settings"]["quantize"] == "nf4"
