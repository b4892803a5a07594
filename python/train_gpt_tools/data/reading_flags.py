"""The flags that say how to read the user's files. prepare and evaluate share them."""

import argparse

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, shell_words
from train_gpt_tools.data import layouts
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.sources import FORMATS, Item, Reading


def add_to(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("reading").add_argument
    add("--field", metavar="NAME", action="append", help="the key or column that holds a record's text (text)")
    add("--fields", metavar="A,B", help="several, which are joined with a blank line between them")
    add("--prompt-field", metavar="NAME", help="with --answer-field: read two columns as a question and its answer")
    add("--answer-field", metavar="NAME", help="the column that the model learns to write")
    add("--format", choices=FORMATS, default="auto", help="overrides the guess; uint16 and uint32 are bare ids (auto)")
    add("--encoding", metavar="NAME", default="utf-8", help="of files without a byte-order mark (utf-8)")
    add("--paragraphs", action="store_true", help="in plain text, a blank line ends a document")
    add("--separator", metavar="C", help="the character between a table's columns, or tab (found from the header)")
    add("--no-quotes", action="store_true", help="in a table, quotation marks are ordinary text")
    add("--chat", action="store_true", help='read conversations even from records that also have a "text"')


def settle(arguments: argparse.Namespace) -> None:
    """Checks them. Afterwards `fields` is a tuple of all the columns that they have named."""
    try:
        "a".encode(arguments.encoding)
    except LookupError:
        raise BadInput(f"--encoding {arguments.encoding} is unknown. Examples are cp1252 and utf-16-le.") from None
    if arguments.separator in ("tab", r"\t"):
        arguments.separator = "\t"
    if arguments.separator is not None and (len(arguments.separator) != 1 or arguments.separator in '"\r\n'):
        raise BadInput("--separator takes one character, such as ';', or the word tab.")
    arguments.fields = _named_columns(arguments)


def _named_columns(arguments: argparse.Namespace) -> tuple[str, ...]:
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


def reading_of(arguments: argparse.Namespace) -> Reading:
    return Reading(
        format=arguments.format,
        encoding=arguments.encoding,
        fields=arguments.fields,
        paragraphs=arguments.paragraphs,
        separator=arguments.separator,
        quotes=not arguments.no_quotes,
        needs_records=bool(arguments.prompt_field),
    )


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
