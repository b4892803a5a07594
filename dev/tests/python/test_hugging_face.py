"""train_gpt against transformers: the same folders give the same losses and the same greedy text."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

B, T, BATCHES, NEW_TOKENS = 2, 32, 3, 20
MEASURE = ("--micro-batch", B, "--seq-len", T, "--val-batches", BATCHES, "--generate", NEW_TOKENS, "--temperature", 0)
MEASURE += ("--val-from-start",)
DATA = ("--train-data", "tokens/train_000001.bin", "--val-data", "tokens/val_000000.bin")


def loss_of(model, tokens):
    tokens = torch.tensor(list(tokens[: BATCHES * B * T + 1]), dtype=torch.long)
    with torch.no_grad():
        logits = model(tokens[:-1].view(-1, T)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), tokens[1:]).item()


def greedy_tokens(model, start):
    """Unlike generate(), this goes on past an end-of-text token, as train_gpt does."""
    tokens = list(start)
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    return tokens[len(start) :]


def assert_agrees(events, folder, val_file, tolerance=1e-5):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    expected, actual = loss_of(model, np.fromfile(val_file, "<u2", offset=1024)), events["val"][-1]["loss"]
    print(f"validation loss: transformers {expected:.7f}, train_gpt {actual:.7f}")
    assert actual == pytest.approx(expected, abs=tolerance)
    greedy = greedy_tokens(model, [model.config.bos_token_id])
    assert events["sample"][-1]["tokens"] == greedy
    assert events["sample"][-1]["text"] == tokenizer.decode(greedy, clean_up_tokenization_spaces=False)


def prefixed(weights):
    return {f"transformer.{name}": tensor for name, tensor in weights.items()}


MASKS = {f"h.{layer}.attn.bias": torch.ones(1, 1, 32, 32, dtype=torch.bool).tril() for layer in range(2)}
FORMS = {
    "as the hub serves it": lambda w: w | {name: mask.float() for name, mask in MASKS.items()},
    "as save_pretrained writes it": prefixed,
    "with old mask buffers": lambda w: prefixed(w | MASKS | {"h.0.attn.masked_bias": torch.tensor(-1e4)}),
    "with a duplicate head": lambda w: prefixed(w) | {"lm_head.weight": w["wte.weight"].clone()},
    "from torch.compile": lambda w: {f"_orig_mod.{name}": tensor for name, tensor in prefixed(w).items()},
    "from DDP around FSDP": lambda w: {
        f"module._fsdp_wrapped_module.{name}".replace(".attn.", "._checkpoint_wrapped_module.attn."): tensor
        for name, tensor in prefixed(w).items()
    },
    "with only the head": lambda w: {name.replace("wte", "lm_head"): tensor for name, tensor in w.items()},
}


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(form, torch.float32) for form in FORMS] + [("with a duplicate head", t) for t in (torch.float16, torch.bfloat16)],
)
def test_import_then_export_is_exact(commands, tmp_path, model_folder, weights, form, dtype):
    weights["wpe.weight"][0, :2] = torch.tensor([3e-7, -6e-8])  # Subnormal in fp16.
    stored = {name: tensor.to(dtype) for name, tensor in weights.items()}
    save_file(FORMS[form](stored), model_folder / "model.safetensors")
    commands.train("--model", model_folder, "--steps", 0, "--generate", 0, "--export", "export", ranks=3)
    commands.output("scripts/convert.py", model_folder, "converted")

    expected = prefixed({name: tensor.float() for name, tensor in stored.items()})
    for folder in (tmp_path / "export", tmp_path / "converted"):
        torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)
        assert (folder / "tokenizer.json").read_bytes() == (model_folder / "tokenizer.json").read_bytes()


@pytest.mark.parametrize("stage", range(4))
def test_loss_and_greedy_text_before_and_after_training(commands, tmp_path, model_folder, sample_file, stage):
    commands.output("data/prepare.py", sample_file, "--out", "tokens", "--tokenizer", model_folder)
    flags = ("--model", model_folder, "--stage", stage, *DATA, *MEASURE)
    val_file = tmp_path / "tokens" / "val_000000.bin"
    assert_agrees(commands.train(*flags, "--steps", 0, ranks=2), model_folder, val_file)

    trained = commands.train(*flags, "--steps", 3, "--lr", 1e-2, "--export", "export", ranks=2)
    assert trained["val"][-1]["loss"] < trained["val"][0]["loss"]
    assert_agrees(trained, tmp_path / "export", val_file)


def test_gpt2s_sizes_under_the_names_that_other_models_use(commands, tmp_path, model_folder, sample_file):
    path = model_folder / "config.json"
    config = json.loads(path.read_text())
    names = {"n_head": "num_attention_heads", "n_layer": "num_hidden_layers", "n_embd": "hidden_size"}
    names["n_positions"] = "max_position_embeddings"
    path.write_text(json.dumps({names.get(key, key): value for key, value in config.items()}))
    commands.output("data/prepare.py", sample_file, "--out", "tokens", "--tokenizer", model_folder)
    events = commands.train("--model", model_folder, *DATA, *MEASURE, "--steps", 0, "--export", "export")
    assert events["start"][0]["settings"]["heads"] == 3
    for folder in (model_folder, tmp_path / "export"):
        assert_agrees(events, folder, tmp_path / "tokens" / "val_000000.bin")


def test_transformers_loads_a_byte_level_export(commands, tmp_path, sample_file):
    events = commands.train("--val-data", sample_file, "--steps", 5, *MEASURE, "--prompt", "The", "--export", "export")
    model, report = AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values())
    assert events["val"][-1]["loss"] == pytest.approx(loss_of(model, sample_file.read_bytes()), abs=1e-5)
    assert events["sample"][-1]["tokens"] == greedy_tokens(model, b"The")


def assert_both_refuse(commands, folder, message):
    assert message in commands.refusal("train_gpt", "--model", folder, "--steps", 0, ranks=2)
    assert message in commands.refusal("scripts/convert.py", folder, "model.bin")
    assert not (commands.folder / "model.bin").exists()


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("model_type", "bert", '"model_type": "bert"'),
        ("activation_function", "gelu", '"activation_function": "gelu"'),
        ("tie_word_embeddings", False, '"tie_word_embeddings": false'),
        ("n_inner", 48, '"n_inner": 48'),
        ("layer_norm_epsilon", 1e-6, '"layer_norm_epsilon"'),
        ("scale_attn_weights", False, '"scale_attn_weights": false'),
        ("scale_attn_by_inverse_layer_idx", True, '"scale_attn_by_inverse_layer_idx": true'),
        ("add_cross_attention", True, '"add_cross_attention": true'),
        ("pruned_heads", {"0": [1]}, '"pruned_heads"'),
        ("is_causal", False, '"is_causal": false'),
        ("n_layer", 1, "more layers than the 1"),
        ("n_layer", 3, "h.2.ln_1.weight"),
        ("vocab_size", 501, "wte.weight of shape"),
    ],
)
def test_a_config_that_we_would_compute_differently(commands, model_folder, key, value, message):
    path = model_folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert_both_refuse(commands, model_folder, message)


def test_weights_that_cannot_be_used(commands, model_folder, weights):
    path = model_folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1])
    assert_both_refuse(commands, model_folder, "cut short")
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 548105171\n")
    assert_both_refuse(commands, model_folder, "Git LFS pointer")
    save_file(weights | {"lm_head.weight": weights["wte.weight"] + 1}, path)
    assert_both_refuse(commands, model_folder, "untied head")
    save_file(weights | {"ln_f.bias": weights["ln_f.bias"].to(torch.int8)}, path)
    assert_both_refuse(commands, model_folder, "ln_f.bias as I8")


def test_train_gpt_names_the_script_that_helps(commands, model_folder, sample_file):
    text_for_bpe = commands.refusal("train_gpt", "--model", model_folder, "--train-data", sample_file)
    assert "data/prepare.py" in text_for_bpe
    commands.output("scripts/convert.py", model_folder, "model.bin")
    (model_folder / "model.safetensors").rename(model_folder / "pytorch_model.bin")
    for model in ("model.bin", "model", "distilbert/distilgpt2"):
        assert f"scripts/convert.py {model} " in commands.refusal("train_gpt", "--model", model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "distilbert/distilgpt2"])
def test_a_published_model_in_every_stage(commands, tmp_path, sample_file, name):
    from huggingface_hub import snapshot_download

    served = snapshot_download(name, allow_patterns=["*.json", "merges.txt", "model.safetensors"])
    commands.output("scripts/convert.py", name, "converted")
    commands.output("data/prepare.py", sample_file, "--out", "tokens", "--tokenizer", name)
    for model, stage in [*((served, stage) for stage in range(4)), ("converted", 3)]:
        events = commands.train("--model", model, "--stage", stage, "--steps", 0, *DATA, *MEASURE, ranks=2)
        # Their logits lie near -100, where fp32 has steps of 8e-6.
        assert_agrees(events, served, tmp_path / "tokens" / "val_000000.bin", tolerance=2e-5)
