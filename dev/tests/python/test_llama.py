"""The Llama family against transformers: tiny random models of each type must train and score alike in both."""

import json
import logging
import re
import shutil
import warnings
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM

# Nothing divides these. A step is four micro-batches, which neither fill three ranks nor fit in one round of two.
B, T, ROWS, STEPS = 3, 19, 12, 8
SIZES = {
    "num_hidden_layers": 3,
    "hidden_size": 60,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "intermediate_size": 77,
    "vocab_size": 131,
    "max_position_embeddings": 43,
    "rms_norm_eps": 1e-3,  # Large enough that a default in its place changes the loss.
}
# Adam's first update is the rate times the gradient's sign, even where that gradient is mere rounding. At a rate of
# 1e-3, that alone parts transformers in fp32 from itself in float64 by 1e-5. The decay is large so that it shows.
RATE, DECAY, CLIP = 1e-4, 5.0, 1.0
SCORE = ("-i", "tokens.bin", "-j", "copy.bin", "--no-shuffle", "-b", B, "-t", T, "--val-batches", ROWS // B, "-g", 0)
SCORE += ("--val-from-start", "--trust-data")
TRAIN = (*SCORE, "-d", ROWS * T, "-x", STEPS, "-k", "constant", "-l", RATE, "-c", DECAY, "--clip", CLIP)

DEFAULT = {"rope_type": "default", "rope_theta": 70.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 3.0}
# A head of 10 has wavelengths of 6, 15, 34, 80 and 188: the first is kept, two are blended, and two are stretched.
LLAMA3 = DEFAULT | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 37}
YARN = DEFAULT | {"rope_type": "yarn", "factor": 43 / 17, "original_max_position_embeddings": 17}
YARN_BY_HAND = YARN | {"beta_fast": 1.1, "beta_slow": 0.3, "attention_factor": 1.3}
NO_SPECIAL_TOKENS = {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}


@dataclass(frozen=True)
class Model:
    type: str
    config: dict = field(default_factory=dict)
    rope: dict = field(default_factory=DEFAULT.copy)
    tied: bool = False
    dtype: torch.dtype = torch.float32
    split: bool = False  # Into several files and an index.
    version: int = 5  # Of transformers, whose keys config.json has.
    ranks: int = 1


F16, BF16 = torch.float16, torch.bfloat16
BIASES = {"attention_bias": True, "mlp_bias": True}
MODELS = {
    "llama": Model("llama", ranks=2),
    "llama-biases": Model("llama", BIASES | {"head_dim": 14}, LLAMA3, tied=True, dtype=BF16, split=True, version=4),
    "llama-mlp-bias": Model("llama", {"mlp_bias": True, "num_key_value_heads": 3}, LLAMA3, dtype=F16),
    "llama-ungrouped": Model("llama", {"attention_bias": True, "num_key_value_heads": 6}, LINEAR, version=4),
    "mistral": Model("mistral", {"sliding_window": None, "head_dim": 6}, LINEAR, dtype=F16, split=True, ranks=3),
    "mistral-window": Model("mistral", {"sliding_window": T, "num_key_value_heads": 1}, dtype=BF16, version=4),
    "qwen2": Model("qwen2", split=True, dtype=BF16, ranks=2),
    "qwen2-tied": Model("qwen2", {"sliding_window": 4, "use_sliding_window": False}, tied=True, dtype=F16, version=4),
    "qwen3": Model("qwen3", {"head_dim": 14}, tied=True, dtype=BF16, ranks=3),
    "qwen3-biases": Model("qwen3", {"head_dim": 6, "attention_bias": True}, LINEAR, split=True, version=4),
    "qwen2-yarn": Model("qwen2", rope=YARN, version=4),
    "qwen3-yarn": Model("qwen3", {"head_dim": 14}, YARN_BY_HAND, ranks=2),
    "phi3": Model("phi3", NO_SPECIAL_TOKENS | {"resid_pdrop": 0.1}, dtype=BF16, split=True, version=4, ranks=3),
    "smollm3": Model("smollm3", NO_SPECIAL_TOKENS | BIASES | {"no_rope_layers": [1, 0, 1]}, tied=True, ranks=2),
}


