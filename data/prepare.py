#!/usr/bin/env python3
"""Turns text, JSON Lines, Parquet or a Hugging Face data set into GPT-2 token files for train_gpt and llm.c.

examples:
  data/prepare.py book.txt --out runs/data/book
  data/prepare.py 'crawl/*.jsonl.zst' --field content --out runs/data/crawl
  data/prepare.py --dataset roneneldan/TinyStories --out runs/data/stories
  data/prepare.py --preset fineweb --out runs/data/fineweb
"""

import argparse
import glob
import json
import re
import shlex
import sys
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1] / "scripts"))  # For command.py and hub.py.

import command
from command import BadInput
from presets import PRESETS, Preset

with command.libraries():
    import hub
    import remote
    from documents import Piece, Reading, file_pieces
    from encoder import Encoder
    from shards import MOST_TOKENS, Shard, TokenQueue, write_shards

RECORD = "prepared.json"  # Lists the files that we wrote, which are the only ones that a later run may replace.
MOST_DEFAULT_VAL_TOKENS = 1 << 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="*", help="a file or a glob; may be in gzip, zstd, xz, bzip2 or zip")
    add("--out", metavar="FOLDER", type=Path, required=True, help="for the token files and the tokenizer")
    add("--preset", choices=PRESETS, help="a data set of llm.c's; with an INPUT, that takes the download's place")
    add("--dataset", metavar="NAME|FOLDER", help="a Hugging Face data set, in place of an INPUT")
    add("--config", metavar="NAME", help="of the data set, such as sample-100BT")
    add("--split", metavar="NAME", help="of the data set (train)")
    add("--field", metavar="NAME", default="text", help="the key or column that holds a record's text (text)")
    add("--format", choices=("auto", "text", "jsonl"), default="auto", help="overrides the guess (auto)")
    add("--encoding", metavar="NAME", default="utf-8", help="of files without a byte-order mark (utf-8)")
    add("--paragraphs", action="store_true", help="in plain text, a blank line ends a document")
    add("--tokenizer", metavar="NAME|FOLDER", default=hub.GPT2, help=f"the model whose tokenizer to use ({hub.GPT2})")
    add("--val-tokens", metavar="N", type=int, help="the first N validate (a tenth, at most 1048576); 0 is none")
    add("--shard-tokens", metavar="N", type=int, default=10**8, help="the most in one file (100000000)")
    arguments = parser.parse_intermixed_args()

    if not 0 < arguments.shard_tokens <= MOST_TOKENS:
        raise BadInput(f"--shard-tokens must be from 1 to {MOST_TOKENS}.")
    if (arguments.val_tokens or 0) < 0:
        raise BadInput("--val-tokens must be 0 or more.")
    try:
        "a".encode(arguments.encoding)
    except LookupError:
        raise BadInput(f"--encoding {arguments.encoding} is unknown. Examples are cp1252 and utf-16-le.") from None
    return arguments


def expand(pattern: str) -> list[Path]:
    """A name that exists is taken as it is, whatever brackets or stars it has."""
    if Path(pattern).is_dir():
        example = shlex.quote(str(Path(glob.escape(pattern)) / "*.txt"))
        raise BadInput(f"{pattern} is a folder. Name its files with a glob, such as {example}, or use --dataset.")
    if Path(pattern).exists():
        return [Path(pattern)]
    matches = sorted(glob.glob(pattern, recursive=True))  # noqa: PTH207  Path.glob takes no absolute patterns.
    if paths := [Path(match) for match in matches if not Path(match).is_dir()]:
        return paths
    if pattern in PRESETS:
        raise BadInput(f"{pattern} matches no file. For the data set of that name, use --preset {pattern}.")
    raise BadInput(f"{pattern} matches no file. For a Hugging Face data set, use --dataset NAME.")


