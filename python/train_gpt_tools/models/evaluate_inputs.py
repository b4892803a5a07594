"""The models that evaluate compares, and the data in each one's own tokens. No weights are needed for this."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, islice, tee
from pathlib import Path

import numpy as np

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import columns, layouts, reading_flags, rows, shards, stream_output
from train_gpt_tools.data.encoder import Encoder
from train_gpt_tools.data.job import no_text, only
from train_gpt_tools.data.records import Record
from train_gpt_tools.data.shards import COUNTED, MOST_SEQ_LEN, Tokens
from train_gpt_tools.data.sources import Item, file_items
from train_gpt_tools.data.templates import Template
from train_gpt_tools.data.token_ids import Ids
from train_gpt_tools.data.vocabulary import Frame, Vocabulary
from train_gpt_tools.models import adapters, hub, tokenizer_files
from train_gpt_tools.models.scoring import Examples

TEXT_SEQ_LEN = 1024


@dataclass
class Contender:
    label: str  # As the user named it.
    named: adapters.Named
    tokenizer_from: tuple[str, str | None]  # A model, and perhaps an adapter of it.

    def vocabulary(self, for_chat: bool = False) -> Vocabulary:
        return Vocabulary(*self.tokenizer_from, for_chat=for_chat)

    def longest(self, vocabulary: Vocabulary, seq_len: int | None, usual: int) -> int:
        context = vocabulary.context() or MOST_SEQ_LEN
        if seq_len and seq_len > context:
            raise BadInput(f"--seq-len {seq_len} is more than the context of {self.label}, which is {context}.")
        return seq_len or min(context, usual)


@dataclass
class Test:
    """The data for one model."""

    vocabulary: Vocabulary
    records: list[Examples]
    end_of_turn: int | None = None  # These two are for conversations.
    places: list[str] = field(default_factory=list)


def open_contender(label: str, model: str, adapter: str | None, lender: tuple[str, str | None] | None) -> Contender:
    """`lender` has the tokenizer for a model without one. GPT-2's is the last resort, as in finetune."""
    named = adapters.open_named(model, adapter)
    if tokenizer_files.has_tokenizer(named.folder):
        return Contender(label, named, (model, adapter))
    if not lender and hub.settings_in(named.folder, "config.json").get("model_type", "gpt2") != "gpt2":
        raise BadInput(f"{label} has no tokenizer files. Name the model whose tokenizer it uses with --tokenizer.")
    return Contender(label, named, lender or (hub.GPT2, None))


def _conversation_tests(contenders: list[Contender], items: Iterable[Item], arguments: Namespace) -> list[Test]:
    if arguments.prompt_field:
        items = columns.as_conversations(items, arguments.prompt_field, arguments.answer_field)
    records = islice(only(items, (Record,), "conversations"), arguments.limit)
    conversations = list(map(layouts.conversation_of, records))

    # A model without a template borrows the other's, as a base model does that of its tuned version.
    vocabularies = [contender.vocabulary(for_chat=True) for contender in contenders]
    lent = next(filter(None, (vocabulary.tokenizer.chat_template for vocabulary in vocabularies)), None)
    templates: list[Template] = []
    tokenised: list[list[Examples]] = []
    cut = 0
    for contender, vocabulary in zip(contenders, vocabularies, strict=True):
        vocabulary.tokenizer.chat_template = vocabulary.tokenizer.chat_template or lent
        templates.append(Template(vocabulary, arguments.chat_template, for_lora=vocabulary.model.adapter is not None))
        tokeniser = rows.Tokeniser(templates[-1], contender.longest(vocabulary, arguments.seq_len, MOST_SEQ_LEN) + 1)
        tokenised.append([tokeniser.examples_of(conversation) for conversation in conversations])
        cut = max(cut, tokeniser.tally.cut)

    kept = [index for index in range(len(conversations)) if all(its[index] for its in tokenised)]
    if not kept:
        raise BadInput(f"no record of {', '.join(arguments.data)} has an assistant's answer that fits in a sequence.")
    if left_out := len(conversations) - len(kept):
        say(f"{left_out:,} of the {len(conversations):,} records are left out: they have no answer, or none that fits.")
    if cut:
        say(f"some conversations are too long for a sequence, so {cut:,} of them end at an earlier answer.")
    places = [conversations[index].place for index in kept]
    return [
        Test(template.vocabulary, [its[index] for index in kept], template.end_of_turn, places)
        for template, its in zip(templates, tokenised, strict=True)
    ]


def _text_test(contender: Contender, vocabulary: Vocabulary, arrays: Iterable[Tokens], arguments: Namespace) -> Test:
    """The windows are train_gpt's. What is left after the last whole one counts only if there is none."""
    seq_len = contender.longest(vocabulary, arguments.seq_len, TEXT_SEQ_LEN)
    most = seq_len * arguments.limit + 1 if arguments.limit else 2**63
    tokens = np.concatenate([np.empty(0, np.uint32), *shards.TokenQueue(arrays).take(most)])
    if len(tokens) < 2:
        raise no_text(", ".join(arguments.data))
    if (largest := int(tokens.max())) >= vocabulary.size:
        raise BadInput(f"the data holds the id {largest}, and {contender.label} has only {vocabulary.size:,} tokens.")
    starts = range(0, max(len(tokens) - seq_len, 1), seq_len)
    return Test(vocabulary, [[tokens[start : start + seq_len + 1] | COUNTED] for start in starts])


def _token_file_test(contender: Contender, files: list[Path], arguments: Namespace) -> Test:
    vocabulary, arrays = contender.vocabulary(), []
    for path in files:
        if not shards.is_token_file(path):
            raise BadInput(f"{files[0]} is a token file, and {path} is not. Evaluate each kind by itself.")
        tokens, fingerprint = shards.read_stream(path)
        if len({fingerprint, vocabulary.fingerprint()} - {0}) > 1:
            raise BadInput(f"{path} was made with another tokenizer than that of {contender.label}. Name the text.")
        arrays.append(tokens)
    return _text_test(contender, vocabulary, arrays, arguments)


def make_tests(contenders: list[Contender], files: list[Path], arguments: Namespace) -> list[Test]:
    if shards.is_token_file(files[0]):
        return [_token_file_test(contender, files, arguments) for contender in contenders]
    items = file_items(files, reading_flags.reading_of(arguments))
    if (first := next(items, None)) is None:
        raise no_text(", ".join(arguments.data))
    items = chain([first], items)
    if reading_flags.starts_conversations(first, arguments):
        return _conversation_tests(contenders, items, arguments)

    left_out = columns.LeftOut(lambda _: arguments.fields or ("text",), refuses_labels=not arguments.fields)
    tests = []
    for contender, its_items in zip(contenders, tee(left_out.watch(items), len(contenders)), strict=True):
        vocabulary = contender.vocabulary()
        arrays: Iterable[Tokens]
        if isinstance(first, Ids):
            arrays = (block.ids for block in only(its_items, (Ids,), "token ids"))
        else:
            # A model that was trained on bytes has seen no token between documents.
            is_bytes = vocabulary.config.get("train_gpt_byte_level")
            encoder = Encoder(vocabulary, Frame([], []) if is_bytes else vocabulary.frame(as_in_llmc=False))
            arrays = (stretch.tokens for stretch in stream_output.encoded(its_items, encoder, arguments.fields))
        tests.append(_text_test(contender, vocabulary, arrays, arguments))
    return tests
