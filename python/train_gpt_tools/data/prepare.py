"""Turns text, records or token ids into the files that train_gpt trains on.

It reads plain text, JSON Lines, JSON arrays, CSV, TSV, Parquet, .npy files and Hugging Face data sets. Records may be
documents or conversations.

examples:
  train-gpt-tools prepare book.txt --out runs/data/book
  train-gpt-tools prepare 'crawl/*.jsonl.zst' --field content --out runs/data/crawl
  train-gpt-tools prepare chat.jsonl --tokenizer HuggingFaceTB/SmolLM2-135M-Instruct --out runs/data/chat
  train-gpt-tools prepare faq.csv --prompt-field q --answer-field a --chat-template plain --out runs/data/faq
  train-gpt-tools prepare train.bin --format uint16 --out runs/data/from_nanogpt
  train-gpt-tools prepare --dataset roneneldan/TinyStories --out runs/data/stories
  train-gpt-tools prepare --preset fineweb --out runs/data/fineweb
"""

import argparse
import json
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.data import columns, inputs, layouts, remote, row_output, stream_output
from train_gpt_tools.data.job import Job, Result, source_name
from train_gpt_tools.data.presets import PRESETS, Preset
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import MOST_SEQ_LEN, MOST_TOKENS
from train_gpt_tools.data.sources import FORMATS, Item, Reading, file_items
from train_gpt_tools.data.token_ids import Ids
from train_gpt_tools.models import hub
from train_gpt_tools.staging import staged


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("inputs", metavar="INPUT", nargs="*", help="a file, a glob or a folder; in gzip, zstd, xz, bzip2 or zip too")
    add("--out", metavar="FOLDER", type=Path, required=True, help="for the token files and the tokenizer")
    add("--tokenizer", metavar="NAME|FOLDER", help=f"the model whose tokenizer to use ({hub.GPT2})")
    add("--adapter", metavar="NAME|FOLDER", help="a PEFT adapter of that model, whose template and stop tokens win")
    add("--val-tokens", metavar="N", type=int, help="about N validate (a tenth, at most 1048576); 0 is none")
    add("--val-data", metavar="INPUT", action="append", default=[], help="validate on this, and hold nothing out")
    add("--trust-data", action="store_true", help="train on a file even if --val-data holds a copy of it")
    add("--shard-tokens", metavar="N", type=int, default=10**8, help="the most in one file (100000000)")

    add = parser.add_argument_group("data sets").add_argument
    add("--preset", choices=PRESETS, help="a data set of llm.c's; with an INPUT, that takes the download's place")
    add("--dataset", metavar="NAME|FOLDER", help="a Hugging Face data set, in place of an INPUT")
    add("--config", metavar="NAME", help="of the data set, such as sample-100BT")
    add("--split", metavar="NAME", help="of the data set (train)")

    add = parser.add_argument_group("reading").add_argument
    add("--field", metavar="NAME", action="append", help="the key or column that holds a record's text (text)")
    add("--fields", metavar="A,B", help="several, which are joined with a blank line between them")
    add("--prompt-field", metavar="NAME", help="with --answer-field: read two columns as a question and its answer")
    add("--answer-field", metavar="NAME", help="the column that the model learns to write")
    add("--refuse-labels", action="store_true", help="as finetune does: stop if a label beside a text would go unused")
    add("--format", choices=FORMATS, default="auto", help="overrides the guess; uint16 and uint32 are bare ids (auto)")
    add("--encoding", metavar="NAME", default="utf-8", help="of files without a byte-order mark (utf-8)")
    add("--paragraphs", action="store_true", help="in plain text, a blank line ends a document")
    add("--separator", metavar="C", help="the character between a table's columns, or tab (found from the header)")
    add("--no-quotes", action="store_true", help="in a table, quotation marks are ordinary text")

    add = parser.add_argument_group("conversations").add_argument
    add(
        "--seq-len", metavar="T", type=int, help="the length of a row (the longest conversation's that the model takes)"
    )
    add("--pack", action="store_true", help="put several in a row, where they cannot see each other")
    add("--row-conversations", metavar="N", type=int, help="pack them, about N in a row; no effect on text")
    add("--pack-for", choices=("cpu", "cuda"), help="pack them for finetune's steps there; no effect on text")
    add("--micro-batch", metavar="B", type=int, help="with --pack-for: the rows in a pass (1)")
    add("--batch-tokens", metavar="N", type=int, help="with --pack-for: the tokens in a step (as finetune chooses)")
    add("--chat-template", metavar="SOURCE", help="chatml, plain, a Jinja file, or a model to take it from")
    add("--lora", action="store_true", help="for LoRA: end answers with a token that the model already stops on")
    add("--chat", action="store_true", help='read conversations even from records that also have a "text"')
    return parser


