"""The usual layouts of a conversation in a record, each brought to the one form in conversations.py."""

import json
from collections.abc import Container
from dataclasses import replace
from decimal import Decimal
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.data.conversations import Conversation, Role, Turn
from train_gpt_tools.data.records import Record, mended, refuse_tokenised
from train_gpt_tools.data.turns import REASONING_KEYS, decoded, list_of, text_of, truth_of, turn_of

# The fields by which each layout is known. The first layout that a record has is the one that is read.
LAYOUTS = (
    ("chosen", "rejected"),
    ("prompt", "chosen"),
    ("input", "preferred_output"),  # OpenAI's preference pairs.
    ("messages",),
    ("conversations",),  # ShareGPT.
    ("prompt", "completion"),
    ("instruction", "output"),  # Alpaca.
    ("instruction", "response"),  # Dolly's names for the same.
)
OPTIONS = "chat_template_kwargs"  # TRL's name for the variables that a record gives the template.
OPTIONAL_FIELDS = ("system", "tools", "functions", "context", "history", "question", "label", "kto_tag", OPTIONS)
FIELDS = tuple(dict.fromkeys((*(field for layout in LAYOUTS for field in layout), *OPTIONAL_FIELDS, *REASONING_KEYS)))
# This is about a million tokens. The tokenizer needs a few hundred bytes of memory for each byte of a conversation.
MOST_BYTES = 5_000_000


def is_conversation(record: Record) -> bool:
    return any(all(map(record.has, layout)) for layout in LAYOUTS)


def _layout_among(fields: Container[str]) -> tuple[str, ...]:
    return next((layout for layout in LAYOUTS if all(field in fields for field in layout)), ())


def fields_read(record: Record) -> tuple[str, ...]:
    """Those that mean something in the record's layout. A preference pair's prompt may come in any of them."""
    layout = _layout_among([field for field in FIELDS if record.get(field) is not None])
    if not layout or "chosen" in layout or "preferred_output" in layout:
        return FIELDS
    alpacas = ("input", "context", "history") if "instruction" in layout else ()
    return (*layout, *alpacas, "system", "tools", "functions", "label", "kto_tag", OPTIONS, *REASONING_KEYS)


def as_json(value: object) -> object:
    """The parser of JSON arrays gives Decimal for 21.5, and Parquet has such types as dates."""
    return float(value) if isinstance(value, Decimal) else str(value)


class _Fields:
    """The fields of one record that belong to a conversation, as plain JSON values. Null ones are left out."""

    def __init__(self, record: Record) -> None:
        self.place, self._is_flat = record.place, record.is_flat
        values = {field: value for field in FIELDS if (value := record.get(field)) is not None}
        text = mended(json.dumps(values, ensure_ascii=False, default=as_json))
        if (size := len(text.encode())) > MOST_BYTES:
            raise BadInput(
                f"{self.place} is a conversation of {size:,} bytes, and the limit is {MOST_BYTES:,}. "
                "Divide it into several records, or take it out."
            )
        self.values: dict[str, Any] = json.loads(text)

    def items(self, field: str) -> list[Any]:
        return list_of(f'{self.place}: "{field}"', self.values.get(field))

    def listed(self, field: str) -> list[Turn]:
        messages = enumerate(self.items(field), 1)
        return [turn_of(self.place, f'message {number} of "{field}"', message) for number, message in messages]

    def spoken(self, role: Role, *fields: str) -> Turn:
        """One turn from the text of these fields. An answer's reasoning may have a field of its own."""
        texts = [text_of(f'{self.place}: "{field}"', self.values.get(field, "")) for field in fields]
        message = {"role": role, "content": "\n\n".join(filter(None, texts))}
        if role == "assistant":
            message |= {key: self.values[key] for key in REASONING_KEYS if isinstance(self.values.get(key), str)}
        return turn_of(self.place, f'"{fields[0]}"', message)

    def holds_messages(self, field: str) -> bool:
        """In a table they are JSON in a cell. In any other file a text is a text, whatever it looks like."""
        value = self.values.get(field)
        if isinstance(value, str) and self._is_flat:
            value = decoded(value)
            first = value[0] if isinstance(value, list) and value else value
            return isinstance(first, dict) and bool({"role", "from"} & {key.lower() for key in first})
        return isinstance(value, list | dict)

    def turns(self, role: Role, field: str) -> list[Turn]:
        return self.listed(field) if self.holds_messages(field) else [self.spoken(role, field)]


def as_json_line(record: Record) -> str:
    """A line of JSON Lines that is read as the same conversation, whatever kind of file the record is from."""
    fields = _Fields(record)
    values = {
        field: decoded(value) if fields.holds_messages(field) else value for field, value in fields.values.items()
    }
    return json.dumps(values, ensure_ascii=False) + "\n"


def _uncounted(turns: list[Turn]) -> list[Turn]:
    return [replace(turn, counts=False) for turn in turns]


def _without_greeting(turns: list[Turn]) -> list[Turn]:
    """What the assistant says before anyone has spoken to it answers nothing, so it does not count."""
    opening = next((i for i, turn in enumerate(turns) if turn.role in ("user", "tool")), len(turns))
    return _uncounted(turns[:opening]) + turns[opening:]


def _alpaca_prompt(fields: _Fields) -> list[Turn]:
    turns = []
    for pair in fields.items("history"):
        if not isinstance(pair, list) or len(pair) != 2:
            raise BadInput(f'{fields.place}: "history" is not a list of [question, answer] pairs.')
        for role, text in zip(("user", "assistant"), pair, strict=True):
            turns.append(turn_of(fields.place, 'a part of "history"', {"role": role, "content": text}))
    return [*turns, fields.spoken("user", "instruction", "input", "context")]


