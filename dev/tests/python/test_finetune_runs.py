"""A fine-tuning run keeps what it needs, settles its flags once, and touches nothing that is not its own."""

import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import time

import pytest
from conftest import LAUNCH, ROOT
from prepared import PREPARE
from test_finetune import FINETUNE, ON_CPU, on_bytes, saved_steps, val_losses, write_conversations  # noqa: F401
from test_lora_tools import in_hub_cache

from train_gpt_tools.command import shell_words
from train_gpt_tools.runs import finetune_folder


@pytest.fixture
def story(on_bytes):  # noqa: F811
    return on_bytes


def test_a_run_among_the_users_files_spares_them_reads_only_them_and_can_move(commands, tmp_path, make_llama):
    make_llama()
    in_hub_cache(commands, tmp_path / "chat", "some/model", "1" * 40)
    project = tmp_path / "project"
    mine = [project / "run" / name / ".mine" for name in ("base", "tokens")]
    for path in mine:
        path.parent.mkdir(parents=True)
        path.write_text("Mine.")
    write_conversations(project / "chat.jsonl", [3, 9, 5, 7] * 5)
    (project / "run" / "base" / "config.json").write_text("{}")

    # The batch is no multiple of a row, and the data's folder holds the run and its export.
    words = (
        FINETUNE,
        "some/model",
        "project",
        *ON_CPU,
        "--batch-tokens",
        100,
        "--epochs",
        5,
        "--export",
        "project/best",
    )
    commands.output(*words, "--out", "project/run", "--stop-after", 2, "--trace", "project/run/trace.json")
    assert list(mine[1].parent.iterdir()) == mine[1:]
    assert (project / "run" / "base" / "config.json").read_text() == "{}"
    (project / "run").rename(project / "moved")
    assert "project/best holds epoch" in commands.output(*words, "--out", "project/moved", "--resume")
    assert len(val_losses(commands, "project/moved")) == 6


def test_token_files_to_validate_on_leave_all_to_training_and_cannot_be_swapped(commands, tmp_path, make_llama):
    make_llama()
    write_conversations(tmp_path / "chat.jsonl", [3, 9, 5, 7] * 5)
    for name, lengths in (("one", [4, 1, 2]), ("other", [5, 2])):
        write_conversations(tmp_path / "held.jsonl", lengths)
        commands.output(PREPARE, "held.jsonl", "--tokenizer", "chat", "--val-tokens", 0, "--out", name)
    one, other = (next((tmp_path / name).glob("*.bin")) for name in ("one", "other"))

    words = (FINETUNE, "chat", "chat.jsonl", *ON_CPU, "--out", "run")
    assert commands.finish(*words, "--val-data", one, "--stop-after", 1)[1] == ""
    assert json.loads((tmp_path / "run/tokens/prepared.json").read_text())["train_conversations"] == 20
    alone = commands.train("--model", "chat", "-j", one, "-x", 0, "-g", 0)  # At the length of its own rows.
    assert val_losses(commands)[0] == pytest.approx(alone["val"][0]["loss"], abs=1e-5)
    assert "other --val-data" in commands.refusal(*words, "--val-data", other, "--resume")
    assert "holds epoch" in commands.output(*words, "--val-data", shutil.move(one, tmp_path / "v.bin"), "--resume")


def test_runs_that_start_in_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(time, "strftime", lambda _: "runs/finetune-now")
    claim = finetune_folder.claimed
    with claim(None) as first, claim(None) as second, claim(None) as third:
        assert len({first, second, third}) == 3


@pytest.mark.parametrize("place", ["launcher", "rank"])
def test_a_stop_while_the_job_starts_is_prompt_and_no_failure(commands, tmp_path, story, place):
    """The process that says that it has started would die of SIGUSR1, and a rank's peer would then wait for it."""
    os.mkfifo(tmp_path / "pipe")
    linger = 'case "$*" in *--plan*) ;; *) echo > pipe; sleep 30 ;; esac\n'
    (tmp_path / "rank").write_text(f'[ "${{PMI_RANK:-$OMPI_COMM_WORLD_RANK}}" = 0 ] || {linger}exec "$@"\n')
    script = f'{linger}exec {LAUNCH} "$@"\n' if place == "launcher" else f'shift 2; exec {LAUNCH} -np $N sh rank "$@"\n'
    (tmp_path / "launcher").write_text(f"N=$2\n{script}")
    commands.environment |= {"LAUNCH": "sh launcher", "RANKS": "2"}
    with commands.start(*story) as process:
        (tmp_path / "pipe").read_text()
        process.send_signal(signal.SIGTERM)
        output = process.communicate(timeout=15)[0]
    assert process.returncode == 0
    assert "--resume" in output
    assert not (tmp_path / "run" / "metrics.jsonl").exists()


def test_the_advice_after_a_stop_can_be_pasted(commands, story):
    output = commands.output(*story, "--out", "my\xa0run", "--stop-after", 1)
    assert shlex.split(output.partition("repeat this command with ")[2]) == ["--out", "my\xa0run", "--resume"]


@pytest.mark.parametrize("name", ["plain", "a b'c", "no\xa0break", "red\x1b[31m\n", os.fsdecode(b"caf\xe9"), "\u202e1"])
def test_a_word_for_the_shell_comes_back_whole(name):
    pasted = subprocess.run(["bash", "-c", f"printf %s {shell_words(name)}"], capture_output=True, check=True)
    assert pasted.stdout == os.fsencode(name)


def test_no_name_drives_the_terminal(commands, tokenizer_folder, sample_file):
    output = commands.output(PREPARE, sample_file, "--tokenizer", tokenizer_folder, "--out", "a\x1b]0;title\x07")
    assert "title" in output
    assert not set(output) & set("\x1b\x07")


@pytest.mark.parametrize("lora", [(), ("--lora-rank", 2)])
def test_no_sequence_of_actions_loses_the_best_epoch(commands, tmp_path, story, lora):
    """Stops, kills, moves, more epochs and other rates, in a seeded order. SEED picks another."""
    generator = random.Random(f"{os.environ.get('SEED', 1)} {lora}")
    actions = [
        "stop",
        *generator.sample(["stop", "kill", "move", "move", "finish", "spoil", "replace base"], 7),
        "finish",
    ]
    out, epochs = "run", 1
    for action in actions:
        if action == "move":
            out = (tmp_path / out).rename(tmp_path / f"{out}m").name
            continue
        if action == "replace base":
            commands.train(
                "--layers", 1, "--heads", 1, "--width", 16, "--context", 16, "-x", 1, "-g", 0, "--export", "bytes"
            )
            continue
        epochs += 1
        words = (*story, *lora, "--out", out, "--resume", "--epochs", epochs, "-k", "constant")
        words += ("--lr", 0.1 if action == "spoil" else 0.01)
        if action == "kill":
            faults = f"LD_PRELOAD={ROOT}/build/tests/faults.so FAULT_PATH=_ FAULT_KILL={generator.randint(10, 20)}"
            commands.environment["LAUNCH"] = f"env {faults} {LAUNCH}"
            with commands.start(*words) as process:
                process.communicate()
            assert process.returncode != 0
            commands.environment["LAUNCH"] = LAUNCH
            continue
        stop = ("--stop-after", 8 * epochs - generator.randint(1, 7)) if action == "stop" else ()
        commands.output(*words, *stop)

        losses = {step: loss for step, loss in val_losses(commands, out).items() if step > 0}
        best = min(losses, key=losses.get)
        assert set(saved_steps(tmp_path / out)) == {best, commands.events(out)["end"][-1]["step"]}, actions
        scored = commands.train(
            "--model", f"{out}/model", "-i", "story.txt", "-x", 0, "-g", 0, "-b", 2, "--val-batches", 99
        )
        assert scored["val"][0]["loss"] == pytest.approx(losses[best], abs=1e-5), actions


def test_a_copy_of_the_data_is_no_validation_unless_it_is_trusted(commands, tmp_path, make_llama):
    make_llama()
    for name in ("chat.jsonl", "copy.jsonl"):
        write_conversations(tmp_path / name, [3, 9, 5, 7])
    words = (FINETUNE, "chat", "chat.jsonl", *ON_CPU, "--val-data", "copy.jsonl", "--epochs", 1, "--out", "run")
    assert "a copy of chat.jsonl" in commands.refusal(*words)
    assert "holds epoch 1" in commands.output(*words, "--trust-data")
