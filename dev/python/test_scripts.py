"""The shell scripts, run on small models, and what every Python command does without its libraries."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).resolve().parents[2]
FINETUNE = "scripts/finetune.sh"
RECIPES = ["scripts/gpt2_124m.sh", "scripts/gpt2_1558m.sh", "scripts/gpt2_7b.sh"]


@pytest.fixture
def text(tmp_path, sample_file):
    path = tmp_path / "my text [1].txt"
    path.write_text(sample_file.read_text()[:6000], encoding="utf-16")
    return path


def test_finetune_ends_in_a_folder_that_transformers_opens(commands, tmp_path, model_folder, text):
    commands.output(FINETUNE, model_folder, text, "--device", "cpu")
    (run,) = (tmp_path / "runs").iterdir()
    events = commands.events(run)
    assert events["val"][-1]["loss"] < events["val"][0]["loss"]
    train_tokens = (run / "tokens" / "train_000001.bin").stat().st_size / 2
    assert len(events["step"]) * 8 * 2 * 32 == pytest.approx(3 * train_tokens, abs=512)

    tokenizer = AutoTokenizer.from_pretrained(run / "model")
    assert tokenizer.decode(tokenizer.encode("the end")) == "the end"
    assert AutoModelForCausalLM.from_pretrained(run / "model").config.n_embd == 24


def test_finetune_takes_flags_and_resumes(commands, tmp_path, model_folder, text):
    commands.environment["RANKS"] = "2"
    # Weights in parts, which the script must convert first.
    (model_folder / "model.safetensors").rename(model_folder / "part.safetensors")
    (model_folder / "model.safetensors.index.json").write_text('{"weight_map": {"all": "part.safetensors"}}')

    words = (FINETUNE, model_folder, text, "--device", "cpu", "--out=my [run]")
    commands.output(*words, "--steps", 4, "-t", 16, "--stop-after", 2)
    assert "Add --resume" in commands.refusal(*words)
    commands.output(*words, "--resume", "--export", "tuned")
    events = commands.events("my [run]")
    assert [event["step"] for event in events["step"]] == [1, 2, 3, 4]
    assert events["start"][0]["ranks"] == 2
    assert (tmp_path / "tuned" / "merges.txt").is_file()


def test_finetune_gives_a_byte_level_model_the_text_itself(commands, tmp_path, text):
    commands.train("--steps", 0, "--generate", 0, "--context", 16, "--export", "bytes")
    commands.output(FINETUNE, "bytes", text, "--device", "cpu", "--steps", 1, "--out", "tuned")
    assert len(commands.events("tuned")["step"]) == 1
    assert not (tmp_path / "tuned" / "tokens").exists()


def test_finetune_refuses_in_one_line(commands, model_folder, text):
    assert "name a model and a text" in commands.refusal(FINETUNE, model_folder)
    assert "missing.txt matches no file" in commands.refusal(FINETUNE, model_folder, "missing.txt")
    assert "could not be fetched" in commands.refusal(FINETUNE, "no/such", text)
    assert "--field needs a value" in commands.refusal(FINETUNE, model_folder, text, "--field")
    assert "--epochs takes a whole number" in commands.refusal(FINETUNE, model_folder, text, "--epochs", "0.5")
    commands.environment["TRAIN_GPT"] = "./missing"
    assert "Run make first" in commands.refusal(FINETUNE, model_folder, text)


@pytest.mark.parametrize("recipe", [*RECIPES, "scripts/llama_135m.sh", "scripts/llama_8b_finetune.sh"])
def test_a_recipe_states_its_plan_and_fits(commands, recipe):
    plan = commands.output(recipe, "--plan")
    stage = int(re.search(r"Stage (\d) fits", plan)[1])
    holds, sends = (
        re.findall(r"[\d.]+ \wB", re.search(f"^{row}  .*", plan, re.MULTILINE)[0])[stage]
        for row in ("total", "sent in a step")
    )
    totals = f"{plan.split()[0]} parameters; each holds {holds}, and sends {sends} in a step."
    assert totals in commands.output(recipe, "--help")
    assert f"| {holds} | {sends} |" in (ROOT / "docs" / "llmc.md").read_text()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_trains_when_scaled_down(commands, tmp_path, tokenizer_folder, text, recipe):
    advice = re.search(r"run: data/prepare.py (--preset \S+) .*--out (\S+)", commands.refusal(recipe))
    commands.output("data/prepare.py", text, *advice[1].split(), "--out", advice[2], "--tokenizer", tokenizer_folder)
    commands.environment["RANKS"] = "2"
    small = "--device cpu --layers 1 --heads 1 --width 8 --vocab 500 -t 8 -b 2 -d 32 --steps 3 --generate 0"
    commands.output(recipe, *small.split(), "--stop-after", 1)
    assert "Resuming" in "".join(commands.finish(recipe, *small.split()))
    out = tmp_path / "runs" / Path(recipe).stem
    assert [event["step"] for event in commands.events(out)["step"]] == [1, 2, 3]
    assert (out / "model" / "model.safetensors").is_file()


@pytest.mark.parametrize("script", ["data/prepare.py", "scripts/convert.py", "scripts/generate.py"])
def test_without_its_libraries_a_command_says_what_to_install(script):
    result = subprocess.run([sys.executable, "-S", "-E", ROOT / script], capture_output=True, text=True)
    assert result.returncode == 2
    assert re.fullmatch(rf".* is missing\. Run: .* -m pip install '?{re.escape(str(ROOT))}'?\n", result.stderr)


@pytest.mark.slow
def test_llmcs_ten_losses(commands):
    local = [Path(os.environ["TINY_SHAKESPEARE"]).resolve()] if "TINY_SHAKESPEARE" in os.environ else []
    output = commands.output("scripts/check_llmc_losses.sh", *local)
    assert "stage 3 on 4 ranks" in output
    assert "All ten losses are within 1e-3" in output
    errors = commands.finish("scripts/check_llmc_losses.sh", *local, "--lr", "2e-4", "--stop-after", 2, status=1)[1]
    assert "9 of the ten losses" in errors