def edit_config(folder, changes, without=()):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in without}))


def write_model(folder, spec):
    """Every tensor is random, norms and biases too, and large enough that a misplaced one changes the loss."""
    config = SIZES | spec.config | {"tie_word_embeddings": spec.tied, "rope_parameters": dict(spec.rope)}
    torch.manual_seed(1)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(spec.type, **config))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    model.to(spec.dtype).save_pretrained(folder, max_shard_size="30KB" if spec.split else "1GB")
    assert (folder / "model.safetensors.index.json").exists() == spec.split
    if spec.version == 4:
        scaling = {key: value for key, value in spec.rope.items() if key != "rope_theta"}
        if spec.rope == LINEAR:
            scaling["type"] = scaling.pop("rope_type")  # The key's older name.
        old = {"rope_theta": spec.rope["rope_theta"], "rope_scaling": None if spec.rope == DEFAULT else scaling}
        old |= {"torch_dtype": str(spec.dtype).removeprefix("torch."), "transformers_version": "4.45.0"}
        edit_config(folder, spec.config | old, without=("rope_parameters", "dtype", "layer_types"))
    return folder


def write_tokens(folder, vocab=SIZES["vocab_size"]):
    """Returns the rows that --no-shuffle reads, as (steps, rows, T + 1)."""
    tokens = np.random.default_rng(2).integers(vocab, size=STEPS * ROWS * T + 1)
    tokens[5] = vocab - 1
    header = np.zeros(256, "<i4")
    header[:3] = (20240520, 1, len(tokens)) if vocab <= 65536 else (20240801, 7, len(tokens))
    (folder / "tokens.bin").write_bytes(header.tobytes() + tokens.astype("<u2" if vocab <= 65536 else "<u4").tobytes())
    shutil.copyfile(folder / "tokens.bin", folder / "copy.bin")  # train_gpt will not validate on a training file.
    return torch.from_numpy(tokens).unfold(0, T + 1, T).reshape(STEPS, ROWS, T + 1)


def loss_of(model, rows):
    logits = model(rows[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1).double(), rows[:, 1:].flatten())


