"""scripts/convert.py: every form of a model gives the same tensors, and llm.c's file has llm.c's layout."""

import json
import pickle
import struct

import pytest
import torch
from conftest import CHATML
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

CONVERT = "scripts/convert.py"


def llmc_file(weights, version):
    """Written from the format's description, with none of the converter's code."""
    tensors = [torch.cat([weights["wte.weight"], torch.zeros(12, 24)]), weights["wpe.weight"]]
    for part in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        for kind in ("weight", "bias"):
            tensors += [weights[f"h.{layer}.{part}.{kind}"].t() for layer in range(2)]
    values = torch.cat([tensor.flatten() for tensor in [*tensors, weights["ln_f.weight"], weights["ln_f.bias"]]])
    stored = values if version == 3 else values.bfloat16().view(torch.int16)
    return struct.pack("<8i", 20240326, version, 32, 500, 2, 3, 24, 512).ljust(1024, b"\0") + stored.numpy().tobytes()


def assert_holds(folder, weights, stored_as=torch.float32):
    expected = {f"transformer.{name}": tensor.to(stored_as).float() for name, tensor in weights.items()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("version", "precision", "dtype"), [(3, "fp32", torch.float32), (5, "bf16", torch.bfloat16)])
def test_to_llmc_and_back(commands, tmp_path, model_folder, weights, version, precision, dtype):
    commands.output(CONVERT, model_folder, "model.bin", "--precision", precision)
    assert (tmp_path / "model.bin").read_bytes() == llmc_file(weights, version)

    commands.output(CONVERT, "model.bin", "back", "--tokenizer", model_folder)
    assert_holds(tmp_path / "back", weights, dtype)
    loaded = GPT2LMHeadModel.from_pretrained(tmp_path / "back")
    assert loaded.config.n_head == 3
    assert torch.equal(loaded.lm_head.weight, weights["wte.weight"].to(dtype).float())
    assert "text" in commands.train("--model", "back", "--steps", 0, "--generate", 4)["sample"][0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_safetensors_in_several_files(commands, tmp_path, model_folder, weights, dtype):
    GPT2LMHeadModel.from_pretrained(model_folder).to(dtype).save_pretrained(tmp_path / "parts", max_shard_size="20KB")
    assert len(list((tmp_path / "parts").glob("*.safetensors"))) > 1
    commands.output(CONVERT, "parts", "whole")
    assert_holds(tmp_path / "whole", weights, dtype)
    assert GPT2LMHeadModel.from_pretrained(tmp_path / "whole").dtype == torch.float32


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.transformer."])
def test_names_from_pytorchs_wrappers(commands, tmp_path, model_folder, weights, prefix):
    save_file({prefix + name: tensor for name, tensor in weights.items()}, model_folder / "model.safetensors")
    commands.output(CONVERT, model_folder, "new")
    assert_holds(tmp_path / "new", weights)


def test_config_keys_under_their_other_names(commands, tmp_path, model_folder, weights):
    aliases = {"num_attention_heads": 3, "num_hidden_layers": 2, "hidden_size": 24, "max_position_embeddings": 32}
    config = {"model_type": "gpt2", **aliases, "n_head": 4, "vocab_size": 500, "pad_token_id": 7}
    (model_folder / "config.json").write_text(json.dumps(config))
    assert GPT2Config.from_pretrained(model_folder).n_head == 3
    commands.output(CONVERT, model_folder, "model.bin")
    assert (tmp_path / "model.bin").read_bytes() == llmc_file(weights, 3)
    commands.output(CONVERT, model_folder, "new")
    written = GPT2Config.from_pretrained(tmp_path / "new")
    assert (written.n_head, written.n_layer, written.pad_token_id) == (3, 2, 7)


def test_generation_settings_stay_with_the_model(commands, tmp_path, model_folder, chat_folder):
    (chat_folder / "generation_config.json").write_text('{"eos_token_id": 501}')
    commands.output(CONVERT, model_folder, "new", "--tokenizer", chat_folder)
    for name, source in {"generation_config.json": model_folder, "tokenizer.json": chat_folder}.items():
        assert (tmp_path / "new" / name).read_bytes() == (source / name).read_bytes()


@pytest.mark.parametrize(
    ("model_type", "dtype"),
    [("llama", torch.bfloat16), ("mistral", torch.float16), ("qwen2", torch.float32), ("qwen3", torch.bfloat16)],
)
def test_the_llama_family_keeps_its_types_and_all_its_files(
    commands, tmp_path, chat_folder, make_llama, model_type, dtype
):
    model = make_llama(model_type, dtype, max_shard_size="10KB")
    (chat_folder / "consolidated.safetensors").write_text("a second copy, which the index does not list")
    carried = {"chat_template.jinja": CHATML, "tokenizer.model": "pieces", "added_tokens.json": "{}"}
    for name, text in carried.items():
        (chat_folder / name).write_text(text)
    commands.output(CONVERT, chat_folder, "new")

    torch.testing.assert_close(load_file(tmp_path / "new" / "model.safetensors"), model.state_dict(), rtol=0, atol=0)
    for name in (*carried, "generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert (tmp_path / "new" / name).read_bytes() == (chat_folder / name).read_bytes()
    loaded, report = AutoModelForCausalLM.from_pretrained(tmp_path / "new", output_loading_info=True)
    assert not any(report.values())
    assert (loaded.dtype, loaded.config.model_type) == (dtype, model_type)


def test_an_old_llama_pickle_from_a_compiled_model(commands, tmp_path, chat_folder, make_llama):
    state = make_llama(dtype=torch.bfloat16).state_dict()
    (chat_folder / "model.safetensors").unlink()
    saved = {name.replace(".self_attn", "._orig_mod.self_attn"): tensor for name, tensor in state.items()}
    saved["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(2)
    torch.save({f"module.{name}": tensor for name, tensor in saved.items()}, chat_folder / "pytorch_model.bin")
    commands.output(CONVERT, chat_folder, "new")
    torch.testing.assert_close(load_file(tmp_path / "new" / "model.safetensors"), state, rtol=0, atol=0)


def test_models_that_cannot_be_converted(commands, tmp_path, chat_folder, make_llama):
    state = make_llama().state_dict()
    assert "holds only GPT-2" in commands.refusal(CONVERT, chat_folder, "model.bin")
    save_file(state | {"model.norm.weight": torch.ones(16, dtype=torch.int8)}, chat_folder / "model.safetensors")
    assert "model.norm.weight as I8" in commands.refusal(CONVERT, chat_folder, "new")
    config = json.loads((chat_folder / "config.json").read_text())
    for key, value in {"quantization_config": {"bits": 4}, "model_type": "mixtral"}.items():
        (chat_folder / "config.json").write_text(json.dumps(config | {key: value}))
        assert f'"{key}"' in commands.refusal(CONVERT, chat_folder, "new")
    assert not (tmp_path / "new").exists()


def test_a_pickle_of_the_old_kind(commands, tmp_path, model_folder, small_model, weights):
    (model_folder / "model.safetensors").unlink()
    state = small_model.state_dict() | {"transformer.h.0.attn.bias": torch.ones(1, 1, 32, 32, dtype=torch.bool)}
    path = model_folder / "pytorch_model.bin"
    torch.save(state, path, _use_new_zipfile_serialization=False)
    try:
        torch.load(path, weights_only=True)
    except pickle.UnpicklingError:  # Newer versions of PyTorch refuse the format, so we follow the advice.
        assert "write it with torch.save" in commands.refusal(CONVERT, model_folder, "new")
        torch.save(torch.load(path, weights_only=False), path)
    commands.output(CONVERT, model_folder, "new")
    assert_holds(tmp_path / "new", weights)
    assert (tmp_path / "new" / "merges.txt").read_bytes() == (model_folder / "merges.txt").read_bytes()


def test_pickles_in_several_files(commands, tmp_path, model_folder, weights):
    (model_folder / "model.safetensors").unlink()
    places = {name: f"pytorch_model-{number % 2}.bin" for number, name in enumerate(weights)}
    for file in set(places.values()):
        torch.save({name: weights[name].bfloat16() for name in places if places[name] == file}, model_folder / file)
    (model_folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    commands.output(CONVERT, model_folder, "new")
    assert_holds(tmp_path / "new", weights, torch.bfloat16)


def test_a_pickle_of_other_objects_is_not_loaded(commands, model_folder, small_model):
    (model_folder / "model.safetensors").unlink()
    torch.save({"config": small_model.config}, model_folder / "pytorch_model.bin")
    assert "holds more than tensors" in commands.refusal(CONVERT, model_folder, "new")


def test_a_pickle_without_torch_says_what_to_install(commands, tmp_path, model_folder):
    (model_folder / "model.safetensors").rename(model_folder / "pytorch_model.bin")
    (tmp_path / "torch.py").write_text("raise ModuleNotFoundError(name='torch')")
    commands.environment["PYTHONPATH"] = str(tmp_path)
    assert "pip install torch" in commands.refusal(CONVERT, model_folder, "new")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-2], "is cut short: its header implies"),
        (lambda data: data[:100], "is cut short, inside its header"),
        (lambda data: data + b"\0", "is too long"),
        (lambda data: data[:4] + struct.pack("<i", 4) + data[8:], "of version 4"),
        (lambda data: data[:20] + struct.pack("<i", 0) + data[24:], "damaged header"),
        (lambda data: struct.pack("<i", 20240520) + data[4:], "token file, not a model"),
        (lambda data: b"", "is not an llm.c model file"),
    ],
)
def test_a_bad_llmc_file(commands, tmp_path, weights, damage, message):
    (tmp_path / "model.bin").write_bytes(damage(llmc_file(weights, 3)))
    assert message in commands.refusal(CONVERT, "model.bin", "new")
    assert not (tmp_path / "new").exists()


