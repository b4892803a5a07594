"""train_gpt against the PyTorch twin. TRAIN_GPT names the executable, and LAUNCH the launcher."""

import json
import math
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[3]
TWIN = ROOT / "dev" / "twin"
TRAIN_GPT = os.environ.get("TRAIN_GPT", str(ROOT / "train_gpt"))
LAUNCH = shlex.split(os.environ.get("LAUNCH", "mpirun"))
# Nothing divides these, and with the 19 tokens of a sequence they leave some positions unused.
AWKWARD = shlex.split("--layers 3 --heads 3 --width 39 --context 23 --vocab 131 --seq-len 19")
AWKWARD += shlex.split("--micro-batch 3 --batch-tokens 228")
AWKWARD_LLAMA = [*AWKWARD, *shlex.split("--model llama:tiny --heads 6 --kv-heads 2 --width 60 --mlp-width 77")]


def run(script, *flags, **environment):
    command = [sys.executable, TWIN / script, *flags]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)


def assert_agrees(*flags):
    done = run("check.py", *flags)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(" ok ") == (3 if "llama:tiny" in flags else 4)  # Only GPT-2 has a key bias.


@pytest.fixture
def twin_modules(monkeypatch):
    monkeypatch.syspath_prepend(TWIN)


@pytest.fixture(scope="module")
def awkward_start(tmp_path_factory):
    folder = tmp_path_factory.mktemp("awkward")
    flags = [*AWKWARD, "--steps", "0", "--generate", "0", "--out", folder / "run", "--export", folder / "start"]
    subprocess.run([*LAUNCH, "-np", "1", TRAIN_GPT, "--device", "cpu", *flags], check=True, capture_output=True)
    return folder / "start"


def test_tiny_agrees_with_transformers_and_the_stored_output_is_current(tmp_path):
    assert_agrees("--implementation", "transformers", "--store", tmp_path / "twin.json")
    fresh = json.loads((tmp_path / "twin.json").read_text())
    stored = json.loads((ROOT / "dev" / "tests" / "data" / "twin.json").read_text())
    # PyTorch's own bits depend on the processor and the thread count.
    advice = "run dev/twin/check.py --store dev/tests/data/twin.json"
    assert stored["flags"] == fresh["flags"], advice
    assert stored["losses"] == pytest.approx(fresh["losses"], abs=5e-6), advice
    assert stored["grad_norms"] == pytest.approx(fresh["grad_norms"], rel=1e-5), advice
    assert stored["weight_norms"] == pytest.approx(fresh["weight_norms"], rel=1e-5), advice


@pytest.mark.parametrize(
    "flags",
    [
        "--schedule cosine --mode fsdp2 --ranks 2",
        "--schedule linear --mode ddp --ranks 2 --warmup 0 --final-lr-fraction 0",
        "--schedule wsd --ranks 3 --warmup 5 --beta1 0.8 --beta2 0.99 --clip 1.7",
        "--schedule constant --clip 0 --weight-decay 0.3",
    ],
)
def test_an_awkward_size_agrees_with_each_schedule_and_mode(flags, tmp_path):
    text = tmp_path / "short.txt"  # The run goes round it four times, and wraps inside a micro-batch.
    text.write_bytes((ROOT / "data" / "sample.txt").read_bytes()[:1201].replace(b"\n", b"\r\n"))
    assert_agrees(*AWKWARD, *flags.split(), "--train-data", text, "--implementation", "plain")


@pytest.mark.parametrize(
    "flags",
    [
        "--implementation transformers --mode fsdp2 --ranks 2",
        "--implementation plain --mode ddp --ranks 2 --kv-heads 1",
    ],
)
def test_a_llama_from_scratch_agrees(flags):
    assert_agrees(*AWKWARD_LLAMA, *flags.split())


def test_a_trainer_that_forgets_weight_decay_is_caught(tmp_path):
    wrapper = tmp_path / "no_decay"
    wrapper.write_text(
        "#!/usr/bin/env bash\nflags=()\n"
        'while (($#)); do if [[ $1 == --weight-decay ]]; then shift; else flags+=("$1"); fi; shift; done\n'
        f'exec {shlex.quote(TRAIN_GPT)} "${{flags[@]}}" --weight-decay 0\n'
    )
    wrapper.chmod(0o755)
    done = run("check.py", *AWKWARD, "--implementation", "plain", TRAIN_GPT=str(wrapper))
    assert done.returncode == 1, done.stderr
    assert "FAILED" in next(line for line in done.stdout.splitlines() if line.startswith("weights"))


