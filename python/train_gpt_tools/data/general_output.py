"""The built-in general conversations as a file of rows, which train_gpt scores with --watch-data.

Only the first tokens of each answer count. A model that has collapsed into one task shows that in how it begins an
answer, and once it is given the right beginning it goes on almost as well as before. The token that ends an answer
would even hide the fault, since a model that was tuned on short answers gets better at it.
"""

import json
from argparse import Namespace
from pathlib import Path

import numpy as np

from train_gpt_tools.command import BadInput, say
from train_gpt_tools.data import general, rows
from train_gpt_tools.data.conversations import Conversation, Turn
from train_gpt_tools.data.shards import COUNTED, MOST_TOKENS, ShardWriter, Tokens, rows_layout
from train_gpt_tools.data.templates import Template
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import hub

COUNTED_TOKENS = 3
NOT_MEASURED = "warning: forgetting will not be measured."


def _opening(template: Template, question: str, answer: str) -> Tokens:
    """A template may print something before the answer's own text, such as empty reasoning. That does not count."""
    turns = [Turn("user", question), Turn("assistant", answer, counts=True, place="the answer")]
    prompt, written = template.prompt_and_answer(Conversation("a general conversation", turns))
    begin = len(prompt) + max(written.find(answer), 0)
    encoding = template.vocabulary.backend.encode(prompt + written)
    first = max(1, sum(end <= begin for _, end in encoding.offsets))
    tokens = np.array(encoding.ids[: first + COUNTED_TOKENS], np.uint32)
    tokens[first:] |= COUNTED
    return tokens


def write_rows(template: Template, folder: Path) -> int:
    """Returns the tokens of the longest. A template that cannot render them must not keep a model from training."""
    records = map(json.loads, general.SCORED.read_bytes().splitlines())
    try:
        examples = [_opening(template, record["prompt"], record["completion"]) for record in records]
    except BadInput as error:
        say(f"{NOT_MEASURED} The cause: {error}")
        return 0
    longest = max(map(len, examples))
    layout = rows_layout(longest - 1, template.vocabulary.fingerprint(), packed=False)
    ShardWriter(folder, layout, MOST_TOKENS, "", False).write_rows("general", rows.padded_rows(examples, longest - 1))
    return longest


def write_beside_text(arguments: Namespace, folder: Path) -> None:
    """Text needs no template, so the model's own is loaded for this alone."""
    try:
        vocabulary = Vocabulary(arguments.tokenizer or hub.GPT2, arguments.adapter, for_chat=True)
        write_rows(Template(vocabulary, None, for_lora=True), folder)
    except BadInput as error:
        say(f"{NOT_MEASURED} The cause: {error}")