def test_a_model_is_replaced_only_when_asked_and_only_by_a_whole_one(commands, tmp_path, model_folder, weights):
    commands.output(CONVERT, model_folder, "new")
    assert "add --force" in commands.refusal(CONVERT, model_folder, "new")
    assert "is the source" in commands.refusal(CONVERT, "new", "./new", "--force")

    save_file(weights | {"ln_f.bias": torch.zeros(1)}, model_folder / "model.safetensors")
    assert "ln_f.bias of shape (1,)" in commands.refusal(CONVERT, model_folder, "new", "--force")
    assert_holds(tmp_path / "new", weights)

    (tmp_path / "model.bin").write_bytes(llmc_file(weights, 5))
    commands.output(CONVERT, "model.bin", "new", "--force")
    assert_holds(tmp_path / "new", weights, torch.bfloat16)
    assert not (tmp_path / "new" / "vocab.json").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("missing.bin new", "missing.bin does not exist"),
        ("no/such new", "could not be fetched"),
        (". new", "has no config.json"),
        ("model new --precision bf16", "--precision goes with"),
        ("model new --tokenizer .", "has neither"),
    ],
)
@pytest.mark.usefixtures("model_folder")
def test_a_bad_command_line(commands, words, message):
    assert message in commands.refusal(CONVERT, *words.split())


def test_a_checkpoint_gets_the_command_that_exports_it(commands):
    commands.train("--steps", 1, "--seq-len", 8, "--checkpoint-every", 1, "--generate", 0)
    assert "train_gpt --model run1 --steps 0 --export FOLDER" in commands.refusal(CONVERT, "run1", "model.bin")
