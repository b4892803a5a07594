"""data/prepare.py on CSV and TSV: a table gives the tokens of its texts, however a spreadsheet saved it."""

import csv
import gzip
import io

import pytest
from prepared import PREPARE

TEXTS = ["Plain.", "One, two; three\tfour | five", 'She said "café",\n\nand left.', " 007", "NA", "'tis 'ere"]


def table(header=("id", "body", "note"), texts=TEXTS, **dialect):
    file = io.StringIO()
    rows = [[number, text, "x"] for number, text in enumerate(texts)]
    csv.writer(file, **{"lineterminator": "\n"} | dialect).writerows([header, *rows])
    return file.getvalue()


FORMS = {
    "plain.csv": table(),
    "tabs.tsv": table(delimiter="\t"),
    "pipes.csv": table(delimiter="|"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "EXCEL.CSV": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "german.csv": table(delimiter=";"),
    "unicode-text.txt": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "old-mac.csv": table().replace("\n", "\r"),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "The body of my notes,,\nSaved in March, 2024\n,,\n" + table(),
    "capitals.csv": table(("ID", " Body ", "Note")),
    "wrapped-header.csv": table(("id", "body", "a long\nnote")),
    "blank-rows.csv": "\n" + table().replace("x\n", "x\n,,\n\n"),
    "trailing-separators.csv": table().replace("x\n", "x,,\n"),
    "joined.csv": table(texts=TEXTS[:2]) + "\ufeff" + table(texts=TEXTS[2:]),
    "packed.csv.gz": gzip.compress(table().encode()),
}


@pytest.mark.parametrize("name", FORMS)
def test_each_row_is_a_document(prepare, tokens_of, name):
    assert prepare(FORMS[name], "--field", "body", name=name) == tokens_of(*TEXTS)


def test_a_text_column_needs_no_flag_and_may_be_huge(prepare, tokens_of):
    texts = ['a "long" cell,\n' * 20000, "short"]
    assert prepare(table(("id", "Text", "note"), texts), name="a.csv") == tokens_of(*texts)


def test_one_column_has_no_separator(prepare, tokens_of):
    assert prepare('text\nOne, two; three\n\n"Four,\nfive"\n', name="a.csv") == tokens_of(
        "One, two; three", "Four,\nfive"
    )


def test_a_typed_table_with_spaces(prepare, tokens_of):
    assert prepare('q, a\nWhy?, "So, there."\n', "--fields", "q,a", name="a.csv") == tokens_of("Why?\n\nSo, there.")


def test_an_empty_cell_is_skipped_and_counted(prepare, tokens_of):
    assert prepare('id,text\n1,"a\nb"\n2,\n3\n', name="a.csv") == tokens_of("a\nb")
    assert "skipped 2 of 3 records" in prepare.errors
    assert "a.csv, line 4" in prepare.errors


def test_a_table_without_a_known_column_is_text_with_a_warning(prepare, tokens_of):
    assert prepare(table(), name="a.csv") == tokens_of(table())
    assert "Choose the text with --field" in prepare.errors
    assert prepare(table(), "--format", "text", name="a.csv") == tokens_of(table())
    assert prepare.errors == ""


@pytest.mark.parametrize(
    ("data", "advice", "words", "texts"),
    [
        ('id\tbody\n1\t"Go," he said.\n', "add --no-quotes", ["--no-quotes"], ['"Go," he said.']),
        ("id;body;cost, net\n1;a, b;2\n", "with --separator", ["--separator", ";"], ["a, b"]),
        ("id:body\n1:a\n", "with --separator", ["--separator", ":"], ["a"]),
        ("id,words\n1,a\n", "Choose the text with --field", ["--field", "words"], ["a"]),
        ("kind,words\nbody,a\n", "name a column of the real one", ["--field", "words"], ["a"]),
        ("id,body\n1,café\n".encode("cp1252"), "--encoding cp1252", ["--encoding", "cp1252"], ["café"]),
    ],
)
def test_following_the_advice_gives_the_right_tokens(
    prepare, commands, tmp_path, flags, tokens_of, data, advice, words, texts
):
    (tmp_path / "a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    assert advice in commands.refusal(PREPARE, "a.csv", *flags, "--field", "body")
    field = [] if "--field" in words else ["--field", "body"]
    assert prepare(data, *field, *words, name="a.csv") == tokens_of(*texts)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('id,text\n1,"a\nb"\n2,one, two\n', "a.csv, line 4 has 3 cells, and the header has 2"),
        ('id,text\n1,a\n2,"never closed\n3,c\n', "a.csv, line 3 has a quoted cell"),
        ("text,text\na,b\n", 'two columns named "text"'),
        ("id,text\n", "there is no text"),
    ],
)
def test_a_bad_table_is_named_by_its_line(commands, tmp_path, flags, data, message):
    (tmp_path / "a.csv").write_text(data)
    assert message in commands.refusal(PREPARE, "a.csv", *flags)
    assert not (tmp_path / "out").exists()
