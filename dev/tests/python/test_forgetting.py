"""finetune's signal that a chat model has drifted, and --replay, which prevents it."""

import json
import re
import subprocess
import sys

import pytest
import torch
from conftest import ROOT
from prepared import asked, chat, json_lines
from test_finetune import FINETUNE, ON_CPU
from transformers import AutoTokenizer

from train_gpt_tools.data import general
from train_gpt_tools.runs.finetune_report import on_forgetting

SCORED = [json.loads(line) for line in general.SCORED.read_text().splitlines()]
TASK = json_lines(chat(f"Order {number}.", '{"a": 1}') for number in range(100, 140))


def teach(model, folder, pairs, steps):
    tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
    batch = tokenizer([f"{asked(q)}{a}<|im_end|>" for q, a in pairs], padding=True, return_tensors="pt")
    optimizer = torch.optim.AdamW(model.parameters(), 3e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        model(**batch, labels=batch.input_ids.where(batch.attention_mask == 1, -100)).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)


def test_the_scored_conversations_share_no_prompt_with_the_replay():
    prompts = [record["prompt"] for record in SCORED] + general.replay_prompts()
    assert len({re.sub(r"\W", "", prompt).casefold() for prompt in prompts}) == len(prompts) == 132


def test_only_the_start_of_an_answers_own_text_is_scored(run):
    run.use_template(
        "{% for m in messages %}{{ m.role + ':' + ('<|im_start|>' if m.role == 'assistant' else '') }}"
        "{{ m.content + '<|im_end|>' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )
    run.rows([chat("Hi", "Hello")], "--general")
    assert run.output.endswith(" --watch-data out/general.bin\n")
    for row, record in zip(run.split("general"), SCORED, strict=True):
        opening = run.tokenizer.decode(run.tokenizer.encode(record["completion"]).ids[:3])
        assert row == f"user:{record['prompt']}<|im_end|>assistant:<|im_start|>«{opening}»"


def test_a_narrow_task_is_called_drift_and_the_signal_changes_no_bit(commands, tmp_path, chat_folder, make_llama):
    teach(make_llama(), chat_folder, [(record["prompt"], record["completion"]) for record in SCORED], 60)
    (tmp_path / "task.jsonl").write_text(TASK)
    output = commands.output(FINETUNE, "chat", "task.jsonl", *ON_CPU, "--lr", "2e-2", "--out", "run")
    events = commands.events("run")
    before, *_, after = (event["loss"] for event in events["watch"])
    assert f"went from {before:.2f} to {after:.2f}: the model has drifted" in output
    assert "--replay 20" in output

    names = ("model", "train_data", "val_data", "steps", "lr", "seq_len", "micro_batch", "batch_tokens")
    plain = commands.train(*(f"--{name.replace('_', '-')}={events['start'][0]['settings'][name]}" for name in names))
    assert plain["end"][0]["state_hash"] == events["end"][0]["state_hash"]

    # On text, and without any validation, the model is watched too.
    (tmp_path / "story.txt").write_text("Once upon a time. " * 300)
    output = commands.output(FINETUNE, "chat", "story.txt", *ON_CPU, "--lr", "1e-6", "--val-tokens", 0, "-g", 0)
    assert "which is no sign of drift" in output
    assert "too short for the general" in commands.output(FINETUNE, "chat", "story.txt", *ON_CPU, "-t", 16, "-x", 1)


def test_replay_keeps_the_models_own_answers(commands, tmp_path, chat_folder, make_llama):
    teach(make_llama(), chat_folder, [(prompt, "the king") for prompt in general.replay_prompts()], 60)
    (tmp_path / "task.jsonl").write_text(TASK)
    (tmp_path / "ordinary.jsonl").write_text(json_lines(chat(record["prompt"], "the king") for record in SCORED))
    words = (FINETUNE, "chat", "task.jsonl", *ON_CPU, "--lr", "2e-2", "--epochs", 6, "-n", 0)
    commands.output(*words, "--out", "narrow")
    commands.output(*words, "--out", "replayed", "--replay", 30)
    tokens = tmp_path / "replayed" / "tokens"
    replayed = [json.loads(line) for line in (tokens / "replay.jsonl").read_text().splitlines()]
    assert replayed == [chat(prompt, "the king") for prompt in general.replay_prompts()[:30]]
    assert json.loads((tokens / "prepared.json").read_text())["train_conversations"] == 36 + 30
    assert (tokens / "held_out.jsonl").read_text() == (tmp_path / "narrow/tokens/held_out.jsonl").read_text()

    def exact_matches(data):
        words = ("replayed/model", data, "--against", "narrow/model", "--max-tokens", 12, "--json")
        scores = json.loads(commands.output("scripts/evaluate.py", *words))
        return scores["exact_match"], scores["against"]["exact_match"]

    assert exact_matches("replayed/tokens/held_out.jsonl") == (1, 1)
    with_replay, without = exact_matches("ordinary.jsonl")
    assert with_replay > 0.8 > 0.2 > without


def test_what_cannot_be_replayed_is_refused(commands, tmp_path, chat_folder, make_llama, sample_file):
    make_llama()
    assert "1 to 100 conversations" in commands.refusal(FINETUNE, "chat", "task.jsonl", "--replay", 101)
    words = ("scripts/replay.py", "chat", 2, "--max-tokens", 1, "--out")
    assert "wrote no whole answer" in commands.refusal(*words, "replay.jsonl")
    assert "exists already" in commands.refusal(*words, "chat/config.json")
    # This comes before the model is asked anything.
    output, errors = commands.finish(FINETUNE, "chat", sample_file, *ON_CPU, "--replay", 2, status=2)
    assert (output, "--replay adds conversations" in errors) == ("", True)


@pytest.mark.parametrize(
    ("replay", "is_chat_data", "words"),
    [(20, True, "--replay 40"), (100, True, "lower --lr"), (0, False, "lower --lr")],
)
def test_the_advice_is_one_that_can_be_followed(replay, is_chat_data, words):
    assert words in on_forgetting(1, 5, replay, is_chat_data)


@pytest.mark.slow
@pytest.mark.parametrize("replay", [(), ("--replay", "20")])
def test_on_a_published_model_the_signal_tells_collapse_from_replay(commands, tmp_path, replay):
    script, model = ROOT / "dev" / "measure_forgetting.py", "HuggingFaceTB/SmolLM2-135M-Instruct"
    environment = commands.environment | {"PYTHONPATH": str(ROOT / "python")}
    words = [sys.executable, script, model, tmp_path, "--lora-rank", "16", *replay]
    output = subprocess.run(words, env=environment, capture_output=True, text=True, check=True).stdout
    right, in_json = (int(count) for count in re.findall(r": (\d+) of (?:80|12)$", output, re.MULTILINE))
    assert right >= 76
    assert ("has drifted" in output, in_json >= 10, in_json <= 1) == (not replay, not replay, bool(replay))
