"""evaluate, held against train_gpt's loss and against transformers' answers, on tiny random models."""

import json
import shlex

import pytest
import torch
from prepared import PREPARE, asked, chat, edit_json, json_lines
from test_lora import write_adapter
from transformers import AutoTokenizer

EVALUATE = "scripts/evaluate.py"
ONLY_VALIDATE = ("--steps", 0, "--generate", 0, "--micro-batch", 1, "--val-batches", 999)


def figures(commands, *words):
    return json.loads(commands.output(EVALUATE, *words, "--json"))


def answers_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def train_gpts_loss(commands, model, data, *flags, adapter=()):
    commands.output(PREPARE, data, "--tokenizer", model, *adapter, "--val-tokens", 0, "--out", "tokens")
    scoring = ("--model", model, *adapter, "--val-data", "tokens/train*.bin", *ONLY_VALIDATE, *flags)
    return commands.train(*scoring)["val"][0]["loss"]


def test_the_loss_is_train_gpts_for_a_model_and_for_an_adapter(commands, tmp_path, chat_folder, make_llama):
    make_llama()
    write_adapter(chat_folder, tmp_path / "adapter")
    records = [chat(f"Say {n}.", "the king " * (n + 1), "And?", "she was", system="Be brief.") for n in range(9)]
    (tmp_path / "chat.jsonl").write_text(json_lines([*records, chat("No answer.")]))
    words = ("chat", "chat.jsonl", "--adapter", "adapter", "--against", "chat", "--max-tokens", 2, "--json")
    output, errors = commands.finish(EVALUATE, *words)
    scores = json.loads(output)
    assert "1 of the 10 records are left out" in errors
    assert scores["records"] == scores["against"]["records"] == 9
    with_adapter = train_gpts_loss(commands, "chat", "chat.jsonl", adapter=("--adapter", "adapter"))
    assert scores["loss"] == pytest.approx(with_adapter, abs=1e-4)
    assert scores["against"]["loss"] == pytest.approx(train_gpts_loss(commands, "chat", "chat.jsonl"), abs=1e-4)
    assert abs(scores["loss"] - scores["against"]["loss"]) > 1e-2


def test_answers_are_those_of_one_prompt_at_a_time(commands, tmp_path, chat_folder, make_llama):
    model, tokenizer = make_llama(), AutoTokenizer.from_pretrained(chat_folder)
    with torch.no_grad():
        model.lm_head.weight[501] *= 6  # Some answers then stop.
    model.save_pretrained(chat_folder)
    questions = [f"Say {'the ' * (n % 7)}{n}." for n in range(20)]
    expected = []
    for question in questions:
        prompt = torch.tensor([tokenizer.encode(asked(question))])
        tokens = model.generate(prompt, max_new_tokens=12, do_sample=False)[0, prompt.shape[1] :].tolist()
        expected.append((tokenizer.decode([token for token in tokens if token != 501]).strip(), tokens[-1] == 501))
    assert 2 < sum(stopped for _, stopped in expected) < 18

    # Every second record expects what the model will say.
    wanted = [answer if n % 2 and answer else "other" for n, (answer, _) in enumerate(expected)]
    (tmp_path / "faq.json").write_text(json.dumps([{"q": q, "a": a} for q, a in zip(questions, wanted, strict=True)]))
    words = ("chat", "faq.json", "--prompt-field", "q", "--answer-field", "a", "--max-tokens", 12, "-o", "a.jsonl")
    scores, lines = figures(commands, *words), answers_in(tmp_path / "a.jsonl")
    assert [(line["answer"], line["stopped"]) for line in lines] == expected
    assert [(line["prompt"], line["expected"]) for line in lines] == list(
        zip(map(asked, questions), wanted, strict=True)
    )
    exact = [stopped and answer == one for (answer, stopped), one in zip(expected, wanted, strict=True)]
    assert any(exact)
    assert scores["exact_match"] == sum(exact) / 20
    assert scores["stop_rate"] == sum(stopped for _, stopped in expected) / 20
    edit_json(chat_folder / "generation_config.json", min_new_tokens=12, repetition_penalty=2.0)
    assert figures(commands, *words) == scores
    assert figures(commands, *words, "--limit", 3)["records"] == 3


