"""From a file as people store it to its bytes, and from those to clean text. Formats are told apart by content."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import PurePosixPath
from typing import Any

import pyarrow

from train_gpt_tools.command import BadInput, gist

Stream = io.BufferedReader

# The libraries that tell formats apart go by the name, or would take a text that starts with "BZh" for bzip2.
COMPRESSIONS: dict[bytes, Callable[[Stream], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda stream: pyarrow.CompressedInputStream(stream, "zstd"),
}
NOT_TEXT = {
    rb"%PDF-": "a PDF. Save it as plain text",
    rb"\xd0\xcf\x11\xe0\xa1\xb1": "an office document. Save it as plain text, or a spreadsheet as CSV",
    rb"(\x88\xd8\x34|\xa1\xd9\x34|\x6a\x29\x35)\x01": "already a token file. Give it to train_gpt as --train-data",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Run `git lfs pull` in its folder",
}
MARKED_ENCODINGS = ("utf-8-sig", "utf-16", "utf-32")  # These are known by their byte-order marks.
PACKED_SUFFIX = r"\.(gz|bz2|xz|zstd?|zip)"
MOST_NESTING = 4
START_CHARACTERS = 1 << 14
MOST_RECORD_CHARACTERS = 1 << 28

# No valid text decodes to this. It stands in for bad bytes, so that we can say on which line they are.
UNDECODABLE = "\ud800"
codecs.register_error("stand_in", lambda error: (UNDECODABLE, getattr(error, "end", 0)))


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Each decompressor has its own way to report damage."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pyarrow.ArrowException) as error:
        raise BadInput(f"{name} is cut short or damaged: {gist(error)}. Make or fetch it again.") from None


def too_long(place: str) -> BadInput:
    return BadInput(f"{place} is longer than {MOST_RECORD_CHARACTERS:,} characters, the limit of a record. Divide it.")


def _buffered(file: Any) -> Stream:
    return io.BufferedReader(file, 1 << 16)


def unpack(name: str, stream: Stream, depth: int = 0, is_bare: bool = False) -> Iterator[tuple[str, Stream]]:
    """Yields a name and the plain bytes for the file, or for each file in it.

    Bare token ids can begin with any bytes, even with gzip's mark, so for them the name must say that they are packed.
    """
    may_be_packed = not is_bare or (depth == 0 and re.search(f"{PACKED_SUFFIX}$", name, re.IGNORECASE))
    if depth > MOST_NESTING:
        raise BadInput(f"{name} is packed more than {MOST_NESTING} times over. Unpack it.")
    with reading(name):
        start = stream.peek(512)
        with suppress(tarfile.HeaderError):
            tarfile.TarInfo.frombuf(start[:512], "utf-8", "replace")
            raise BadInput(f"{name} is a tar archive. Unpack it, and name its folder.")
        for pattern, what in NOT_TEXT.items():
            if re.match(pattern, start):
                raise BadInput(f"{name} is {what}.")
        decompress = next((opener for pattern, opener in COMPRESSIONS.items() if re.match(pattern, start)), None)
        if decompress and may_be_packed:
            yield from unpack(name, _buffered(decompress(stream)), depth + 1, is_bare)
        elif start.startswith((b"PK\x03\x04", b"PK\x05\x06")) and may_be_packed:
            for member, inside in _zip_members(name, stream):
                yield from unpack(member, inside, depth + 1, is_bare)
        else:
            yield name, stream


def _zip_members(name: str, stream: Stream) -> Iterator[tuple[str, Stream]]:
    with zipfile.ZipFile(stream) as archive:
        if {"[Content_Types].xml", "mimetype"} & set(archive.namelist()):
            raise BadInput(f"{name} is an office document or an e-book. Save it as plain text, or as CSV.")
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            parts = PurePosixPath(member.filename).parts
            if member.is_dir() or any(part.startswith(".") or part == "__MACOSX" for part in parts):
                continue
            try:
                inside = archive.open(member.filename)
            except RuntimeError as error:  # A password, or a rare method of compression.
                raise BadInput(f"{name} cannot be read: {gist(error)}. Unpack it first.") from None
            yield f"{name}/{member.filename}", _buffered(inside)


class Text:
    """Reads characters, without a byte-order mark and with \\n line ends. `start` previews the first of them."""

    def __init__(self, name: str, stream: Stream, encoding: str) -> None:
        detected = json.detect_encoding(stream.peek(4))
        self.name = name
        self._line = 1  # Of the next character to be decoded.
        self._encoding = detected if detected in MARKED_ENCODINGS else encoding
        self._file = io.TextIOWrapper(stream, self._encoding, errors="stand_in", newline=None)
        self.start = self._checked(self._file.read, START_CHARACTERS)
        self._unread_start = io.StringIO(self.start)

    def read(self, most: int) -> str:
        return self._unread_start.read(most) or self._checked(self._file.read, most)

    def lines(self) -> Iterator[str]:
        """Each with its \\n."""
        while True:
            line = self._unread_start.readline()
            if not line.endswith("\n"):
                line += self._checked(self._file.readline, MOST_RECORD_CHARACTERS)
            if len(line) >= MOST_RECORD_CHARACTERS:
                is_whole = line.endswith("\n")
                raise too_long(f"{self.name}, line {self._line - is_whole}")
            if not line:
                return
            yield line.removeprefix("\ufeff")  # Where marked files were joined end to end.

    def _checked(self, read: Callable[[int], str], most: int) -> str:
        try:
            text = read(most)
        except UnicodeError as error:  # Such as --encoding utf-16, with no mark to give the byte order.
            raise BadInput(f"{self.name} cannot be read as {self._encoding}: {gist(error)}.") from None
        if "\0" in text:
            raise self._not_text(text, "\0", "has zero bytes", "UTF-16 without a byte-order mark", "utf-16-le")
        if UNDECODABLE in text:
            fault = f"is not {self._encoding.removesuffix('-sig').upper()} text"
            raise self._not_text(text, UNDECODABLE, fault, "text in another encoding, such as Windows'", "cp1252")
        self._line += text.count("\n")
        return text

    def _not_text(self, text: str, character: str, fault: str, likely: str, encoding: str) -> BadInput:
        as_ids = "If it holds bare token ids, as nanoGPT's files do, add --format uint16 or --format uint32."
        if ".bin" in PurePosixPath(self.name.lower()).suffixes:  # Token ids would pass for UTF-16, and give nonsense.
            return BadInput(f"{self.name} is not text, and has no header that says what it is. {as_ids}")
        line = self._line + text.count("\n", 0, text.index(character))
        return BadInput(
            f"{self.name}, line {line} {fault}. If it is {likely}, add --encoding {encoding}. {as_ids} "
            "Otherwise, take the stray bytes out."
        )
