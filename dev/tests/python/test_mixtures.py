"""prepare --weights, finetune on several files, and the tools that read a run with several sources."""

import json
import random
import shlex
from itertools import groupby

import pytest
from prepared import PREPARE, chat, contents, json_lines, read_rows, read_shard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from train_gpt_tools.data.mixture import source_names

SMALL = ("--layers", 1, "--heads", 1, "--width", 8, "--context", 16, "-b", 2, "-g", 0)


def sources_in(folder):
    return json.loads((folder / "mixture.json").read_text())["sources"]


def tokens_in(folder, pattern):
    return [token for path in sorted(folder.glob(pattern)) for token in read_shard(path)]


@pytest.fixture
def texts(tmp_path, sample_file):
    text = sample_file.read_text()
    (tmp_path / "plays.txt").write_text(text[:9000])
    (tmp_path / "values").mkdir()
    (tmp_path / "values" / "a.txt").write_text(text[9000:12000])
    (tmp_path / "values" / "b.txt").write_text(text[12000:14000])
    return ("plays.txt", "values")


def test_each_input_becomes_the_source_that_it_would_be_alone(commands, tmp_path, texts, tokenizer_folder):
    flags = ("--tokenizer", tokenizer_folder, "--shard-tokens", 1500)
    output = commands.output(PREPARE, *texts, "--weights", "70%, 30", *flags, "--out", "out")
    assert output.endswith("Give train_gpt: --train-data out/mixture.json\n")
    sources = sources_in(tmp_path / "out")
    assert [(source["name"], source["weight"]) for source in sources] == [("plays", 70), ("values", 30)]
    for source, text in zip(sources, texts, strict=True):
        commands.output(PREPARE, text, *flags, "--out", "alone")
        for split in ("train", "val"):
            assert tokens_in(tmp_path / "out", source[split]) == tokens_in(tmp_path / "alone", f"{split}*.bin") != []

    # Preparing again leaves nothing of the mixture behind.
    commands.output(PREPARE, texts[1], *flags, "--out", "out")
    assert contents(tmp_path / "out").keys() == contents(tmp_path / "alone").keys()


def test_what_one_source_holds_out_no_other_trains_on(commands, tmp_path, tokenizer_folder):
    documents = [f"Document {number}." for number in range(200)]
    (tmp_path / "a.jsonl").write_text(json_lines({"text": text} for text in documents))
    (tmp_path / "b.jsonl").write_text(json_lines({"text": text} for text in documents[::7]))
    words = ("a.jsonl", "b.jsonl", "--weights", "size", "--val-tokens", 60, "--tokenizer", tokenizer_folder)
    commands.output(PREPARE, *words, "--out", "out")

    def documents_in(pattern):
        stretches = groupby(tokens_in(tmp_path / "out", pattern), bool)  # Token 0 stands between documents.
        return {tuple(tokens) for is_text, tokens in stretches if is_text}

    assert len(documents_in("val*.bin")) > 5
    assert documents_in("val*.bin").isdisjoint(documents_in("train*.bin"))
    for source in sources_in(tmp_path / "out"):
        assert source["weight"] == len(tokens_in(tmp_path / "out", source["train"]))


def test_a_small_source_that_repeats_part_of_a_large_one_leaks_nothing(commands, tmp_path, flags):
    generator = random.Random(1)
    documents = ["".join(generator.choices("abcdefghij ", k=400)) for _ in range(60)]
    (tmp_path / "all.jsonl").write_text(json_lines({"text": text} for text in documents))
    (tmp_path / "best.jsonl").write_text(json_lines({"text": text} for text in documents[:6]))
    commands.output(PREPARE, "all.jsonl", "best.jsonl", "--weights", "1,1", *flags)

    def stretches_in(pattern):
        tokens = tokens_in(tmp_path / "out", pattern)
        return {tuple(tokens[start : start + 16]) for start in range(len(tokens) - 16)}

    assert len(stretches_in("val.best*")) > 100
    assert stretches_in("val*.bin").isdisjoint(stretches_in("train*.bin"))


def test_small_files_of_conversations_validate_if_together_they_have_ten(commands, tmp_path, chat_folder):
    for name in "ab":
        (tmp_path / f"{name}.jsonl").write_text(json_lines(chat(f"{name}{number}", "x") for number in range(6)))
    commands.output(PREPARE, "a.jsonl", "b.jsonl", "--weights", "size", "--tokenizer", chat_folder, "--out", "out")
    assert [len(read_rows(tmp_path / "out", f"val.{name}")) for name in "ab"] == [1, 1]


