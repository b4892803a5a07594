"""SmolLM2 as the hub serves it, against transformers. With `pytest -s`, these print both sides' figures."""

import json
import os
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from prepared import PREPARE, read_split
from test_chat_training import labelled, loss_and_norm
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.slow


def served(name):
    return snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"], ignore_patterns="*/*")


def test_the_loss_on_text(commands, tmp_path, sample_file):
    folder, text = served("HuggingFaceTB/SmolLM2-135M"), Path(os.environ.get("TINY_SHAKESPEARE", sample_file))
    commands.output(PREPARE, text.resolve(), "--tokenizer", folder, "--out", "tokens")
    flags = ("-j", "tokens/val*.bin", "-b", 1, "-t", 256, "--val-batches", 2, "--val-from-start", "-x", 0, "-g", 0)
    ours = commands.train("-e", folder, *flags, ranks=2)["val"][0]["loss"]

    tokens = torch.tensor(read_split(tmp_path / "tokens", "val")[:513])
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens[:-1].view(2, 256)).logits
    theirs = torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), tokens[1:]).item()
    print(f"loss: transformers {theirs:.7f}, train_gpt {ours:.7f}")
    assert ours == pytest.approx(theirs, abs=1e-4, rel=0)


def test_one_step_on_conversations(commands, sample_file):
    folder, example = served("HuggingFaceTB/SmolLM2-135M-Instruct"), sample_file.with_name("chat_example.jsonl")
    commands.output(PREPARE, example, "--tokenizer", folder, "--seq-len", 72, "--val-tokens", 0, "--out", "rows")
    flags = ("-i", "rows/train*.bin", "--no-shuffle", "-b", 2, "-d", 4 * 72, "-x", 1, "-g", 0)
    (ours,) = commands.train("-e", folder, *flags, ranks=2)["step"]

    # transformers gives the pad token's embedding no gradient, and this model pads with the end of a turn.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, pad_token_id=None)
    conversations = [json.loads(line)["messages"] for line in example.read_text().splitlines()[:4]]
    batch = labelled(AutoTokenizer.from_pretrained(folder), conversations, 72)
    loss, norm = loss_and_norm(model, batch)
    print(f"loss: transformers {loss:.7f}, train_gpt {ours['loss']:.7f}")
    print(f"gradient norm: transformers {norm:.6f}, train_gpt {ours['grad_norm']:.6f}")
    assert ours["counted_tokens"] == (batch["labels"] != -100).sum()
    assert ours["loss"] == pytest.approx(loss, abs=1e-4, rel=0)
    assert ours["grad_norm"] == pytest.approx(norm, abs=1e-3, rel=0)