def parse_arguments() -> argparse.Namespace:
    """Afterwards `fields` is a tuple of all the columns that flags have named."""
    arguments = make_parser().parse_intermixed_args()
    if not 0 < arguments.shard_tokens <= MOST_TOKENS:
        raise BadInput(f"--shard-tokens must be from 1 to {MOST_TOKENS}.")
    if (arguments.val_tokens or 0) < 0:
        raise BadInput("--val-tokens must be 0 or more.")
    if arguments.val_data and arguments.val_tokens is not None:
        raise BadInput("--val-data is validated on whole. Leave out --val-tokens.")
    if arguments.seq_len is not None and not 0 < arguments.seq_len <= MOST_SEQ_LEN:
        raise BadInput(f"--seq-len must be from 1 to {MOST_SEQ_LEN}.")
    if arguments.row_conversations is not None and arguments.row_conversations < 1:
        raise BadInput("--row-conversations must be 1 or more.")
    if arguments.adapter and not arguments.tokenizer:
        raise BadInput("--adapter goes with its base as --tokenizer. Or name the adapter itself as --tokenizer.")
    for size in (arguments.micro_batch, arguments.batch_tokens):
        if size is not None and (size < 1 or not arguments.pack_for):
            raise BadInput("--micro-batch and --batch-tokens go with --pack-for, and must be 1 or more.")
    try:
        "a".encode(arguments.encoding)
    except LookupError:
        raise BadInput(f"--encoding {arguments.encoding} is unknown. Examples are cp1252 and utf-16-le.") from None
    if arguments.separator in ("tab", r"\t"):
        arguments.separator = "\t"
    if arguments.separator is not None and (len(arguments.separator) != 1 or arguments.separator in '"\r\n'):
        raise BadInput("--separator takes one character, such as ';', or the word tab.")
    arguments.fields = named_columns(arguments)
    return arguments


def named_columns(arguments: argparse.Namespace) -> tuple[str, ...]:
    single, pair = arguments.field or [], (arguments.prompt_field, arguments.answer_field)
    if pair != (None, None):
        if not all(pair) or pair[0].strip().casefold() == pair[1].strip().casefold():
            raise BadInput("--prompt-field and --answer-field go together, and each names a column of its own.")
        if single or arguments.fields:
            raise BadInput("--prompt-field and --answer-field make conversations. Leave out --field and --fields.")
        return pair
    if single and arguments.fields:
        raise BadInput("name the text with either --field or --fields, not both.")
    if len(set(single)) > 1:
        joined = shell_words(",".join(single))
        command.say(f"warning: only the last --field, {single[-1]}, is used. To join them, use --fields {joined}.")
    several = [name.strip() for name in (arguments.fields or "").split(",") if name.strip()]
    if arguments.chat and (several or single):
        raise BadInput("--chat finds a conversation's fields itself. Leave out --field and --fields.")
    return tuple(several or single[-1:])


def reading_of(arguments: argparse.Namespace, preset: Preset) -> Reading:
    return Reading(
        format=arguments.format,
        encoding=arguments.encoding,
        fields=arguments.fields,
        paragraphs=arguments.paragraphs or preset.paragraphs,
        separator=arguments.separator,
        quotes=not arguments.no_quotes,
        needs_records=bool(arguments.prompt_field),
    )


def open_source(arguments: argparse.Namespace, preset: Preset, files: list[Path]) -> Iterator[Item]:
    how = reading_of(arguments, preset)
    if arguments.inputs and arguments.dataset:
        raise BadInput("name either an INPUT or a --dataset, not both.")
    if not arguments.inputs and (dataset := arguments.dataset or preset.dataset):
        config = arguments.config or (None if arguments.dataset else preset.config)
        return remote.dataset_records(dataset, config, arguments.split or "train")
    if arguments.config or arguments.split:
        raise BadInput("--config and --split go with a Hugging Face data set.")
    if arguments.inputs:
        return file_items(files, how)
    if preset.url:
        return remote.download_items(preset.url, how)
    raise BadInput("there is nothing to read. Name an INPUT, a --dataset or a --preset. See --help.")