def open_source(arguments: argparse.Namespace, preset: Preset) -> Iterator[Piece]:
    how = Reading(arguments.format, arguments.encoding, arguments.field, arguments.paragraphs or preset.paragraphs)
    if arguments.inputs and arguments.dataset:
        raise BadInput("name either an INPUT or a --dataset, not both.")
    if not arguments.inputs and (dataset := arguments.dataset or preset.dataset):
        config = arguments.config or (None if arguments.dataset else preset.config)
        return remote.dataset_pieces(dataset, config, arguments.split or "train", arguments.field)
    if arguments.config or arguments.split:
        raise BadInput("--config and --split go with a Hugging Face data set.")
    if arguments.inputs:
        return file_pieces([path for pattern in arguments.inputs for path in expand(pattern)], how)
    if preset.url:
        return remote.download_pieces(preset.url, how)
    raise BadInput("there is nothing to read. Name an INPUT, a --dataset or a --preset. See --help.")


def earlier_result(folder: Path) -> list[str]:
    """The files to replace. Refuses a folder where ours would mix with, or overwrite, someone else's."""
    present = sorted(path.name for path in folder.iterdir()) if folder.is_dir() else []
    try:
        listed = set(json.loads((folder / RECORD).read_bytes())["files"]) | {RECORD}
    except (OSError, ValueError, KeyError, TypeError):
        listed = set()
    for name in present:
        if name not in listed and (name in (RECORD, *hub.TOKENIZER_FILES) or re.search(r"(train|val).*\.bin$", name)):
            raise BadInput(f"--out {folder} holds {name}, which prepare.py did not write. Name another folder.")
    return [name for name in present if name in listed]


def choose_val_tokens(queue: TokenQueue, arguments: argparse.Namespace, preset: Preset) -> int:
    if queue.count_up_to(1) == 0:
        raise BadInput(f"there is no text in {', '.join(arguments.inputs) or arguments.dataset or arguments.preset}.")
    if arguments.val_tokens is not None:
        return int(arguments.val_tokens)
    if preset.val_tokens:
        wanted = int(min(preset.val_tokens, arguments.shard_tokens))  # llm.c validates on one shard.
        if queue.count_up_to(wanted + 1) > wanted:
            return wanted
        command.say(f"the input is too short for the preset's {wanted:,} validation tokens, so it gets fewer.")
    return queue.count_up_to(10 * MOST_DEFAULT_VAL_TOKENS) // 10


def report(folder: Path, shards: list[Shard], prefix: str) -> None:
    flags = []
    for split in ("train", "val"):
        own = [shard for shard in shards if shard.split == split]
        if not own:
            continue
        print(f"{split}: {sum(shard.tokens for shard in own):,} tokens in {len(own)} file{'s' * (len(own) > 1)}")
        several = re.sub(r"[][*?\\]", r"\\\g<0>", str(folder / (prefix + split))) + "*.bin"
        flags += [f"--{split}-data", several if len(own) > 1 else str(folder / own[0].name)]
    print(f"Give train_gpt: {shlex.join(flags)}")


def main() -> None:
    arguments = parse_arguments()
    preset = PRESETS.get(arguments.preset, Preset())
    pieces = open_source(arguments, preset)
    with command.staged(arguments.out, replaces=earlier_result(arguments.out)) as stage:
        encoder = Encoder(arguments.tokenizer)
        encoder.save(stage)
        queue = TokenQueue(encoder.encode(pieces))
        val_tokens = choose_val_tokens(queue, arguments, preset)
        shards = write_shards(queue, stage, val_tokens, arguments.shard_tokens, preset.prefix, preset.numbered)
        if shards[-1].split != "train":
            total = sum(shard.tokens for shard in shards)
            raise BadInput(f"--val-tokens {val_tokens} leaves none of the {total:,} tokens to train on. Lower it.")
        record = {"command": sys.argv[1:], "files": sorted(path.name for path in stage.iterdir())}
        (stage / RECORD).write_text(json.dumps(record, indent=2) + "\n")
    report(arguments.out, shards, preset.prefix)


if __name__ == "__main__":
    command.run(main)
