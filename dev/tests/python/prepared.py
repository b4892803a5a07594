"""What the tests of data/prepare.py share: readers of its files, written from their description, and small inputs."""

import io
import json
import struct
from itertools import chain, groupby, pairwise

import numpy as np
import pyarrow
import pyarrow.parquet
from tokenizers import Tokenizer

PREPARE = "data/prepare.py"


def header_of(path):
    """The magic number, the version, the count, T and the tokenizer's fingerprint."""
    start = path.read_bytes()[:1024]
    assert not any(start[24:])
    return struct.unpack("<4iQ", start[:24])


def read_shard(path):
    magic, version, count, seq_len, _ = header_of(path)
    tokens = np.fromfile(path, {(20240520, 1, 0): "<u2", (20240801, 7, 0): "<u4"}[magic, version, seq_len], offset=1024)
    assert len(tokens) == count
    return tokens.tolist()


def read_split(folder, split):
    return [token for path in sorted(folder.glob(f"*{split}*.bin")) for token in read_shard(path)]


def read_all(folder):
    return read_split(folder, "val") + read_split(folder, "train")


def read_packed_file(path):
    """Each row as a list of conversations, and each of those as a list of (token, whether it counts)."""
    header = np.fromfile(path, "<i4", 256)
    magic, version, count, seq_len, _, _, row_count = header[:7]
    values = np.fromfile(path, "<u4", offset=1024)
    tokens, offsets = values[:count].tolist(), values[count:].tolist()
    assert (magic, version, header[7:].any()) == (20261226, 2, False)
    assert (len(offsets), offsets[0], offsets[-1]) == (row_count + 1, 0, count)
    rows = []
    for begin, end in pairwise(offsets):
        assert 2 <= end - begin <= seq_len + 1
        row = []
        for value in tokens[begin:end]:
            if value & 2**30:
                assert value < 2**31
                row.append([])
            row[-1].append((value % 2**30, value >= 2**31))
        rows.append(row)
    return rows


def read_packed(folder, split):
    return [row for path in sorted(folder.glob(f"{split}*.bin")) for row in read_packed_file(path)]


def read_rows(folder, split):
    """Each row as a list of (token, whether it counts), in either format."""
    rows = []
    for path in sorted(folder.glob(f"{split}*.bin")):
        if np.fromfile(path, "<i4", 2)[1] == 2:
            rows += [list(chain.from_iterable(row)) for row in read_packed_file(path)]
            continue
        magic, version, count, seq_len, _ = header_of(path)
        values = np.fromfile(path, "<u4", offset=1024)
        assert (magic, version, count) == (20261226, 1, len(values))
        rows += [[(value % 2**31, value >= 2**31) for value in row] for row in values.reshape(-1, seq_len + 1).tolist()]
    return rows


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer, row_group_size=100)
    return buffer.getvalue()


def chat(*texts, system=None):
    """The user and the assistant take turns."""
    turns = [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]
    return {"messages": [{"role": "system", "content": system}, *turns] if system else turns}


def asked(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"


def turn(question, answer):
    return f"{asked(question)}«{answer}<|im_end|>\n»"


class Chat:
    """Runs prepare.py with the chat tokenizer. Rows come back as text, with « and » around what counts."""

    def __init__(self, commands, folder):
        self.commands, self.folder, self.out = commands, folder, commands.folder / "out"
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))

    def words(self, records, name):
        data = records if isinstance(records, str | bytes) else json_lines(records)
        (self.commands.folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return PREPARE, name, "--tokenizer", self.folder, "--out", "out"

    def rows(self, records, *words, name="chat.jsonl"):
        self.output, self.errors = self.commands.finish(*self.words(records, name), *words)
        return self.split("train")

    def refusal(self, records, *words):
        return self.commands.refusal(*self.words(records, "chat.jsonl"), *words)

    def split(self, split):
        return [self.text_of(row) for row in read_rows(self.out, split)]

    def text_of(self, row):
        while row[-1] == (0, False):
            row = row[:-1]
        text = ""
        for counts, stretch in groupby(row, lambda entry: entry[1]):
            part = self.tokenizer.decode([token for token, _ in stretch], skip_special_tokens=False)
            text += f"«{part}»" if counts else part
        return text

    def use_template(self, template):
        edit_json(self.folder / "tokenizer_config.json", chat_template=template)


def edit_json(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))