def _prompt_of_pair(fields: _Fields) -> list[Turn]:
    """A preference pair may give its prompt in the way of any other layout, or not at all."""
    if listing := next((field for field in ("messages", "conversations") if field in fields.values), None):
        turns = fields.listed(listing)
        return turns[:-1] if turns and turns[-1].role == "assistant" else turns  # The pair takes that answer's place.
    if "prompt" not in fields.values and "instruction" in fields.values:
        return _alpaca_prompt(fields)
    return next(
        (fields.turns("user", field) for field in ("prompt", "question", "input") if field in fields.values), []
    )


def _shared_turns(one: list[Turn], other: list[Turn]) -> int:
    differences = (i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a.content() != b.content())
    return next(differences, min(len(one), len(other)))


def _repeats_prompt(side: list[Turn], prompt: list[Turn]) -> bool:
    """Whether a side of a pair is a whole conversation, rather than what follows the prompt."""
    if not any(turn.role == "user" for turn in side):
        return False
    is_first_question = side[0].role != "assistant" and not any(turn.role == "assistant" for turn in prompt)
    return is_first_question or _shared_turns(prompt, side) == len(prompt)


def _chosen(fields: _Fields, field: str) -> list[Turn]:
    """Only the better answer counts. The turns that both sides of the pair share are its prompt."""
    prompt, chosen = _prompt_of_pair(fields), fields.turns("assistant", field)
    if not _repeats_prompt(chosen, prompt):
        if not prompt:
            raise BadInput(f'{fields.place} has "{field}", but no question. Add a "prompt", or give lists of messages.')
        return _uncounted(prompt) + chosen
    shared = len(chosen) - 1
    if fields.holds_messages("rejected"):
        shared = min(shared, _shared_turns(chosen, fields.listed("rejected")))
    system = [turn for turn in prompt[:1] if turn.role == "system" and chosen[0].role != "system"]
    return _without_greeting(system + _uncounted(chosen[:shared]) + chosen[shared:])


def _is_labelled_bad(fields: _Fields) -> bool:
    """A label that is neither true nor false is taken for the name of a class or a topic."""
    label = fields.values.get("kto_tag", fields.values.get("label"))
    if truth_of(label) is not False:
        return False
    if str(label).strip().lower() == "false" or "kto_tag" in fields.values:
        return True
    if "completion" in fields.values:
        raise BadInput(
            f'{fields.place} has "label": 0, which may mark a bad answer or name a class. '
            "For the first, write the labels as true and false. For the second, rename the field."
        )
    return False


def _with_system(fields: _Fields, turns: list[Turn]) -> list[Turn]:
    if not turns or not fields.values.get("system"):
        return turns
    system = fields.spoken("system", "system")
    if turns[0].role != "system":
        return [system, *turns]
    if system.text in turns[0].text:
        return turns
    return [replace(turns[0], text=f"{system.text}\n\n{turns[0].text}"), *turns[1:]]


def _tools(fields: _Fields, turns: list[Turn]) -> list[dict[str, Any]]:
    """Older layouts list bare functions, and some put the list into the system message."""
    tools = fields.items("tools") or fields.items("functions")
    if not tools and turns:
        tools = list_of(f'{fields.place}: "tools"', turns[0].extras.get("tools") or turns[0].extras.get("functions"))
    wrapped = []
    for tool in tools:
        if not isinstance(tool, dict):
            raise BadInput(f'{fields.place}: "tools" is not a list of objects such as {{"name": "..."}}.')
        function = decoded(tool.get("function"))
        if not isinstance(function, dict):
            function = {key: value for key, value in tool.items() if (key, value) != ("type", "function")}
        if "parameters" in function:
            function = function | {"parameters": decoded(function["parameters"])}
        wrapped.append({"type": "function", "function": function})
    return wrapped


def _options(fields: _Fields) -> dict[str, Any]:
    options = decoded(fields.values.get(OPTIONS)) or {}
    if not isinstance(options, dict):
        raise BadInput(f'{fields.place}: "{OPTIONS}" is not an object such as {{"enable_thinking": false}}.')
    return options


def conversation_of(record: Record) -> Conversation:
    """It has no turns if the record's layout is there but its values are null."""
    if not is_conversation(record):
        refuse_tokenised(record.place, record.values)
        raise BadInput(
            f"{record.place} is not a conversation: it has {json.dumps(list(record.values), ensure_ascii=False)}. It "
            'needs "messages", "conversations", "prompt" and "completion", "instruction" and "output", or "chosen" '
            'and "rejected".'
        )
    fields = _Fields(record)
    if "preferred_output" in fields.values and isinstance(request := decoded(fields.values.get("input")), dict):
        fields.values |= request  # It holds the messages and the tools.
    layout = _layout_among(fields.values)
    better = next((field for field in ("chosen", "preferred_output") if field in layout), None)

    if not layout:
        turns = []
    elif better:
        turns = _chosen(fields, better)
    elif len(layout) == 1:
        turns = _without_greeting(fields.listed(layout[0]))
    elif layout[0] == "prompt":
        turns = _uncounted(fields.turns("user", "prompt")) + fields.turns("assistant", "completion")
    else:
        turns = [*_alpaca_prompt(fields), fields.spoken("assistant", layout[1])]
    turns = _with_system(fields, turns)
    turns = _uncounted(turns[:1]) + turns[1:]  # No template renders a prompt of no turns.
    if _is_labelled_bad(fields):
        return Conversation(record.place, _uncounted(turns), preference="bad")
    return Conversation(record.place, turns, _tools(fields, turns), "chosen" if better else None, _options(fields))
