"""What PEFT loads as plain LoRA, the tools load. What they cannot use is refused by its own cause."""

import dataclasses
import json
import re
import shlex
import shutil

import pytest
import torch
from conftest import ROOT
from packaging.requirements import Requirement
from peft import LoraConfig, get_peft_model
from prepared import PREPARE, asked, chat, edit_json, json_lines, parquet
from safetensors.torch import load_file, save_file
from test_finetune import FINETUNE, ON_CPU
from test_generate import GENERATE, greedy, lines
from test_lora import distance, write_adapter
from test_lora_tools import in_hub_cache
from test_one_tokenizer import CONVERT, MERGE, MERGE_BY_HAND
from transformers import AutoModelForCausalLM, AutoTokenizer

from train_gpt_tools.models import plain_adapter

TOKENS = torch.arange(1, 25).view(2, 12)
WEIGHTS = "adapter_model.safetensors"


def model_in(folder):
    return AutoModelForCausalLM.from_pretrained(folder)


def follow(commands, refusal, **replacements):
    """Runs the command with which a refusal ends."""
    script, *words = shlex.split(re.search(r"\S*scripts/\w+\.(py|sh) (?!.*scripts/).*", refusal)[0])
    return commands.output(script.removeprefix(f"{ROOT}/"), *(replacements.get(word, word) for word in words))


@pytest.fixture
def adapted(tmp_path, chat_folder, make_llama):
    make_llama()
    (tmp_path / "chat.jsonl").write_text(json_lines([chat("a", "b")]))
    return write_adapter(chat_folder, tmp_path / "adapter")


def test_every_key_of_pefts_config_is_judged():
    judged = (*plain_adapter.PASSED_ON, *plain_adapter.HARMLESS, *plain_adapter.VARIANTS)
    assert sorted(judged) == sorted(field.name for field in dataclasses.fields(LoraConfig))


def test_a_pickle_with_strange_keys_and_copied_tables_has_pefts_logits(commands, tmp_path, adapted):
    folder = tmp_path / "adapter"
    adapted.save_pretrained(folder, save_embedding_layers=True)
    tensors = load_file(folder / WEIGHTS)
    assert sum("lora_" not in name for name in tensors) == 2
    torch.save(tensors, folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    edit_json(folder / "adapter_config.json", unsloth_training_method="lora")

    commands.output(FINETUNE, "adapter", "chat.jsonl", *ON_CPU, "--lr", 0, "-x", 1, "-o", "run")
    commands.output(MERGE, "adapter", "by_verb")
    follow(commands, commands.refusal("train_gpt", *MERGE_BY_HAND), FOLDER="plain")
    commands.output("train_gpt", *MERGE_BY_HAND, "--adapter", "plain")
    for export in ("run/model", "by_verb", "merged"):
        assert distance(adapted, model_in(tmp_path / export), TOKENS) < 1e-4
    assert (tmp_path / "by_verb/model.safetensors").read_bytes() == (tmp_path / "merged/model.safetensors").read_bytes()
    expected = greedy(adapted, tmp_path / "chat", asked("Hi"), 6)[1]
    assert commands.finish(GENERATE, "adapter", "--prompt", "Hi", "--max-tokens", 6) == (lines(expected), "")


def test_a_pickle_runs_no_code(commands, tmp_path, adapted):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    torch.save({"a": Payload()}, tmp_path / "adapter" / "adapter_model.bin")
    (tmp_path / "adapter" / WEIGHTS).unlink()
    for words in ((CONVERT, "adapter", "plain", "--plain-adapter"), (GENERATE, "adapter", "--prompt", "Hi")):
        assert "holds more than tensors" in commands.refusal(*words)
    assert not (tmp_path / "opened").exists()


def test_merge_fetches_the_base_that_the_adapter_names_in_any_form(commands, tmp_path, chat_folder, adapted):
    torch.save(load_file(chat_folder / "model.safetensors"), chat_folder / "pytorch_model.bin")
    (chat_folder / "model.safetensors").unlink()
    in_hub_cache(commands, chat_folder, "some/model", "1" * 40)
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="some/model")
    assert commands.output(MERGE, "adapter", "new/merged") == "Merged adapter into some/model, and wrote new/merged.\n"
    assert distance(adapted, model_in(tmp_path / "new/merged"), TOKENS) < 1e-4
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["merged"]
    assert "has no adapter_config.json" in commands.refusal(MERGE, "new/merged", "other")