def test_conversations_get_one_length_and_finetune_validates_on_each(commands, tmp_path, chat_folder, make_llama):
    make_llama()
    shared = [chat(f"Say {number}.", "the king") for number in range(30)]
    (tmp_path / "short.jsonl").write_text(json_lines(shared))
    (tmp_path / "long.jsonl").write_text(
        json_lines([*shared[:9], *(chat(f"{n}?", "she was " * 20) for n in range(20))])
    )
    words = ("scripts/finetune.sh", "chat", "short.jsonl", "long.jsonl", "--device", "cpu", "--no-pack", "-o", "run")
    commands.output(*words, "--epochs", 1, "--stop-after", 2)
    tokens = tmp_path / "run" / "tokens"
    train, val = read_rows(tokens, "train"), read_rows(tokens, "val")
    assert (len(train) + len(val), len({len(row) for row in train + val})) == (59, 1)
    assert not any(row in train for row in val)
    assert [source["weight"] for source in sources_in(tokens)] == [
        len(read_rows(tokens, f"train.{name}")) for name in ("short", "long")
    ]

    assert "does not hold the data" in commands.refusal(*words[:3], *words[4:], "--resume")
    assert "holds epoch 1" in commands.output(*words, "--resume")
    assert [list(event["sources"]) for event in commands.events("run")["val"]] == [["short", "long"]] * 2
    assert len((tokens / "held_out.jsonl").read_text().splitlines()) == len(val)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("plays.txt values --weights 70", "a number above 0 for each of the 2 inputs"),
        ("plays.txt values --weights 70,0", "a number above 0"),
        ("plays.txt values --weights=1,nan", "a number above 0"),
        ("values values/a.txt --weights 1,1", "a.txt is in both values and values/a.txt"),
        ("plays.txt chat.jsonl --weights 1,1", "plays.txt holds documents, and chat.jsonl holds conversations"),
        ("plays.txt empty.txt --weights 1,1", "there is no text in empty.txt"),
        ("plays.txt values --weights 1,1 --out own", "own holds mixture.json, which prepare did not write"),
    ],
)
def test_bad_mixtures_are_refused(commands, tmp_path, texts, flags, words, message):
    (tmp_path / "chat.jsonl").write_text(json_lines([chat("a", "b")]))
    (tmp_path / "empty.txt").touch()
    (tmp_path / "own").mkdir()
    (tmp_path / "own" / "mixture.json").write_text("mine")
    assert message in commands.refusal(PREPARE, *flags, *shlex.split(words))


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["a/plays.jsonl.gz", "code/", "web/*.txt", "my [notes].txt"], ["plays", "code", "web", "my_notes"]),
        (["en/train.csv", "de/Train.csv", "x.csv"], ["en-train", "de-Train", "x"]),
        (["a.csv", "a.txt"], ["a-1", "a-2"]),
    ],
)
def test_sources_are_named_after_their_inputs(patterns, names):
    assert source_names(patterns) == names


def test_verify_plot_and_tensorboard_know_the_sources(commands, tmp_path, texts, flags):
    commands.output(PREPARE, *texts, "--weights", "3,1", *flags)
    commands.output("train_gpt", *SMALL, "-i", "out/mixture.json", "-x", 6, "-n", 3, "--stop-after", 3, "-o", "run")
    (tmp_path / "out").rename(tmp_path / "moved [1]")
    commands.output("train_gpt", "-i", "moved [1]/mixture.json", "--resume", "-o", "run")
    mixture = tmp_path / "moved [1]" / "mixture.json"
    mixture.write_text(mixture.read_text().replace('"weight": 3', '"weight": 1'))
    commands.environment["RANKS"] = "2"
    assert "The bits agree" in commands.output("scripts/verify.sh", "run")

    other = commands.train(*SMALL, "-i", mixture, "-x", 6)["val"][-1]
    output, errors = commands.finish("scripts/plot.py", "run", "run1", "--labels", "a,b", "--out", "study.svg")
    assert "name one mixture as --val-data" in errors
    assert [f"{loss:.4f}" for loss in (other["loss"], *other["sources"].values())] + ["6", "2", "b"] in [
        line.split() for line in output.splitlines()
    ]
    assert "Validation: values" in (tmp_path / "study.svg").read_text()

    commands.output("scripts/to_tensorboard.py", "run1")
    reader = EventAccumulator(str(tmp_path / "run1" / "tensorboard")).Reload()
    assert reader.Scalars("val/sources/values")[-1].value == pytest.approx(other["sources"]["values"])
