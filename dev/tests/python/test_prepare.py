"""data/prepare.py: whatever form the text comes in, the tokens are those of the tokenizer on the clean text."""

import bz2
import fcntl
import gzip
import io
import json
import lzma
import os
import shlex
import signal
import struct
import subprocess
import sys
import tarfile
import termios
import zipfile
from pathlib import Path

import pyarrow
import pytest
from prepared import PREPARE, contents, parquet, read_all, read_shard, read_split
from tokenizers import Tokenizer

SCRIPT = Path(__file__).resolve().parents[3] / PREPARE
TEXT = "Naïve café, 日本語 and 🙂.\n\nA second paragraph isn't long.\n  Indented.\n" * 20
RECORDS = [f"Record {number} says:\n“hello”." for number in range(300)]
JSON_LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in RECORDS)


def zipped(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


CLEAN = TEXT.encode()
TEXT_FORMS = {
    "plain.txt": CLEAN,
    "a [1] *?'.csv": CLEAN,
    "marked": TEXT.encode("utf-8-sig"),
    "notepad.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "wide": TEXT.encode("utf-32"),
    "old-mac": TEXT.replace("\n", "\r").encode(),
    "two-members.gz": gzip.compress(CLEAN[:100]) + gzip.compress(CLEAN[100:]),
    "two-frames.zst": zstd(CLEAN[:100]) + zstd(CLEAN[100:]),
    "xz-without-suffix": lzma.compress(CLEAN),
    "notepad.bz2": bz2.compress(TEXT.encode("utf-16"), 1),
    "finder.zip": zipped({"a/": "", "a/text.gz": gzip.compress(CLEAN), "__MACOSX/._a": "\0", "a/.DS_Store": "\0"}),
}
RECORD_FORMS = {
    "records.jsonl": JSON_LINES.encode(),
    "no-suffix": JSON_LINES.rstrip().encode(),
    "windows.json": JSON_LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "records.jsonl.zst": zstd(JSON_LINES.encode()),
    "array.json": json.dumps([{"id": 10**30, "text": text} for text in RECORDS], indent=2).encode(),
    "array-from-powershell": json.dumps([{"Text": text} for text in RECORDS], ensure_ascii=False).encode("utf-16"),
    "array.json.gz": gzip.compress(json.dumps([{"text": text} for text in RECORDS]).encode()),
    "joined.jsonl": "".join("\ufeff" + line for line in JSON_LINES.splitlines(keepends=True)).encode(),
    "table": parquet(id=range(len(RECORDS)), text=RECORDS),
    "table.zip": zipped({"a.parquet": parquet(text=RECORDS)}),
}


@pytest.mark.parametrize("name", TEXT_FORMS)
def test_text_as_people_save_it(prepare, tokens_of, name):
    assert prepare(TEXT_FORMS[name], name=name) == tokens_of(TEXT)


@pytest.mark.parametrize("name", RECORD_FORMS)
def test_each_record_is_a_document(prepare, tokens_of, name):
    assert prepare(RECORD_FORMS[name], name=name) == tokens_of(*RECORDS)


def test_options_settle_what_the_content_cannot(prepare, tokens_of):
    assert prepare("“café”".encode("cp1252"), "--encoding", "cp1252") == tokens_of("“café”")
    assert prepare(JSON_LINES, "--format", "text") == tokens_of(JSON_LINES)
    assert prepare('{"text": "no", "body": "yes"}', "--field", "body") == tokens_of("yes")


@pytest.mark.parametrize(
    ("data", "place"),
    [
        ('{"text": "a"}\n{"text": null}\n{"text": "b"}', "line 2"),
        ('[{"text": "a"}, {"text": null}, {"text": "b"}]', "record 2"),
        (parquet(text=["a", None, "b"]), "row 2"),
    ],
    ids=["lines", "array", "parquet"],
)
def test_a_null_text_is_skipped_and_counted(prepare, tokens_of, data, place):
    assert prepare(data) == tokens_of("a", "b")
    assert "skipped 1 of 3 records" in prepare.errors
    assert f"input, {place}" in prepare.errors


def test_several_fields(prepare, tokens_of):
    records = '{"q": "Why?", "a": "So."}\n{"q": null, "a": "Alone."}'
    assert prepare(records, "--field", "q", "--field", "a") == tokens_of("So.", "Alone.")
    assert "--fields q,a" in prepare.errors
    assert prepare(records, "--fields", "q,a") == tokens_of("Why?\n\nSo.", "Alone.")
    assert prepare.errors == ""


def test_the_marker_separates_documents_only_in_plain_text(prepare, tokens_of):
    # The first marker lies across two of the blocks that are read.
    first = "word " * 3276
    assert prepare(f"{first}<|endoftext|>b<|endoftext|>") == tokens_of(first, "b")
    assert prepare(r'{"text": "a<|endoftext|>b \ud83d"}') == tokens_of("a<|endoftext|>b \ufffd")


def test_cutting_a_long_document_changes_no_token(prepare, tokens_of, sample_file):
    text = sample_file.read_text() + "the   end \n\n\n" * 9000 + "there,then'se_" * 9000 + sample_file.read_text() * 25
    assert prepare(text) == tokens_of(text)
    assert prepare(json.dumps({"text": text})) == tokens_of(text)


def test_memory_does_not_grow_with_one_long_line(tmp_path, flags):
    # A process's peak includes that of the one that forked it, so a small one stands between us.
    measure = "import resource as r, subprocess as s, sys; s.check_call(sys.argv[1:]); print(r.getrusage(-1).ru_maxrss)"

    def peak(megabytes):
        (tmp_path / "input").write_text("the king and the queen, " * (megabytes * 10**6 // 24))
        words = [sys.executable, "-c", measure, sys.executable, SCRIPT, "input", *flags]
        environment = os.environ | {"RAYON_NUM_THREADS": "2"}
        return int(subprocess.check_output(words, cwd=tmp_path, env=environment).split()[-1])

    assert peak(16) < 1.25 * peak(4)


def test_a_terminal_gets_a_progress_bar(tmp_path, flags):
    (tmp_path / "input").write_text(TEXT)
    screen, terminal = os.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    subprocess.run([sys.executable, SCRIPT, "input", *flags], cwd=tmp_path, stderr=terminal, check=True)
    os.close(terminal)
    with os.fdopen(screen, "rb", buffering=0) as shown:
        assert b"0%|" in shown.read(4096)


def test_a_glob_is_read_and_the_printed_flags_train(commands, tmp_path, flags, tokens_of):
    for name, text in {"b.txt": "second " * 400, "a.txt": TEXT, "c.md": "not matched"}.items():
        (tmp_path / name).write_text(text)
    output = commands.output(PREPARE, "*.txt", *flags, "--out", "my [out]", "--shard-tokens", 1000)
    folder, expected = tmp_path / "my [out]", tokens_of(TEXT, "second " * 400)
    assert sorted(read_all(folder)) == sorted(expected)
    assert len(read_shard(folder / "train_000001.bin")) == 1000

    printed = shlex.split(output.splitlines()[-1].removeprefix("Give train_gpt:"))
    events = commands.train(*printed, "--vocab", 500, "--steps", 1, "--seq-len", 16, "--export", "export")
    assert len(events["val"]) == 2
    assert {"vocab.json", "merges.txt", "tokenizer.json"} <= set(contents(tmp_path / "export"))


@pytest.mark.parametrize("kept", [("tokenizer.json",), ("vocab.json", "merges.txt")])
def test_either_form_of_tokenizer(prepare, tmp_path, tokenizer_folder, tokens_of, kept):
    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    files = contents(tokenizer_folder) | {"tokenizer.json": tokenizer.to_str().encode()}
    (tmp_path / "own").mkdir()
    for name in kept:
        (tmp_path / "own" / name).write_bytes(files[name])
    assert prepare(TEXT, "--tokenizer", "own") == tokens_of(TEXT)
    assert json.loads((tmp_path / "out" / "vocab.json").read_text()) == tokenizer.get_vocab()


def test_the_tinyshakespeare_preset_splits_as_llmc_does(prepare, tmp_path, tokens_of, sample_file):
    text = sample_file.read_text() * 3 + "\n\n\nodd\n\n\n\nend"
    *paragraphs, last = text.split("\n\n")
    assert prepare(text, "--preset", "tinyshakespeare", split=True) == tokens_of(
        *(part + "\n\n" for part in paragraphs), last
    )
    assert len(read_shard(tmp_path / "out" / "tiny_shakespeare_val.bin")) == 32768
    assert read_shard(tmp_path / "out" / "tiny_shakespeare_train.bin") == read_split(tmp_path / "out", "train")


@pytest.mark.parametrize(("preset", "prefix"), [("fineweb", "fineweb"), ("fineweb-edu", "edu_fineweb")])
def test_the_fineweb_presets_validate_on_the_first_shard(prepare, tmp_path, tokens_of, preset, prefix):
    expected = tokens_of(*RECORDS)
    assert prepare(parquet(text=RECORDS), "--preset", preset, "--shard-tokens", 2000, split=True) == expected
    assert read_shard(tmp_path / "out" / f"{prefix}_val_000000.bin") == expected[:2000]
    assert read_shard(tmp_path / "out" / f"{prefix}_train_000001.bin") == expected[2000:4000]
    assert prepare(parquet(text=RECORDS), "--preset", preset, split=True) == expected
    assert read_split(tmp_path / "out", "val") == expected[: len(expected) // 10]


def test_a_hugging_face_data_set(commands, tmp_path, flags, tokens_of):
    import datasets

    (tmp_path / "repository").mkdir()
    (tmp_path / "repository" / "train.parquet").write_bytes(parquet(text=RECORDS))
    commands.output(PREPARE, "--dataset", "repository", "--val-tokens", 0, *flags)
    assert read_all(tmp_path / "out") == tokens_of(*RECORDS)

    datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": RECORDS[:9]})).save_to_disk(tmp_path / "saved")
    commands.output(PREPARE, "--dataset", "saved", "--split", "test", "--val-tokens", 0, *flags)
    assert read_all(tmp_path / "out") == tokens_of(*RECORDS[:9])
    assert "no/such could not be read" in commands.refusal(PREPARE, "--dataset", "no/such", *flags)


BAD_FILES = {
    "cut.jsonl": ((JSON_LINES * 3).encode() + b'{"text": "cut', "cut.jsonl, line 901 is not a whole JSON record"),
    "field.jsonl": (b'{"text": "a"}\n\n{"body": "b"}\n', 'field.jsonl, line 3 has no "text", only ["body"]'),
    "number.jsonl": (b'{"text": 1}\n', 'number.jsonl, line 1: "text" is of type int'),
    "string.jsonl": (b'"a"\n', "string.jsonl, line 1 is not an object"),
    "array.json": (b'[{"text": "a"}, {"body": "b"}]', 'array.json, record 2 has no "text"'),
    "cut.json": (b'[{"text": "a"}, {"text": "b', "cut.json is not valid JSON after record 1"),
    "column.parquet": (parquet(body=RECORDS), 'has no "text", only ["body"]'),
    "cut.parquet": (parquet(text=RECORDS)[:-20], "cut.parquet is cut short"),
    "latin.txt": (b"a\n" * 20000 + b"caf\xe9\n", "latin.txt, line 20001 is not UTF-8 text"),
    "unmarked.txt": ("text".encode("utf-16-le"), "--encoding utf-16-le"),
    "cut.gz": (gzip.compress(CLEAN)[:-20], "cut.gz is cut short"),
    "cut.zst": (zstd(CLEAN)[:-20], "cut.zst is cut short"),
    "cut.xz": (lzma.compress(CLEAN)[:-20], "cut.xz is cut short"),
    "cut.bz2": (bz2.compress(CLEAN)[:-20], "cut.bz2 is cut short"),
    "cut.zip": (zipped({"a": CLEAN})[:-20], "cut.zip is cut short"),
    "bad.zip": (zipped({"a.jsonl": "{"}), "bad.zip/a.jsonl, line 1"),
    "letter.docx": (zipped({"[Content_Types].xml": "<a/>"}), "Save it as plain text"),
    "a.tar.gz": (tarred(), "is a tar archive"),
    "tokens.bin": (struct.pack("<256i", 20240520, 1, *[0] * 254), "already a token file"),
    "wide.bin": (struct.pack("<256i", 20240801, 7, *[0] * 254), "already a token file"),
    "rows.bin": (struct.pack("<256i", 20261226, 1, *[0] * 254), "already a token file"),
    "pointer.parquet": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "empty.txt": (b"", "there is no text in empty.txt"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_is_named_and_leaves_nothing(commands, tmp_path, flags, name):
    data, message = BAD_FILES[name]
    (tmp_path / name).write_bytes(data)
    assert message in commands.refusal(PREPARE, name, *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "start", "place"),
    [("a.jsonl.gz", '{"text": "a"}\n{"text": "', "line 2"), ("a.json.gz", '[{"text": "a"}, {"text": "', "record 2")],
)
def test_a_record_past_the_limit_is_refused_before_its_end(commands, tmp_path, flags, name, start, place):
    (tmp_path / name).write_bytes(gzip.compress(start.encode()) + gzip.compress(b"a" * 2**20) * 1024)
    assert f"{name}, {place} is longer than 268,435,456 characters" in commands.refusal(PREPARE, name, *flags)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "there is nothing to read"),
        ("missing*", "missing* matches no file"),
        ("input --val-data input", "leaves nothing to train on"),
        ("input --val-data input --val-tokens 5", "Leave out --val-tokens"),
        ("input --dataset a/b", "not both"),
        ("input --split test", "go with a Hugging Face data set"),
        ("input --val-tokens 1000000", "leaves none"),
        ("input --shard-tokens 0", "--shard-tokens must be"),
        ("input --encoding klingon", "klingon is unknown"),
        ("input --tokenizer .", "has neither"),
        ("input --tokenizer no/such", "could not be fetched"),
        ("input --field a --fields a,b", "either --field or --fields"),
        ("input --separator ab", "--separator takes one character"),
        ("input --seq-len 0", "--seq-len must be"),
        ("input --chat", "has no chat template"),
        ("input --out input", "input is a file"),
    ],
)
def test_a_bad_command_line(commands, tmp_path, flags, words, message):
    (tmp_path / "input").write_text(TEXT)
    assert message in commands.refusal(PREPARE, *flags, *words.split())


def test_a_second_run_replaces_only_its_own_files(prepare, commands, tmp_path, flags, tokens_of):
    prepare(TEXT, "--shard-tokens", 100)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    assert prepare("short", "--val-tokens", 0) == tokens_of("short")
    assert (tmp_path / "out" / "notes.txt").read_text() == "mine"
    (tmp_path / "out" / "other_train.bin").write_text("mine")
    assert "holds other_train.bin, which prepare did not write" in commands.refusal(PREPARE, "input", *flags)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_run_leaves_the_earlier_result(prepare, commands, tmp_path, flags, tokens_of, stop):
    prepare(TEXT)
    before = contents(tmp_path / "out")
    os.mkfifo(tmp_path / "pipe")
    with commands.start(PREPARE, "pipe", *flags) as process, (tmp_path / "pipe").open("w"):
        assert "another command is writing to out" in commands.refusal(PREPARE, "input", *flags)
        process.send_signal(stop)
        assert process.wait() != 0
    assert {name: (tmp_path / "out" / name).read_bytes() for name in before} == before
    assert prepare("short") == tokens_of("short")
    assert not (tmp_path / "out" / ".unfinished").exists()


@pytest.mark.slow
def test_tinyshakespeare_has_llmcs_token_counts(commands, tmp_path):
    local = [Path(os.environ["TINY_SHAKESPEARE"]).resolve()] if "TINY_SHAKESPEARE" in os.environ else []
    commands.output(PREPARE, "--preset", "tinyshakespeare", *local, "--out", "out")
    assert [len(read_split(tmp_path / "out", split)) for split in ("val", "train")] == [32768, 305260]