def test_a_padding_token_gets_no_random_row(commands, tmp_path, chat_folder, make_llama):
    model = make_llama()
    with torch.no_grad():  # Every logit is then far below 0, so a new row would win.
        model.model.embed_tokens.weight[:, 0] = 50
        model.lm_head.weight[:, 0] -= 20
    model.save_pretrained(chat_folder)
    adapted = write_adapter(chat_folder, tmp_path / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(chat_folder)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path / "adapter")
    assert adapted(TOKENS).logits.max() < -10
    expected = greedy(adapted, chat_folder, asked("Hi"), 6)[1]
    assert commands.output(GENERATE, "adapter", "--prompt", "Hi", "--max-tokens", 6) == lines(expected) != "\n"
    assert "has no row" in commands.refusal(GENERATE, "adapter", "--prompt", "[PAD]")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("settings", "rows", "is_tied", "cause"),
    [
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, 576, False, '"modules_to_save"'),
        ({"trainable_token_indices": [3, 4]}, 502, True, '"trainable_token_indices"'),
        ({"use_dora": True}, 502, False, '"use_dora"'),
        ({"target_modules": ["q_proj", "lm_head"]}, 502, True, "has the tensor base_model.model.lm_head.lora_"),
        ({}, 503, True, "with 503 rows, where"),
    ],
    ids=["padded-table", "some-rows", "dora", "head", "larger-table"],
)
def test_a_variant_chats_and_is_merged_as_its_refusal_says(
    commands, tmp_path, chat_folder, make_llama, settings, rows, is_tied, cause
):
    make_llama(config={"tie_word_embeddings": is_tied})
    base = model_in(chat_folder)
    base.resize_token_embeddings(rows, mean_resizing=False)
    adapted = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **settings)).eval()
    with torch.no_grad():
        for parameter in adapted.parameters():
            parameter += 0.1 * torch.randn_like(parameter) * parameter.requires_grad
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=rows == 503 or "auto")
    expected = greedy(adapted, chat_folder, asked("Hi"), 6)[1]
    assert commands.output(GENERATE, "adapter", "--prompt", "Hi", "--max-tokens", 6) == lines(expected)

    refusal = commands.refusal(CONVERT, "adapter", "plain", "--plain-adapter")
    assert cause in refusal
    follow(commands, refusal, FOLDER="merged")
    assert distance(adapted, model_in(tmp_path / "merged"), TOKENS) < 1e-4
    assert commands.train("-e", "merged", "-x", 0, "-g", 0)["end"]


def test_a_table_that_was_trained_is_not_dropped(commands, tmp_path, adapted):
    table = adapted.get_input_embeddings().weight.detach().clone()
    name, path = "base_model.model.model.embed_tokens.weight", tmp_path / "adapter" / WEIGHTS
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    save_file(tensors | {name: table[:501].bfloat16().float()}, path)  # Rounded, and without a spare row.
    commands.output(CONVERT, "adapter", "plain", "--plain-adapter")
    table[7, 3] += 0.1
    save_file(tensors | {name: table}, path)
    assert f"has its own {name}, which differs" in commands.refusal(MERGE, "adapter", "merged")


@pytest.mark.parametrize("fault", ["no tensors", "tensors of size 0", "lm_head", "mlx"])
def test_an_adapters_own_fault_is_not_blamed_on_its_base(commands, tmp_path, adapted, fault):
    folder = tmp_path / "adapter"
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / WEIGHTS).items()}
    head = {f"base_model.model.lm_head.lora_{side}.weight": torch.ones(8, 8) for side in "AB"}
    changed = {"tensors of size 0": {name: torch.ones(0) for name in tensors}, "lm_head": tensors | head}
    save_file(changed.get(fault, {}), folder / WEIGHTS)
    if fault == "mlx":
        (folder / WEIGHTS).rename(folder / "adapters.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps({"model": "chat", "lora_parameters": {"rank": 8}}))
    tried = [("train_gpt", *MERGE_BY_HAND), (CONVERT, "adapter", "plain", "--plain-adapter")]
    for words in tried + [(GENERATE, "chat", "--adapter", "adapter")] * (fault != "lm_head"):
        refusal = commands.refusal(*words).replace(tmp_path.name, "")
        assert fault in refusal
        assert "must be the model" not in refusal


def test_a_quantised_base_is_refused_with_the_command_for_the_original(commands, tmp_path, chat_folder, adapted):
    quantised = shutil.copytree(chat_folder, tmp_path / "quantised")
    edit_json(quantised / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    in_hub_cache(commands, quantised, "some/model-unsloth-bnb-4bit", "1" * 40)
    in_hub_cache(commands, chat_folder, "some/model", "2" * 40)
    edit_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="some/model-unsloth-bnb-4bit")
    follow(commands, commands.refusal(MERGE, "adapter", "merged"))
    follow(commands, commands.refusal(FINETUNE, "adapter", "chat.jsonl", *ON_CPU, "--lr", 0, "-x", 1, "-o", "run"))
    for export in ("merged", "run/model"):
        assert distance(adapted, model_in(tmp_path / export), TOKENS) < 1e-4


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("a.jsonl", ()),
        ("a.jsonl", ("--field", "input_ids")),
        ("a.jsonl", ("--chat", "--chat-template=plain")),
        ("a.parquet", ()),
    ],
)
def test_tokenised_records_are_refused_as_such(commands, tmp_path, flags, name, words):
    (tmp_path / "a.jsonl").write_text(json_lines([{"input_ids": [1, 2], "labels": [-100, 2]}]))
    (tmp_path / "a.parquet").write_bytes(parquet(input_ids=[[1, 2]], labels=[[-100, 2]]))
    refusal = commands.refusal(PREPARE, name, *flags, *words, "--refuse-labels")
    assert "is tokenised already" in refusal
    assert "--field" not in refusal


def test_the_package_asks_for_a_datasets_that_reads_lists():
    (line,) = re.findall(r'"(datasets[^"]*)"', (ROOT / "pyproject.toml").read_text())
    assert [version in Requirement(line).specifier for version in ("3.6.0", "4.0.0")] == [False, True]
