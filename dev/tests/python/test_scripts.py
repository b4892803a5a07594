"""The recipes and check_llmc_losses.sh. The recipes run on small models."""

import os
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
RECIPES = ["scripts/gpt2_124m.sh", "scripts/gpt2_1558m.sh", "scripts/gpt2_7b.sh"]


@pytest.fixture
def text(tmp_path, sample_file):
    path = tmp_path / "my text [1].txt"
    path.write_text(sample_file.read_text()[:6000], encoding="utf-16")
    return path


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


@pytest.mark.slow
def test_llmcs_ten_losses(commands):
    local = [Path(os.environ["TINY_SHAKESPEARE"]).resolve()] if "TINY_SHAKESPEARE" in os.environ else []
    output = commands.output("scripts/check_llmc_losses.sh", *local)
    assert "stage 3 on 4 ranks" in output
    assert "All ten losses are within 1e-3" in output
    errors = commands.finish("scripts/check_llmc_losses.sh", *local, "--lr", "2e-4", "--stop-after", 2, status=1)[1]
    assert "9 of the ten losses" in errors
