"""LoRA against PEFT: from the same adapter both must train alike, and PEFT must open what we export."""

import json
import shutil
import warnings
from itertools import chain

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from prepared import edit_json
from safetensors.torch import load_file, save_file
from test_llama import (
    MODELS,
    SCORE,
    SIZES,
    TRAIN,
    assert_steps_alike,
    open_without_warning,
    train,
    write_model,
    write_tokens,
)
from test_packed_training import PLAIN_STEPS, assert_steps_agree, model, prepared_rows  # noqa: F401
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

ALL = {"target_modules": "all-linear"}
EXPORTS = ("--export", "merged", "--export-adapter", "exported")
# A model of test_llama's or GPT-2, PEFT's settings, and the ranks. With no target_modules PEFT takes q and v.
CASES = {
    "llama": ("llama", ALL | {"r": 4, "lora_alpha": 6}, 2),
    "llama-q-and-v": ("llama-biases", {}, 1),
    "qwen2-rslora": ("qwen2", ALL | {"r": 5, "lora_alpha": 3, "use_rslora": True}, 1),
    "qwen3-odd-rank": ("qwen3-biases", ALL | {"r": 3, "lora_alpha": 4.5, "lora_dropout": 0.1}, 3),
    "mistral-regex": ("mistral", {"r": 1, "lora_alpha": 2, "target_modules": r".*\.(0.*k|1.*up|2.*down)_proj"}, 1),
    "qwen3-one-layer": ("qwen3", {"target_modules": ["o_proj", "gate_proj"], "layers_to_transform": [1]}, 1),
    "phi3": ("phi3", ALL | {"r": 5, "lora_alpha": 7}, 2),
    "smollm3": ("smollm3", ALL | {"r": 3, "lora_alpha": 4}, 1),
    "qwen2-yarn": ("qwen2-yarn", {}, 1),
    "gpt2": ("gpt2", ALL | {"r": 7, "lora_alpha": 5}, 2),
    "gpt2-both-c-proj": ("gpt2", {"target_modules": ["c_proj"], "layers_to_transform": [0, 2]}, 1),
}


def write_base(folder, name):
    return write_gpt2(folder, heads=3, width=30) if name == "gpt2" else write_model(folder, MODELS[name])


def write_gpt2(folder, heads, width):
    torch.manual_seed(1)
    sizes = {"n_layer": 3, "n_head": heads, "n_embd": width, "n_positions": 43, "vocab_size": SIZES["vocab_size"]}
    gpt2 = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    with torch.no_grad():
        for parameter in gpt2.parameters():
            parameter.add_(0.15 * torch.randn_like(parameter))
    gpt2.save_pretrained(folder)
    return folder


def write_adapter(base, folder, **settings):
    """Returns PEFT's model, without dropout. B is not zero, so every tensor changes the loss and has a gradient."""
    frozen = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    torch.manual_seed(2)
    config = LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=frozen.config.model_type == "gpt2", **settings)
    adapted = get_peft_model(frozen, config).eval()
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                parameter.normal_(0, 0.1)
    adapted.save_pretrained(folder)
    return adapted


def open_adapter(folder):
    """Over the base that it names. PEFT only warns about unknown settings and about wrong names of tensors."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        return AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def distance(one, other, rows):
    return (one(rows).logits - other(rows).logits).abs().max().item()


@pytest.mark.parametrize("case", CASES)
def test_eight_steps_and_both_exports_agree_with_peft(commands, tmp_path, case):
    name, settings, ranks = CASES[case]
    base, batches = write_base(tmp_path / "base", name), write_tokens(tmp_path)
    peft = write_adapter(base, tmp_path / "adapter", **settings)
    events = commands.train("-e", "base", "--adapter", "adapter", *TRAIN, *EXPORTS, ranks=ranks)
    assert_steps_alike(events, *train(peft, batches))
    assert events["start"][0]["trained_parameters"] == peft.get_nb_trainable_parameters()[0]

    assert distance(open_adapter(tmp_path / "adapter"), peft, batches[0]) > 1e-2  # So a stale export would be seen.
    assert distance(open_adapter(tmp_path / "exported"), peft, batches[0]) < 1e-4
    merged = open_without_warning(tmp_path / "merged")
    assert merged.dtype == torch.float32
    assert distance(merged, peft, batches[0]) < 1e-4


@pytest.mark.parametrize(("name", "modules"), [("gpt2", None), ("qwen3", None), ("llama", "v_proj,up_proj")])
def test_a_new_adapter_changes_nothing_and_then_trains_as_in_peft(commands, tmp_path, name, modules):
    base, batches = write_base(tmp_path / "base", name), write_tokens(tmp_path)[:3]
    flags = ("-e", "base", "--lora-rank", 6, *(("--lora-modules", modules) if modules else ()), *TRAIN)
    commands.train(*flags, "-x", 0, "--export-adapter", "new")
    theirs = write_adapter(
        base, tmp_path / "theirs", r=6, target_modules=modules.split(",") if modules else "all-linear"
    )
    ours, expected = (load_file(tmp_path / folder / "adapter_model.safetensors") for folder in ("new", "theirs"))
    assert {key: (t.shape, t.dtype) for key, t in ours.items()} == {k: (t.shape, t.dtype) for k, t in expected.items()}
    # A has the spread of PEFT's, and no two modules share one.
    matrices = [key for key in ours if "lora_A" in key]
    assert torch.cat([ours[key].flatten() / expected[key].std() for key in matrices]).std() == pytest.approx(1, abs=0.1)
    assert len({ours[key][0, 0].item() for key in matrices}) == len(matrices)

    peft = open_adapter(tmp_path / "new")
    assert peft.peft_config["default"].lora_alpha == 32
    with theirs.disable_adapter():
        assert distance(peft, theirs, batches[0]) == 0
    peft.set_requires_grad("default")
    assert_steps_alike(commands.train(*flags, "-x", 3), *train(peft, batches))


def test_packed_steps_agree_with_peft(commands, tmp_path, chat_folder, model):  # noqa: F811
    peft = write_adapter(chat_folder, tmp_path / "adapter", r=3, lora_alpha=2, **ALL)
    seq_len, rows = prepared_rows(commands, 60, "--row-conversations", 3)
    steps = [list(chain.from_iterable(rows[first : first + 2])) for first in range(0, 16, 2)]
    flags = ("-e", "chat", "--adapter", "adapter", "-i", "rows/train*", "--no-shuffle", "-b", 1, "-d", 2 * seq_len)
    assert_steps_agree(peft, commands.train(*flags, "-x", 8, *PLAIN_STEPS, "--recompute", "block")["step"], steps)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with a base and an adapter of its q and v, for tests to copy."""
    folder = tmp_path_factory.mktemp("saved")
    write_adapter(write_base(folder / "base", "llama"), folder / "adapter")
    write_tokens(folder)
    return folder


