"""data/prepare.py with tokenizers of other kinds than GPT-2's, and on input that is already tokenised."""

import gzip
import io
import json
import shutil

import numpy as np
import pytest
import xxhash
from prepared import PREPARE, contents, header_of, json_lines, read_all, read_split
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers


def saved(tokenizer, folder, **settings):
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize("form", ["tokenizer.json", "vocab.json"])
def test_added_tokens_are_read_whole(prepare, tmp_path, tokenizer_folder, tokens_of, form, special):
    added = ["<|user|>", "<|bot|>"]
    if form == "tokenizer.json":
        tokenizer = Tokenizer.from_file(str(tokenizer_folder / form))
        (tokenizer.add_special_tokens if special else tokenizer.add_tokens)(added)
        saved(tokenizer, tmp_path / "own")
    else:
        folder = shutil.copytree(tokenizer_folder, tmp_path / "own", ignore=shutil.ignore_patterns("tokenizer.json"))
        (folder / "added_tokens.json").write_text(json.dumps({"<|user|>": 500, "<|bot|>": 501}))
        (folder / "special_tokens_map.json").write_text(json.dumps({"additional_special_tokens": added * special}))
    turn = [500, *tokens_of("Hi")[1:], 501, *tokens_of("Yes")[1:]]
    # The text is long enough to be cut, and most of the places where a word ends are inside an added token.
    assert prepare("<|user|>Hi<|bot|>Yes" * 5000, "--tokenizer", "own") == [0, *turn * 5000]


def like_llama_2(tokenizer):
    """It puts a space before every text, and does not split words."""
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.pre_tokenizer = None


def like_llama_3(tokenizer):
    """Punctuation takes the line ends that follow it."""
    words = pre_tokenizers.Split(Regex(r"[^\r\n\w]?\w+| ?[^\s\w]+[\r\n]*|\s+"), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])