def test_a_text_has_a_loss_and_an_accuracy(commands, tmp_path, model_folder, small_model, sample_file, tokens_of):
    text = sample_file.read_text()[:700]
    (tmp_path / "story.txt").write_text(text)
    scores = figures(commands, "model", "story.txt", "--seq-len", 16)
    assert scores["loss"] == pytest.approx(train_gpts_loss(commands, "model", "story.txt", "-t", 16), abs=1e-4)
    windows = torch.tensor(tokens_of(text)).unfold(0, 17, 16)
    is_right = small_model(windows[:, :-1]).logits.argmax(-1) == windows[:, 1:]
    assert (scores["token_accuracy"], scores["records"]) == (
        pytest.approx(is_right.float().mean().item()),
        len(windows),
    )
    assert (scores["exact_match"], scores["stop_rate"]) == (None, None)
    assert figures(commands, "model", "tokens/train*.bin", "--seq-len", 16) == scores


def test_no_answer_outgrows_the_context(commands, tmp_path, model_folder):
    """GPT-2 has no position past its 32, and here short prompts share a batch with long ones."""
    (tmp_path / "chat.jsonl").write_text(json_lines(chat("the " * words, "a") for words in (1, 12, 2, 14)))
    assert figures(commands, "model", "chat.jsonl", "--chat-template", "plain")["records"] == 4
    (tmp_path / "chat.jsonl").write_text(json_lines([chat("a", "b", "the " * 40, "c")]))
    assert (
        "1 of them end at an earlier answer"
        in commands.finish(EVALUATE, "model", "chat.jsonl", "--chat-template=plain")[1]
    )


def test_finetune_ends_with_a_command_that_gives_its_own_losses(commands, tmp_path, chat_folder, make_llama):
    """The starting model has no template, so it borrows that of the tuned one."""
    make_llama()
    edit_json(chat_folder / "tokenizer_config.json", chat_template=None)
    rows = [f'Say {number}.;"[{{""role"": ""assistant"", ""content"": ""the king""}}]"' for number in range(30)]
    (tmp_path / "my table.csv").write_text("\n".join(["Prompt;Completion", *rows]))
    words = ("--chat-template", "chatml", "--device", "cpu", "--lr", "2e-2", "--out", "my run", "-n", 0)
    output = commands.output("scripts/finetune.sh", "chat", "my table.csv", *words, "--precision", "fp32")
    assert "general conversations" not in output
    script, *words = shlex.split(output.splitlines()[-1])
    assert script.endswith(EVALUATE)

    table = commands.output(EVALUATE, *words).splitlines()
    losses = [event["loss"] for event in commands.events("my run")["val"]]
    assert table[0] == "conversations: 3"
    assert table[3].split()[1:] == ["100.0%", "100.0%", "100.0%", "my", "run/model"]
    assert [float(line.split()[0]) for line in table[3:5]] == pytest.approx([losses[-1], losses[0]], abs=1.5e-4)
    for line in answers_in(tmp_path / "my run" / "answers.jsonl"):
        assert line["answer"] == line["expected"] == "the king" != line["against"]["answer"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("chat chat.jsonl --out chat.jsonl", "exists, and does not hold earlier answers"),
        ("chat chat.jsonl --seq-len 4", "has an assistant's answer that fits"),
        ("chat chat.jsonl --seq-len 999", "more than the context of chat"),
        ("chat chat.jsonl --limit 0", "--limit must be from 1"),
        ("chat chat.jsonl --against nowhere/at/all", "does not exist"),
        ("chat labels.csv", "--prompt-field text --answer-field label"),
        ("chat gone.jsonl", "matches no file"),
    ],
)
def test_bad_input_gets_one_line(commands, tmp_path, make_llama, words, message):
    make_llama()
    (tmp_path / "chat.jsonl").write_text(json_lines([chat("Hi", "Hello")]))
    (tmp_path / "labels.csv").write_text("text,label\nHi,a\n")
    assert message in commands.refusal(EVALUATE, *words.split())
