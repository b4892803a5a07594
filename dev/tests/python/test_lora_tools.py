"""finetune, generate and prepare with LoRA, run as a user runs them, on tiny random models."""

import json
import shutil

import pytest
import torch
from peft import PeftModel
from prepared import PREPARE, asked, chat, edit_json, json_lines
from test_finetune import FINETUNE, ON_CPU, on_bytes, saved_steps, val_losses  # noqa: F401
from test_generate import GENERATE, greedy, lines
from test_lora import ALL, distance, open_adapter, write_adapter
from transformers import AutoModelForCausalLM, AutoTokenizer


def in_hub_cache(commands, folder, name, commit):
    """Moves the model to where the hub's client looks when it is offline."""
    repository = commands.folder / "hub-cache" / "hub" / f"models--{name.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(commit)
    return shutil.move(folder, repository / "snapshots" / commit)


def test_a_base_model_learns_to_stop_in_peft_and_in_generate(commands, tmp_path, chat_folder, make_llama):
    """It has no template, and stops only on token 0. A full fine-tune would end its answers with <|im_end|>."""
    base = make_llama()
    base.config.eos_token_id = base.generation_config.eos_token_id = 0
    base.save_pretrained(chat_folder)
    edit_json(chat_folder / "tokenizer_config.json", chat_template=None)
    (tmp_path / "chat.jsonl").write_text(json_lines(chat(f"Say {number}.", "the king") for number in range(32)))
    words = ("--chat-template", "chatml", "--lora-rank", 8, "--lr", "2e-2", "--epochs", 8, "--out", "run")
    output = commands.output(FINETUNE, "chat", "chat.jsonl", *ON_CPU, *words, "--checkpoint-every", 0)
    assert "Answers end with <|endoftext|>" in output
    assert "run/model and run/adapter hold epoch 8" in output

    # PEFT takes the generation settings from the base, which is untouched.
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run" / "adapter")
    prompt = tokenizer.apply_chat_template(chat("Say 7.")["messages"], add_generation_prompt=True, return_tensors="pt")
    peft = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(chat_folder), tmp_path / "run" / "adapter")
    answer = peft.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "the king<|endoftext|>"
    for named in (["run/model"], ["run/adapter"], ["chat", "--adapter", "run/adapter"]):
        assert commands.finish(GENERATE, *named, "--prompt", "Say 7.") == ("the king\n", "")

    # Training goes on from the adapter alone, with its template.
    output = commands.output(FINETUNE, "run/adapter", "chat.jsonl", *ON_CPU, "--steps", 1, "--out", "more")
    assert "with LoRA of rank 8" in output
    assert val_losses(commands, "more")[0] == val_losses(commands)[max(val_losses(commands))]


def test_both_exports_hold_the_best_epoch_after_a_resume_with_a_moved_base(commands, tmp_path, on_bytes):  # noqa: F811
    (tmp_path / "other.txt").write_text("e0123t4567" * 20)  # Learning the story makes this less likely.
    flags = (*on_bytes[2:], "--val-data", "other.txt", "--lora-rank", 2, "--epochs", 2)
    edit_json(tmp_path / "bytes" / "config.json", transformers_version="5.0.0")  # A run holds only our own exports.
    commands.output(FINETUNE, "bytes", *flags, "--stop-after", 10)
    assert "did not start with --adapter" in commands.refusal(FINETUNE, "bytes", *flags, "--resume", "--adapter", "a")
    (tmp_path / "bytes").rename(tmp_path / "moved")
    assert "so MODEL must name it anew" in commands.refusal(FINETUNE, "bytes", *flags, "--resume")
    assert "run/model and run/adapter hold epoch 1" in commands.output(FINETUNE, "moved", *flags, "--resume")
    assert saved_steps(tmp_path / "run") == [9, 18]

    rows = torch.tensor([list(b"e0123t4567" * 20)]).unfold(1, 17, 16)[0]
    adapter, merged = (
        open_adapter(tmp_path / "run" / "adapter"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "run/model"),
    )
    assert distance(adapter, merged, rows[:, :-1]) < 1e-4
    loss = torch.nn.functional.cross_entropy(adapter(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten()).item()
    losses = val_losses(commands)
    assert loss == pytest.approx(losses[9], abs=2e-5) != losses[18]


def test_a_hub_model_is_not_copied_and_the_adapter_has_its_name(commands, tmp_path, model_folder, sample_file):
    cached = in_hub_cache(commands, model_folder, "some/model", "1" * 40)
    (tmp_path / "story.txt").write_text(sample_file.read_text()[:3000])
    words = (FINETUNE, "some/model", "story.txt", *ON_CPU, "--lora-rank", 2, "--steps", 2, "--out", "run")
    commands.output(*words, "--stop-after", 1)
    # As if the download was cut short. The hub's client would fetch the rest, and here it finds that in its cache.
    again = in_hub_cache(commands, shutil.copytree(cached, tmp_path / "again"), "some/model", "2" * 40)
    (cached / "model.safetensors").unlink()
    commands.output(*words, "--resume", "--steps", 3, "--stop-after", 2)
    shutil.move(again, tmp_path / "copy")  # Without the cache and the network, a folder will do.
    commands.output(FINETUNE, "copy", *words[2:], "--resume", "--steps", 3)
    assert not (tmp_path / "run" / "base").exists()
    assert (
        json.loads((tmp_path / "run/adapter/adapter_config.json").read_text())["base_model_name_or_path"]
        == "some/model"
    )


def test_lora_is_offered_before_any_weights_are_fetched_and_then_fits(commands, tmp_path, chat_folder):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 8, "num_attention_heads": 8}
    edit_json(chat_folder / "config.json", model_type="llama", vocab_size=502, **sizes)
    (tmp_path / "chat.jsonl").write_text(json_lines(chat(f"Say {number}.", "No") for number in range(20)))
    words = (FINETUNE, "chat", "chat.jsonl", *ON_CPU, "--memory-limit", "1GB")
    assert "--lora-rank 16" in commands.refusal(*words)
    plan = json.loads(commands.output(*words, "--lora-rank", 16, "--plan", "--json"))
    assert (plan["fits"], plan["settings"]["lr"]) == (True, 1e-3)
    assert "name it as --chat-template" in commands.refusal(*words, "--lora-rank", 16, "--tokenizer", "other")