@pytest.mark.parametrize("style", [like_llama_2, like_llama_3])
def test_a_llama_tokenizer_begins_and_ends_each_document(prepare, tmp_path, sample_file, style):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>"))
    style(tokenizer)
    long_texts = [sample_file.read_text(), "Stop.\n" * 9000]
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer.train_from_iterator([*long_texts[0].splitlines(keepends=True), *[".\n"] * 3000], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    saved(tokenizer, tmp_path / "own", bos_token="<s>", eos_token="</s>")

    records = json_lines({"text": text} for text in [*long_texts, "<s>a</s>"])
    expected = [token for text in [*long_texts, "a"] for token in [*tokenizer.encode(text).ids, 2]]
    assert prepare(records, "--tokenizer", "own") == expected
    assert expected.count(1) == expected.count(2) == 3
    assert (tmp_path / "out" / "vocab.json").exists() == (style is like_llama_3)


def test_a_sentencepiece_model_alone(prepare, tmp_path, sample_file):
    import sentencepiece

    (tmp_path / "own").mkdir()
    sentencepiece.SentencePieceTrainer.train(
        input=sample_file, model_prefix=tmp_path / "own" / "tokenizer", vocab_size=300, model_type="bpe", minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(str(tmp_path / "own" / "tokenizer.model"))
    (tmp_path / "own" / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    assert prepare("the king and the queen", "--tokenizer", "own") == [1, *pieces.encode("the king and the queen"), 2]
    assert "tokenizer.model" in contents(tmp_path / "out")


@pytest.mark.parametrize(("size", "layout"), [(65536, (20240520, 1)), (65537, (20240801, 7))])
def test_files_are_as_wide_as_the_vocabulary_needs(prepare, tmp_path, size, layout):
    tokenizer = Tokenizer(models.WordLevel({f"w{token}": token for token in range(size)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    saved(tokenizer, tmp_path / "own", eos_token="w9")
    assert prepare(f"w5 w{size - 1}", "--tokenizer", "own") == [5, size - 1, 9]
    assert header_of(tmp_path / "out" / "train_000000.bin")[:2] == layout


def test_a_tokenizer_without_a_separator_is_refused(commands, tmp_path):
    saved(Tokenizer(models.WordLevel({"a": 0}, "a")), tmp_path / "own")
    (tmp_path / "input").write_text("a")
    assert '"eos_token"' in commands.refusal(PREPARE, "input", "--tokenizer", "own", "--out", "out")


def test_files_record_the_base_vocabulary(prepare, tmp_path, tokenizer_folder, chat_folder):
    vocab = json.loads((tokenizer_folder / "vocab.json").read_text())
    expected = sum(xxhash.xxh3_64(text.encode(), seed=token).intdigest() for text, token in vocab.items()) % 2**64
    shutil.copytree(tokenizer_folder, tmp_path / "old", ignore=shutil.ignore_patterns("tokenizer.json"))
    for folder in (tokenizer_folder, chat_folder, "old"):
        prepare("some words " * 100, "--tokenizer", folder, split=True)
        assert [header_of(path)[4] for path in (tmp_path / "out").glob("*.bin")] == [expected, expected]


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


IDS = np.array([35615, *range(0, 50000, 50), 50256])  # As uint16, the first is gzip's mark.
ID_FILES = {
    "short.npy": (npy(IDS.astype("u2")), []),
    "long.npy": (npy(IDS.astype("i8")), []),
    "big-endian-rows.npy": (npy(IDS.astype(">i4").reshape(2, -1)), []),
    "packed.npy.gz": (gzip.compress(npy(IDS)), []),
    "train.bin": (IDS.astype("<u2").tobytes(), ["--format", "uint16"]),
    "train.bin.gz": (gzip.compress(IDS.astype("<u2").tobytes()), ["--format", "uint16"]),
    "wide.bin": (IDS.astype("<u4").tobytes(), ["--format", "uint32"]),
}


@pytest.mark.parametrize("name", ID_FILES)
def test_ids_are_copied_as_they_are(commands, tmp_path, name):
    data, words = ID_FILES[name]
    (tmp_path / name).write_bytes(data)
    commands.output(PREPARE, name, "--out", "out", *words)
    assert read_split(tmp_path / "out", "val") == IDS[:100].tolist()
    assert read_split(tmp_path / "out", "train") == IDS[100:].tolist()
    assert header_of(tmp_path / "out" / "train_000001.bin") == (20240520, 1, 902, 0, 0)


def test_one_large_id_at_the_end_widens_every_file(commands, tmp_path):
    ids = [*[7] * 300000, 128000]
    (tmp_path / "a.npy").write_bytes(npy(np.array(ids, "u4")))
    commands.output(PREPARE, "a.npy", "--out", "out")
    assert read_all(tmp_path / "out") == ids
    assert header_of(tmp_path / "out" / "val_000000.bin")[:2] == (20240801, 7)


def test_ids_with_their_tokenizer(prepare, commands, tmp_path, flags):
    assert prepare(npy(np.arange(500)), name="a.npy", split=True) == list(range(500))
    assert header_of(tmp_path / "out" / "val_000000.bin")[4] != 0
    assert "tokenizer.json" in contents(tmp_path / "out")
    (tmp_path / "a.npy").write_bytes(npy(np.arange(501)))
    assert "holds the id 500" in commands.refusal(PREPARE, "a.npy", *flags)


BAD_ID_FILES = {
    "nanogpt.bin": (IDS[1:].astype("<u2").tobytes(), [], "add --format uint16"),
    "wider.bin": (IDS.astype("<u4").tobytes(), ["--format", "uint16"], "use --format uint32"),
    "narrower.bin": (IDS.astype("<u2").tobytes(), ["--format", "uint32"], "use --format uint16"),
    "odd.bin": (b"abc", ["--format", "uint16"], "ends in the middle"),
    "floats.npy": (npy(IDS / 2), [], "holds float64 values"),
    "labels.npy": (npy(np.array([5, -100])), [], "holds -100"),
    "columns.npy": (npy(IDS.reshape(2, -1).T), [], "column by column"),
    "cut.npy": (npy(IDS)[:-8], [], "has 1,001 ids, and its header says 1,002"),
    "empty.npy": (npy(IDS[:0]), [], "there is no text"),
}


@pytest.mark.parametrize("name", BAD_ID_FILES)
def test_a_bad_file_of_ids(commands, tmp_path, name):
    data, words, message = BAD_ID_FILES[name]
    (tmp_path / name).write_bytes(data)
    refusal = commands.refusal(PREPARE, name, "--out", "out", *words)
    assert message in refusal
    assert "--encoding" not in refusal
    assert not (tmp_path / "out").exists()


def test_ids_and_text_do_not_mix(commands, tmp_path, flags):
    (tmp_path / "a.npy").write_bytes(npy(np.arange(9)))
    (tmp_path / "b.txt").write_text("words")
    assert "Prepare each kind in its own run" in commands.refusal(PREPARE, "a.npy", "b.txt", *flags)
