"""What finetune chooses for the machine: the stage, recomputation and the precision."""

import json
import shlex
from pathlib import Path

import pytest
from conftest import ROOT
from prepared import edit_json
from test_finetune import FINETUNE, write_conversations

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False}


@pytest.fixture
def words(tmp_path, make_llama):
    make_llama()
    write_conversations(tmp_path / "chat.jsonl", [3, 9, 5, 7] * 5)
    return (FINETUNE, "chat", "chat.jsonl")


@pytest.mark.parametrize(
    ("flags", "stage", "recompute"),
    [
        ("--lora-rank 16 --card rtx4090", 3, "block"),  # On one rank the stages do not differ.
        ("--lora-rank 16 --card l40s --ranks 2", 2, "none"),
        ("--lora-rank 16 --card l40s --ranks 2 -z 1 --recompute block", 1, "block"),
        ("--card a100-40gb --hosts 1", 3, "none"),
    ],
)
def test_it_takes_the_fastest_layout_that_fits(commands, chat_folder, words, flags, stage, recompute):
    edit_json(chat_folder / "config.json", max_position_embeddings=2048, **LLAMA_8B)
    plan = json.loads(commands.output(*words, "-t", 2048, "--plan", "--json", *flags.split()))
    assert (plan["fits"], plan["settings"]["stage"], plan["settings"]["recompute"]) == (True, stage, recompute)


def test_a_plan_ends_with_its_own_command_which_fills_the_ranks(commands, words):
    said = commands.output(*words, "--device", "cpu", "-x", 2, "-o", "run", "--plan", "--ranks", 2)
    ranks, program, *given = shlex.split(said.splitlines()[-1])
    assert (ranks, Path(program)) == ("RANKS=2", ROOT / FINETUNE)
    commands.environment["RANKS"] = "2"
    assert "idle" not in commands.output(FINETUNE, *given)
    assert "--card goes with --plan" in commands.refusal(*words, "--card", "a100")


def test_it_takes_bf16_only_where_that_is_faster(commands, words):
    def plan(*flags):
        return json.loads(commands.output(*words, "--device", "cpu", "--plan", "--json", *flags))

    here = plan()
    assert here["settings"]["precision"] == ("bf16" if here["cpu_has_fast_bf16"] else "fp32")
    stand_in = ROOT / "build" / "tests" / "amx_stand_in.so"
    if not stand_in.exists():
        pytest.skip("`make test` builds AMX's stand-in, on x86")
    commands.environment["LD_PRELOAD"] = str(stand_in)
    assert plan()["settings"]["precision"] == "bf16"
    assert plan("--precision", "fp32")["settings"]["precision"] == "fp32"