@pytest.fixture
def adapted(tmp_path, chat_folder, make_llama):
    """PEFT's model. It has saved its adapter as `adapter`, without a tokenizer."""
    make_llama()
    return write_adapter(chat_folder, tmp_path / "adapter", lora_alpha=64, **ALL)


def test_generate_takes_the_template_and_the_stops_from_the_adapter_first(commands, tmp_path, chat_folder, adapted):
    words = (GENERATE, "adapter", "--prompt", "Hi", "--max-tokens", 6)
    expected = greedy(adapted, chat_folder, asked("Hi"), 6)[1]
    with adapted.disable_adapter():
        assert greedy(adapted, chat_folder, asked("Hi"), 6)[1] != expected
    assert commands.finish(*words) == (lines(expected), "")

    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(config.read_text(), "utf-8-sig", newline="\r\n")  # As an editor on Windows may save it.
    (tmp_path / "adapter" / "chat_template.jinja").write_text("Q: {{ messages[-1].content }} A:")
    tokens = greedy(adapted, chat_folder, "Q: Hi A:", 3)[0]
    edit_json(tmp_path / "adapter" / "generation_config.json", eos_token_id=tokens[2])
    assert commands.output(*words) == lines(greedy(adapted, chat_folder, "Q: Hi A:", tokens.index(tokens[2]) + 1)[1])


def test_prepare_takes_the_config_from_an_adapters_base(run, tmp_path, chat_folder, adapted):
    (tmp_path / "adapter" / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content + '<|im_end|>' }}{% endfor %}"
    )
    records = [chat("a", "b"), chat("a", "~" * 300)]  # The second is longer than the base's context.
    assert run.rows(records, "--tokenizer", "adapter") == run.rows(records, "--adapter", "adapter")
    assert run.split("train") == ["a<|im_end|>«b<|im_end|>»"]


def test_a_base_that_is_missing_or_wrong_is_refused(commands, tmp_path, chat_folder, adapted):
    chat_folder.rename(tmp_path / "moved")
    assert "add --adapter adapter" in commands.refusal(GENERATE, "adapter")
    assert "has no adapter_config.json" in commands.refusal(GENERATE, "moved", "--adapter", "moved")
    assert "holds a PEFT adapter itself" in commands.refusal(GENERATE, "adapter", "--adapter", "adapter")
    assert "--adapter goes with" in commands.refusal(PREPARE, "a.txt", "--adapter", "adapter", "--out", "out")
    edit_json(tmp_path / "moved" / "config.json", num_hidden_layers=1)  # PEFT alone would only warn.
    assert "is no adapter of moved" in commands.refusal(GENERATE, "moved", "--adapter", "adapter")
    edit_json(tmp_path / "adapter" / "adapter_config.json", revision="v2")
    assert "for revision v2 of" in commands.refusal(GENERATE, "adapter")
    (tmp_path / "adapter" / "adapter_model.safetensors").unlink()
    assert "without its weights" in commands.refusal(GENERATE, "moved", "--adapter", "adapter")