def starts_conversations(first: Item, arguments: argparse.Namespace) -> bool:
    """The first record decides for all of them."""
    if arguments.chat or arguments.prompt_field:
        return True
    if not isinstance(first, Record) or arguments.fields or not layouts.is_conversation(first):
        return False
    if first.get("text") is None:
        return True
    command.say('the records have a "text", so all of that is trained on. For their answers alone, add --chat.')
    return False


def write_conversations(job: Job) -> Result:
    prompt, answer = job.arguments.prompt_field, job.arguments.answer_field
    left_out = columns.LeftOut((lambda _: (prompt, answer)) if prompt else layouts.fields_read)
    job = job.through(left_out.watch)
    if prompt:
        job = job.through(lambda records: columns.as_conversations(records, prompt, answer))
    result = row_output.write_conversations(job)
    return replace(result, notes=result.notes + left_out.notes())


def write_documents(job: Job) -> Result:
    named = job.arguments.fields
    left_out = columns.LeftOut(lambda _: named or ("text",), job.arguments.refuse_labels and not named)
    result = stream_output.write_documents(job.through(left_out.watch))
    return replace(result, notes=result.notes + left_out.notes())


def write_files(job: Job, files: list[Path]) -> Result:
    """`files` are all that the job reads, validation included."""
    arguments, items = job.arguments, iter(job.items)
    if (first := next(items, None)) is None:
        raise BadInput(f"there is no text in {source_name(arguments)}.")
    job = replace(job, items=chain([first], items))
    if starts_conversations(first, arguments):
        return write_conversations(job)
    if arguments.pack or arguments.chat_template:
        command.say("warning: --pack and --chat-template go with conversations, and the input is not read as such.")
    if not isinstance(first, Ids):
        return write_documents(job)
    # Without a tokenizer, a pass of its own finds how wide the ids are. A pipe can be read only once.
    if not arguments.tokenizer and not all(path.is_file() for path in files):
        raise BadInput("token ids from a pipe need --tokenizer, which tells how large they can be.")
    return stream_output.write_ids(job, lambda: file_items(files, reading_of(arguments, job.preset)))


def report(folder: Path, result: Result, prefix: str, trusts_data: bool) -> None:
    for note in result.notes:
        print(note)
    flags = []
    for split in ("train", "val"):
        own = [shard for shard in result.shards if shard.split == split]
        if not own:
            continue
        size = f"{result.tokens(split):,} tokens"
        if result.seq_len:
            length = f"up to {result.seq_len:,}" if result.is_packed else f"{result.seq_len:,}"
            size = f"{result.rows(split):,} row{'s' * (result.rows(split) > 1)} of {length} tokens"
        print(f"{split}: {size} in {len(own)} file{'s' * (len(own) > 1)}")
        several = re.sub(r"[][*?\\]", r"\\\g<0>", str(folder / (prefix + split))) + "*.bin"
        flags += [f"--{split}-data", several if len(own) > 1 else str(folder / own[0].name)]
    print(f"Give train_gpt: {shell_words(*flags)}" + " --trust-data" * trusts_data)


def main() -> None:
    arguments = parse_arguments()
    preset = PRESETS.get(arguments.preset, Preset())
    val_files = inputs.files_named(arguments.val_data)
    files = inputs.files_named(arguments.inputs, but_not=val_files, keeps_copies=arguments.trust_data)
    items = open_source(arguments, preset, files)
    val_items = file_items(val_files, reading_of(arguments, preset)) if val_files else None
    with staged(arguments.out, replaces=inputs.earlier_result(arguments.out)) as stage:
        result = write_files(Job(items, val_items, arguments, preset, stage), files + val_files)
        record: dict[str, object] = {"command": sys.argv[1:], "files": sorted(path.name for path in stage.iterdir())}
        if result.seq_len:  # finetune chooses its batch from these.
            record |= {"seq_len": result.seq_len, "train_rows": result.rows("train"), "val_rows": result.rows("val")}
            record |= result.facts
        (stage / inputs.RECORD).write_text(json.dumps(record, indent=2) + "\n")
    report(arguments.out, result, preset.prefix, arguments.trust_data)
