"""What scripts/finetune.sh asks of the trainer. A stand-in records the flags, so GPUs' defaults are tested too."""

import json
from pathlib import Path

import pytest
from prepared import header_of, json_lines, read_all, read_rows

FINETUNE = "scripts/finetune.sh"
EXAMPLE = Path(__file__).resolve().parents[2] / "data" / "chat_example.jsonl"
STAND_IN = """#!/bin/sh
if [ "$4" = --plan ]; then echo "device: $6, as asked"; else printf '%s\\n' "$@" > asked.txt; fi
"""


@pytest.fixture
def finetune(commands, tmp_path):
    """Returns the flags that the trainer got. As there, the last of a repeated flag counts."""
    (tmp_path / "launcher").write_text(STAND_IN)
    (tmp_path / "launcher").chmod(0o755)
    commands.environment |= {"LAUNCH": "./launcher", "TRAIN_GPT": "./launcher"}

    def run(*words, device="cpu"):
        commands.output(FINETUNE, *words, "--device", device, "--out", "run")
        flags = (tmp_path / "asked.txt").read_text().splitlines()[3:]
        return dict(zip(flags[::2], flags[1::2], strict=True))

    return run


def write_config(folder, **settings):
    """The script reads no weights, so an empty index stands for them."""
    (folder / "config.json").write_text(json.dumps({"model_type": "llama", "hidden_size": 576} | settings))
    (folder / "model.safetensors.index.json").write_text("{}")


def write_conversations(path, count):
    path.write_text(json_lines({"prompt": f"Say {number}.", "completion": str(number)} for number in range(count)))


@pytest.mark.parametrize(
    ("count", "device", "rows", "micro_batch", "batch", "steps"),
    [(1, "cpu", 1, 1, 1, 3), (20, "cpu", 18, 1, 2, 27), (600, "cpu", 540, 4, 8, 203), (600, "cuda", 540, 2, 16, 102)],
)
def test_conversations_get_three_epochs(
    finetune, tmp_path, chat_folder, count, device, rows, micro_batch, batch, steps
):
    write_config(chat_folder)
    write_conversations(tmp_path / "chat.jsonl", count)
    asked = finetune("chat", "chat.jsonl", device=device)
    train_rows = read_rows(tmp_path / "run" / "tokens", "train")
    assert len(train_rows) == rows
    numbers = [int(asked[flag]) for flag in ("--micro-batch", "--batch-tokens", "--steps")]
    assert numbers == [micro_batch, batch * (len(train_rows[0]) - 1), steps]
    assert (asked["--model"], asked["--lr"], asked["--export"]) == ("chat", "1e-4", "run/model")
    assert asked.get("--val-data") == ("run/tokens/val_000000.bin" if count > 1 else None)
    assert not {"--seq-len", "-n", "--checkpoint-every"} & set(asked)


def test_each_flag_reaches_its_program(finetune, tmp_path, chat_folder):
    write_config(chat_folder, hidden_size=4096, max_position_embeddings=8192)
    for_prepare = ("--pack", "--chat-template=plain", "--val-tokens", 0)
    asked = finetune("chat", EXAMPLE, *for_prepare, "--epochs", 5, "-t", 256, "-b", 2, "--batch-tokens", 512)
    tokens = tmp_path / "run" / "tokens"
    assert header_of(tokens / "train_000000.bin")[3] == 256
    assert "Assistant:" in (tokens / "chat_template.jinja").read_text()
    rows = len(read_rows(tokens, "train"))
    assert rows < 35
    assert (asked["--micro-batch"], asked["--lr"], int(asked["--steps"])) == ("2", "1e-5", (5 * rows + 1) // 2)
    assert not {"--pack", "--val-tokens", "--epochs", "--val-data"} & set(asked)


def test_text_in_another_field_for_a_llama(finetune, tmp_path, chat_folder, tokens_of):
    write_config(chat_folder, max_position_embeddings=64)
    (tmp_path / "notes.jsonl").write_text(json_lines([{"my body": "the king and the queen"}] * 2000))
    asked = finetune("chat", "notes.jsonl", "--field", "my body")
    assert read_all(tmp_path / "run" / "tokens") == [*tokens_of("the king and the queen")[1:], 0] * 2000
    assert (asked["--seq-len"], asked["--micro-batch"], asked["--val-every"]) == ("64", "2", "25")
    assert "--field" not in asked


def test_a_llama_without_a_tokenizer_does_not_get_gpt2s(finetune, commands, tmp_path, chat_folder):
    (tmp_path / "bare").mkdir()
    write_config(tmp_path / "bare")
    assert "with --tokenizer" in commands.refusal(FINETUNE, "bare", EXAMPLE)
    assert finetune("bare", EXAMPLE, "--tokenizer", chat_folder)["--model"] == "bare"