def test_a_value_that_is_not_finite_never_passes(twin_modules):
    from agreement import compare_steps, compare_weights

    steps = [{"step": step, "loss": 5.0, "grad_norm": 1.0} for step in (1, 2)]
    broken = [steps[0], {"step": 2, "loss": None, "grad_norm": None}]
    start, end = {"c_attn.bias": torch.zeros(6)}, {"c_attn.bias": torch.ones(6)}
    good = compare_steps(steps, steps) + compare_weights(start, end, end, 1.0)
    bad = compare_steps(broken, steps) + compare_weights(start, {"c_attn.bias": torch.full((6,), math.nan)}, end, 1.0)
    assert [found.passes for found in good + bad] == [True] * 4 + [False] * 4


def test_the_plain_model_equals_that_of_transformers(twin_modules, awkward_start):
    from exported import read_weights
    from plain_gpt2 import PlainGPT2
    from recipe import Recipe
    from transformers_gpt2 import TransformersGPT2

    recipe = Recipe(layers=3, heads=3, width=39, context=23, vocab=131, seq_len=19, micro_batch=3, batch_tokens=57)
    reference, plain = TransformersGPT2(recipe, 131, awkward_start).double(), PlainGPT2(recipe, 131).double()
    torch.manual_seed(0)
    weights = {name: value + 0.1 * torch.randn_like(value) for name, value in read_weights(awkward_start).items()}
    tokens, targets = torch.randint(131, (2, 3, 19))

    results = []
    for model in (reference, plain):
        named = dict(model.transformer.named_parameters(prefix="transformer"))
        for name, value in model.swap_layout(weights).items():
            named[name].data.copy_(value)
        loss = model(tokens, targets)
        loss.backward()
        results.append({"loss": loss, **model.swap_layout({name: value.grad for name, value in named.items()})})
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-8)  # Both take the softmax in fp32.


@pytest.mark.parametrize("tied", [False, True])
def test_the_plain_llama_equals_that_of_transformers(twin_modules, tmp_path, tied):
    from exported import read_weights
    from failure import Failure
    from plain_llama import PlainLlama
    from recipe import named_recipe
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers_llama import TransformersLlama

    recipe = named_recipe("llama:tiny", layers=2, heads=6, width=60, mlp_width=77, vocab=131, seq_len=16)
    config = recipe.config() | {"tie_word_embeddings": tied, "rope_theta": 50.0, "rms_norm_eps": 1e-3}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**config, initializer_range=0.2)).save_pretrained(tmp_path)
    reference, plain = TransformersLlama(recipe, 131, tmp_path), PlainLlama(recipe, 131, config)
    plain.load_state_dict(read_weights(tmp_path))
    tokens, targets = torch.randint(131, (2, 3, 16))

    results = []
    for model in (reference, plain):
        loss = model(tokens, targets)
        loss.backward()
        results.append({"loss": loss, **{name: value.grad for name, value in model.exported_parameters().items()}})
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)
    with pytest.raises(Failure, match="rope_type linear"):
        PlainLlama(recipe, 131, config | {"rope_scaling": {"rope_type": "linear", "factor": 2.0}})


@pytest.mark.parametrize(("model", "mode"), [(AWKWARD, "single"), (AWKWARD, "fsdp2"), (AWKWARD_LLAMA, "fsdp2")])
def test_timing_needs_only_pytorch_and_runs_in_bf16(model, mode, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules.update(transformers=None, safetensors=None)\n")
    flags = [*model, "--mode", mode, "--precision", "bf16", "--out", tmp_path]
    done = run("twin.py", *flags, PYTHONPATH=str(tmp_path))
    assert done.returncode == 0, done.stderr
    start, *steps, end = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert (start["implementation"], end["step"]) == ("plain", 20)
    assert steps[0]["loss"] == pytest.approx(math.log(256), abs=0.1)  # The vocabulary is padded from 131.
    assert steps[-1]["loss"] < steps[0]["loss"] - 0.5


@pytest.mark.parametrize(
    ("script", "flags", "message"),
    [
        ("twin.py", "--mode ddp --ranks 3", "does not divide"),
        ("twin.py", "--ranks 2", "need --mode"),
        ("twin.py", "--lr nan", "--lr cannot be"),
        ("twin.py", "--mode ddp --ranks 2 --weights START", "needs --layers 3 --heads 3 --width 39"),
        ("check.py", "--width 30", "not a multiple of --heads"),
        ("check.py", "--schedule step", "not one of"),
        ("check.py", "--kv-heads 2", "for the Llama family"),
        ("check.py", "--model llama:tiny --kv-heads 3", "not a multiple of --kv-heads"),
        ("check.py", "--model d12", "not one of tiny, llama:tiny"),
        ("check.py", "--colour", "unrecognized"),
    ],
)
def test_bad_input_gets_one_line(script, flags, message, awkward_start, tmp_path):
    words = [awkward_start if word == "START" else word for word in flags.split()]
    done = run(script, *words, *(["--out", tmp_path] if script == "twin.py" else []))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr
