"""data/prepare.py: which files are read, what validates, and what a kill leaves."""

import shutil
import signal

import numpy as np
import pytest
from prepared import PREPARE, chat, contents, json_lines, read_all, read_split, turn


def documents_in(tokens):
    return [tuple(part) for part in np.split(tokens, np.flatnonzero(np.array(tokens) == 0)[1:])]


def test_a_sorted_file_is_sampled_throughout_whatever_its_order(run):
    records = [chat(f"{topic} {number}", "a") for topic in "xyz" for number in range(100)]
    train, val = run.rows(records), run.split("val")
    assert (len(train), len(val)) == (270, 30)
    assert all(5 <= sum(f"\n{topic} " in row for row in val) <= 15 for topic in "xyz")
    everything = [turn(record["messages"][0]["content"], "a") for record in records]
    assert train == [row for row in everything if row not in val]
    run.rows(records[::-1])
    assert run.split("val") == val[::-1]


def test_duplicates_stay_on_one_side(run):
    records = [chat("a", str(number % 60)) for number in range(180)] + [chat("a", "again")] * 120
    train, val = run.rows(records), run.split("val")
    assert (len(train), len(val)) == (270, 30)
    assert not set(train) & set(val)


@pytest.mark.parametrize(
    ("answers", "held_out", "note"),
    [("bcdefghijk", 1, ""), ("bbbbbbbccc", 3, ""), ("bcdefghij", 0, "fewer than ten"), ("b" * 10, 0, "all the same")],
)
def test_ten_conversations_get_a_validation_set(run, answers, held_out, note):
    train = run.rows([chat("a", answer) for answer in answers])
    assert (len(train), len(run.split("val"))) == (len(answers) - held_out, held_out)
    assert note in run.output
    assert ("no validation" in run.output) == bool(note)


def test_val_tokens_sets_how_many_conversations_validate(run):
    records, rows = [chat("a", c) for c in "bcdefghijklmnopqrstu"], [turn("a", c) for c in "bcdefghijklmnopqrstu"]
    length = len(run.tokenizer.encode(rows[0].replace("«", "").replace("»", "")).ids)
    assert (len(run.rows(records, "--val-tokens", 3 * length)), len(run.split("val"))) == (17, 3)
    assert run.rows(records, "--val-tokens", 0, "--seq-len", 49, "--shard-tokens", 420) == rows
    assert sorted(path.name for path in run.out.glob("*.bin")) == [f"train_00000{number}.bin" for number in range(3)]
    assert "leaves none of the 20 conversations" in run.refusal(records, "--val-tokens", 9999)


def test_short_documents_are_split_whole_and_duplicates_stay_together(prepare, tmp_path, tokens_of):
    texts = [f"{topic} {number % 150}" for topic in ("king", "queen") for number in range(300)]
    prepare(json_lines({"text": text} for text in texts), split=True)
    train, val = (documents_in(read_split(tmp_path / "out", split)) for split in ("train", "val"))
    everything = documents_in(tokens_of(*texts))
    assert train == [document for document in everything if document not in val]
    assert val == [document for document in everything if document not in train]
    assert sum(map(len, val)) == pytest.approx(sum(map(len, everything)) / 10, abs=8)
    assert 0.25 < sum(document in everything[:300] for document in val) / len(val) < 0.75


@pytest.mark.parametrize("lines", [300, 60_000])
def test_one_book_is_split_too(prepare, run, tmp_path, tokens_of, lines):
    text = "".join(f"{number}\n" for number in range(lines))
    assert sorted(prepare(text, split=True)) == sorted(tokens_of(text))
    val = read_split(tmp_path / "out", "val")
    assert len(val) == pytest.approx(len(tokens_of(text)) / 10, rel=0.15)
    numbers = [int(word) for word in run.tokenizer.decode(val).split()]
    assert min(numbers) < lines / 2 < np.quantile(numbers, 0.9)


def test_val_data_validates_and_nothing_else_does(run, prepare, commands, tmp_path, tokens_of):
    (tmp_path / "val.jsonl").write_text(json_lines([chat("a", "~" * 50)]))
    answers = "bcdefghijklm"
    assert run.rows([chat("a", c) for c in answers], "--val-data", "val.jsonl") == [turn("a", c) for c in answers]
    assert run.split("val") == [turn("a", "~" * 50)]

    (tmp_path / "val.txt").write_text("held out")
    prepare("the king " * 99, "--val-data", "val.txt", split=True)
    assert [read_split(run.out, split) for split in ("val", "train")] == [
        tokens_of("held out"),
        tokens_of("the king " * 99),
    ]
    assert "has plain text too" in run.refusal([chat("a", "b")], "--val-data", "val.txt")

    np.save(tmp_path / "train.npy", np.arange(50))
    np.save(tmp_path / "val.npy", np.array([70000]))
    commands.output(PREPARE, "*.npy", "--val-data", "val.npy", "--out", "ids")
    assert [read_split(tmp_path / "ids", split) for split in ("val", "train")] == [[70000], list(range(50))]


@pytest.mark.parametrize(
    "patterns", [["books"], ["books/**/*.txt"], ["books/a.txt", "books/*.txt", "./books/../books/*/*.txt", "link"]]
)
def test_each_input_is_read_once_and_never_the_output(commands, tmp_path, flags, tokens_of, patterns):
    (tmp_path / "books" / "more").mkdir(parents=True)
    for name in ("more/c.txt", "b.txt", "a.txt", ".hidden.txt"):
        (tmp_path / "books" / name).write_text(name)
    (tmp_path / "link").symlink_to("books/b.txt")
    for out in ("books/tokens", "books/tokens", "books/other"):
        commands.output(PREPARE, *patterns, *flags, "--out", out, "--val-tokens", 0)
        assert read_all(tmp_path / out) == tokens_of("a.txt", "b.txt", "more/c.txt")
    assert "is what prepare itself wrote" in commands.refusal(PREPARE, "books/tokens", *flags)


def test_a_file_name_stays_text_in_the_terminal(commands, flags):
    assert "a\\x1b[2J matches no file" in commands.refusal(PREPARE, "a\x1b[2J", *flags)


KILLER = """
import os, signal, sys
left = int(os.environ["KILL_AT"])
def hook(event, arguments):
    global left
    if event in ("os.rename", "os.remove") and (left := left - 1) < 0:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(hook)
"""


@pytest.mark.parametrize("shared", [False, True])
def test_a_kill_while_the_files_move_leaves_no_part_of_a_set(commands, tmp_path, shared):
    """In a folder with other files they move one by one, and train_gpt refuses it until prepare.py has finished."""
    words = {}
    for name, count in (("old", 200), ("new", 300)):
        np.save(tmp_path / f"{name}.npy", np.full(count, count // 2))
        words[name] = (PREPARE, f"{name}.npy", "--val-tokens", 0, "--shard-tokens", 100, "--out")
        commands.output(*words[name], name)
    old, new = (read_all(tmp_path / name) for name in words)
    if shared:
        (tmp_path / "old" / "notes").write_text("mine")
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook" / "sitecustomize.py").write_text(KILLER)
    usual, out, outcomes = commands.environment, tmp_path / "out", set()

    for moment in range(0, 99, 2):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        commands.environment = usual | {"PYTHONPATH": "hook", "KILL_AT": str(moment), "PYTHONDONTWRITEBYTECODE": "1"}
        with commands.start(*words["new"], "out") as process:
            process.communicate()
        commands.environment = usual
        if process.returncode != -signal.SIGKILL:
            break
        if (out / ".incomplete").exists():
            outcomes.add("refused")
            if list(out.glob("train*.bin")):
                assert "is incomplete" in commands.refusal("train_gpt", "-i", "out/train*.bin", "-t", 8, "-x", 1)
        else:
            outcomes.add({tuple(old): "old", tuple(new): "new"}[tuple(read_all(out))])
        commands.output(*words["new"], "out")
        assert set(contents(out)) == set(contents(tmp_path / "new")) | ({"notes"} if shared else set())
    assert (process.returncode, read_all(out)) == (0, new)
    assert outcomes == ({"old", "refused"} if shared else {"old", "new"})


def test_a_copy_of_a_validation_file_is_treated_like_the_file_itself(commands, tmp_path, flags, tokens_of):
    (tmp_path / "texts").mkdir()
    for name, text in (("texts/a.txt", "The first."), ("texts/b.txt", "The other."), ("copy.txt", "The other.")):
        (tmp_path / name).write_text(text)
    assert "a copy of texts/b.txt" in commands.refusal(PREPARE, "texts/b.txt", "--val-data", "copy.txt", *flags)
    assert "texts/b.txt is a copy" in commands.finish(PREPARE, "texts", "--val-data", "copy.txt", *flags)[1]
    assert read_split(tmp_path / "out", "train") == tokens_of("The first.")
    commands.finish(PREPARE, "texts", "--val-data", "copy.txt", "--trust-data", *flags)
    assert read_split(tmp_path / "out", "train") == tokens_of("The first.", "The other.")