def train(model, batches):
    """Returns each step's loss and gradient norm."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [p], "weight_decay": DECAY if p.ndim == 2 else 0.0} for p in parameters]
    optimizer = torch.optim.AdamW(groups, lr=RATE, betas=(0.9, 0.95), eps=1e-8)
    losses, norms = [], []
    for rows in batches:
        optimizer.zero_grad()
        loss = loss_of(model, rows)
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.cat([p.grad.flatten() for p in parameters]).double().norm().item())
        for parameter in parameters:
            parameter.grad *= min(1.0, CLIP / norms[-1])
        optimizer.step()
    return losses, norms


def assert_steps_alike(events, losses, norms):
    assert [step["loss"] for step in events["step"]] == pytest.approx(losses, abs=2e-5, rel=0)
    assert [step["grad_norm"] for step in events["step"]] == pytest.approx(norms, abs=1e-4, rel=0)


def open_without_warning(folder, **options):
    complaints = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: complaints.append(record.getMessage())
    logging.Logger.warning_once.cache_clear()  # Else transformers would not repeat what it said of another folder.
    logging.getLogger("transformers").addHandler(handler)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **options)
    finally:
        logging.getLogger("transformers").removeHandler(handler)
    assert not complaints
    assert not any(report.values()), report
    return model


def assert_trains_alike(commands, folder, batches, ranks):
    events = commands.train("-e", folder, *TRAIN, "-x", len(batches), "--export", "export", ranks=ranks)
    trained = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert_steps_alike(events, *train(trained, batches))
    assert events["start"][0]["parameters"] == trained.num_parameters()

    exported = open_without_warning(commands.folder / "export")
    assert (type(exported), exported.dtype) == (type(trained), torch.float32)
    scores = [loss_of(model, batches[0]).item() for model in (exported, trained)]
    assert scores == pytest.approx([events["val"][-1]["loss"]] * 2, abs=2e-5, rel=0)
    return events


@pytest.mark.parametrize("name", MODELS)
def test_eight_steps_and_the_export_agree_with_transformers(commands, tmp_path, name):
    spec = MODELS[name]
    folder = write_model(tmp_path / "model", spec)
    events = assert_trains_alike(commands, folder, write_tokens(tmp_path), spec.ranks)

    settings, sizes = events["start"][0]["settings"], SIZES | spec.config
    described = events["start"][0] | settings
    assert (described["family"], described["kv_heads"], described["mlp_width"]) == (
        "llama",
        sizes["num_key_value_heads"],
        sizes["intermediate_size"],
    )
    # Version 4 of transformers ignores rope_parameters, and would use a theta of 10,000 in silence.
    config = json.loads((tmp_path / "export" / "config.json").read_text())
    assert config["rope_theta"] == spec.rope["rope_theta"]
    assert (config.get("rope_scaling") or {}).get("factor") == spec.rope.get("factor")


def test_the_original_context_at_the_top_of_the_config_wins(commands, tmp_path):
    folder = write_model(tmp_path / "model", MODELS["llama-mlp-bias"])
    edit_config(folder, {"original_max_position_embeddings": 16})
    assert_trains_alike(commands, folder, write_tokens(tmp_path)[:2], ranks=1)


@pytest.mark.parametrize("name", ["llama", "qwen2"])
def test_the_weights_that_the_config_names_are_the_ones_that_are_read(commands, tmp_path, name):
    folder = write_model(tmp_path / "model", MODELS[name])
    (usual,) = folder.glob("model.safetensors*")
    named = usual.rename(folder / usual.name.replace("model", "tuned"))
    (folder / "model.safetensors").write_text("These are not the weights.")
    edit_config(folder, {"transformers_weights": named.name})
    batches = write_tokens(tmp_path)[:2]
    first_loss = assert_trains_alike(commands, folder, batches, ranks=1)["step"][0]["loss"]

    commands.output("scripts/convert.py", folder, "converted")
    converted = open_without_warning(tmp_path / "converted", dtype=torch.float32)
    assert loss_of(converted, batches[0]).item() == pytest.approx(first_loss, abs=2e-5, rel=0)


def test_a_vocabulary_past_65536(commands, tmp_path):
    sizes = {"vocab_size": 70001, "num_hidden_layers": 1, "hidden_size": 12}
    folder = write_model(tmp_path / "model", Model("llama", sizes))
    assert_trains_alike(commands, folder, write_tokens(tmp_path, 70001)[:3], ranks=2)


def test_a_bf16_export_is_the_rounded_weights_in_half_the_bytes(commands, tmp_path):
    folder = write_model(tmp_path / "model", MODELS["llama-ungrouped"])
    write_tokens(tmp_path)
    commands.train("-e", folder, *SCORE, "-x", 0, "--export", "half", "--export-type", "bf16", ranks=2)
    whole, half = folder / "model.safetensors", tmp_path / "half" / "model.safetensors"
    rounded = {name: tensor.bfloat16() for name, tensor in load_file(whole).items()}
    torch.testing.assert_close(load_file(half), rounded, rtol=0, atol=0)
    assert half.stat().st_size / whole.stat().st_size == pytest.approx(0.5, abs=0.02)  # The header stays.
    assert open_without_warning(half.parent, dtype="auto").dtype == torch.bfloat16


def test_a_run_in_bf16_exports_the_weights_that_it_validated(commands, tmp_path):
    folder = write_model(tmp_path / "model", MODELS["qwen2"])
    write_tokens(tmp_path)
    flags = ("--precision", "bf16", "--export-type", "bf16")
    commands.output("train_gpt", "-e", folder, *TRAIN, *flags, "-o", "run", "--export", "run", ranks=2)
    # The folder is not ambiguous, since its export and its checkpoint are the same model.
    again = commands.train("-e", "run", *SCORE, "-x", 0, "--precision", "bf16")
    assert again["val"][0]["loss"] == commands.events("run")["val"][-1]["loss"]


def test_the_bits_do_not_depend_on_ranks_stage_or_recomputation(commands, tmp_path):
    folder = write_model(tmp_path / "model", MODELS["qwen3-biases"])
    write_tokens(tmp_path)
    alone = commands.train("-e", folder, *TRAIN, "--stage", 0)
    sharded = commands.train("-e", folder, *TRAIN, "--stage", 3, "--recompute", "block", ranks=3)
    assert sharded["end"][0]["state_hash"] == alone["end"][0]["state_hash"]


def test_what_smollm3s_config_leaves_out_has_the_defaults_of_transformers(commands, tmp_path):
    folder = write_model(tmp_path / "model", MODELS["smollm3"])
    left_out = ("no_rope_layers", "layer_types", "rope_parameters", "tie_word_embeddings")
    edit_config(folder, {"no_rope_layer_interval": 3}, without=left_out)
    assert_trains_alike(commands, folder, write_tokens(tmp_path)[:2], ranks=1)


@pytest.mark.parametrize("name", ["qwen3-yarn", "phi3", "smollm3", "llama-biases"])
def test_a_config_alone_pretrains_its_architecture(commands, tmp_path, name):
    config = (write_model(tmp_path / "model", MODELS[name]) / "config.json").rename(tmp_path / "mine.json")
    config.write_text(json.dumps({k: v for k, v in json.loads(config.read_text()).items() if k != "pad_token_id"}))
    batches = write_tokens(tmp_path)[:3]
    commands.train("-e", config, *TRAIN, "-x", 0, "--export", "start")
    start = open_without_warning(tmp_path / "start")
    assert start.config.model_type == MODELS[name].type

    flags = (*TRAIN, "-x", 3, "--out", "run", "--resume")
    commands.output("train_gpt", "-e", config, *flags, "--stop-after", 1, ranks=2)
    config.unlink()  # The checkpoint has all that the run needs.
    commands.output("train_gpt", *flags)
    assert_steps_alike(commands.events("run"), *train(start, batches))


def test_a_folder_without_weights_names_its_config(commands, tmp_path):
    (write_model(tmp_path / "model", MODELS["llama"]) / "model.safetensors").unlink()
    assert "--model model/config.json" in commands.refusal("train_gpt", "-e", "model")
    assert "--layers 3" in commands.refusal("train_gpt", "-e", "model/config.json", "--layers", 4)
    edit_config(tmp_path / "model", {}, without=["model_type"])
    assert "model_type" in commands.refusal("train_gpt", "-e", "model/config.json")


SLIDING = {"use_sliding_window": True, "sliding_window": T - 1}


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("llama", {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.0}}, "mscale"),
        ("llama", {"rope_parameters": YARN | {"truncate": False}}, "truncate"),
        ("phi3", {"rope_scaling": YARN}, "rope_scaling.*yarn"),
        ("phi3", {"rope_scaling": {"type": "longrope"}}, "rope_scaling.*longrope"),
        ("phi3", {"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ("phi3", {"sliding_window": T - 1}, "sliding_window"),
        ("smollm3", SLIDING | {"layer_types": None}, "sliding_window"),
        ("smollm3", {"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ("llama", {"model_type": "gemma3"}, "model_type"),
        ("llama-ungrouped", {"rope_scaling": {"type": "dynamic", "factor": 2.0}}, "(type|rope_scaling).*dynamic"),
        ("mistral", {"sliding_window": T - 1}, "sliding_window"),
        ("qwen2-tied", SLIDING | {"max_window_layers": 2}, "sliding_window"),
        ("qwen3", SLIDING | {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}, "sliding_window"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "quantization_config"),
        ("mistral", {"num_local_experts": 8}, "num_local_experts"),
        ("qwen3", {"num_experts": 8}, "num_experts"),
        ("mistral", {"model_type": "mixtral", "num_local_experts": 8}, "model_type|num_local_experts"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"transformers_weights": "missing.safetensors"}, "transformers_weights"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_config_that_we_would_compute_wrongly_is_refused_by_its_key(commands, tmp_path, name, changes, key):
    edit_config(write_model(tmp_path / "model", MODELS[name]), changes)
    write_tokens(tmp_path)
    # pytest names its folder after the key, and that must not pass for a mention of it.
    assert re.search(key, commands.refusal("train_gpt", "-e", "model", *TRAIN).replace(tmp_path.name, ""))