@pytest.fixture
def refusal(commands, tmp_path, saved):
    shutil.copytree(saved, tmp_path, dirs_exist_ok=True)

    def refuse():
        said = commands.refusal("train_gpt", "-e", "base", "--adapter", "adapter", *SCORE, "-x", 1, *EXPORTS)
        assert not list(tmp_path.rglob("metrics.jsonl"))
        return said.replace(tmp_path.name, "")  # pytest names the folder after the key.

    return refuse


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("peft_type", "IA3"),
        ("use_dora", True),
        ("rank_pattern", {"q_proj": 4}),
        ("alpha_pattern", {"q_proj": 4}),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [5]),
        ("bias", "lora_only"),
        ("lora_bias", True),
        ("target_parameters", ["mlp.up_proj.weight"]),
        ("layer_replication", [[0, 2], [1, 3]]),
        ("alora_invocation_tokens", [5]),
        ("kasa_config", {"beta": 0.1}),
        *(("init_lora_weights", init) for init in ("pissa", "pissa_niter_4", "olora", "loftq", "corda")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_we_would_compute_wrongly_is_refused_by_its_key(tmp_path, refusal, key, value):
    edit_json(tmp_path / "adapter" / "adapter_config.json", **{key: value})
    assert key in refusal()


QUERY = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({f"{QUERY}.lora_B.weight": None}, "layers.1.self_attn.q_proj.lora_B"),
        ({f"{QUERY}.lora_A.weight": torch.ones(8, 61)}, "layers.1.self_attn.q_proj.lora_A"),
        ({f"{QUERY}.lora_A.weight": torch.full((8, 60), torch.nan)}, "layers.1.self_attn.q_proj.lora_A"),
        ({f"{QUERY}.lora_magnitude_vector": torch.ones(60)}, "lora_magnitude_vector"),
        ({f"{QUERY.replace('.1.', '.3.')}.lora_A.weight": torch.ones(8, 60)}, "layers.3.self_attn.q_proj"),
    ],
    ids=["missing", "shape", "not-finite", "unknown", "more-layers"],
)
def test_a_wrong_tensor_is_refused_by_its_name(tmp_path, refusal, changes, named):
    path = tmp_path / "adapter" / "adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in (load_file(path) | changes).items() if tensor is not None}
    save_file(tensors, path)
    assert named in refusal()


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("module", ["embed_tokens", "lm_head"])
def test_an_adapter_on_the_table_or_the_head_is_refused(tmp_path, refusal, module):
    write_adapter(tmp_path / "base", tmp_path / "adapter", target_modules=["q_proj", module])
    assert module in refusal()


def test_a_plan_needs_only_the_config(commands, tmp_path, saved):
    (tmp_path / "base").mkdir()
    shutil.copy(saved / "base" / "config.json", tmp_path / "base")
    for flags, rank in ((("--lora-rank", 2), 2), (("--adapter", saved / "adapter"), 8)):
        plan = json.loads(commands.output("train_gpt", "-e", "base", *flags, "--plan", "--json"))
        assert plan["settings"]["lora_rank"] == rank
        assert plan["bytes_per_rank"]["optimizer"] < plan["bytes_per_rank"]["weights"]
