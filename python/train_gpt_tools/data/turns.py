"""One message of a record, in any of the ways that people write it, as a Turn."""

import json
from contextlib import suppress
from typing import Any

from train_gpt_tools.command import BadInput
from train_gpt_tools.data.conversations import Call, Role, Turn
from train_gpt_tools.data.records import mended

CALL_ROLES = ("function_call", "tool_call")  # In ShareGPT's layout, the text of such a message is the call, as JSON.
SPELLINGS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bot", "model", *CALL_ROLES),
    "tool": ("tool", "observation", "ipython", "function", "function_response", "tool_response"),
}
ROLES = {spelling: role for role, spellings in SPELLINGS.items() for spelling in spellings}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# Each trainer has its own key for leaving an answer out. These are the keys, with the value that does so.
LEFT_OUT_BY = dict.fromkeys(("weight", "train", "training", "loss", "loss_weight", "loss_mask"), False)
LEFT_OUT_BY["masked"] = True
THINK, END_THINK = "<think>", "</think>"


def decoded(value: Any) -> Any:
    """A table's cell, and often a column of Parquet, holds a list or an object as JSON. Other text stays as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        return json.loads(mended(json.dumps(json.loads(value), ensure_ascii=False)))
    except (ValueError, RecursionError):
        return value


def list_of(place: str, value: Any) -> list[Any]:
    """A single object stands for a list of one."""
    value = decoded(value) or []
    if isinstance(value, str):
        raise BadInput(f"{place} is text, not a JSON list. Mend the record, or train on it as text with --field.")
    if not isinstance(value, list | dict):
        raise BadInput(f"{place} is of type {type(value).__name__}, not a list. Mend the record.")
    return [value] if isinstance(value, dict) else [decoded(item) for item in value]


def truth_of(value: object) -> bool | None:
    """Reads true and false, also as numbers or as a spreadsheet spells them. Anything else gives None."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value.lower())
    return bool(value) if isinstance(value, int | float) else None


def text_of(place: str, value: object) -> str:
    if not isinstance(value, str):
        what = "missing or null" if value is None else f"of type {type(value).__name__}"
        raise BadInput(f"{place} is {what}, not text. Mend the record.")
    return value


def _is_in_parts(content: object) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _is_data(content: Any) -> bool:
    """A tool's result, or a call, may be any JSON value instead of text."""
    is_text_in_parts = content and _is_in_parts(content) and content[0]["type"] == "text"
    return not isinstance(content, str | None) and not is_text_in_parts


def _join_parts(place: str, parts: list[dict[str, Any]]) -> tuple[str, str]:
    """The text and the reasoning in content such as [{"type": "text", "text": "Hi"}]."""
    text, reasoning = "", ""
    for part in parts:
        kind = part["type"]
        if kind not in ("text", "input_text", "output_text", *REASONING_KEYS):
            raise BadInput(f"{place} has a part of type {json.dumps(kind)}. Only text and reasoning can be trained on.")
        words = text_of(place, next((part[key] for key in (kind, "text", "value", "content") if key in part), None))
        if kind in REASONING_KEYS:
            reasoning += words
        else:
            text += words
    return text, reasoning


def _split_thinking(text: str) -> tuple[str, str, tuple[str, str] | None]:
    """The answer, the reasoning before it, and the tags. Where a prompt opened the reasoning, the first is missing."""
    before, closed, after = text.partition(END_THINK)
    inside = before.lstrip().removeprefix(THINK).lstrip()
    if not closed or THINK in inside:  # An answer may simply speak of these tags.
        return text, "", None
    reasoning, answer = inside.rstrip(), after.lstrip("\n")
    opening = before[: len(before) - len(inside)]
    return answer, reasoning, (opening, text[len(opening) + len(reasoning) : len(text) - len(answer)])


def _call(place: str, value: Any) -> Call:
    function = decoded(value.get("function") or value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadInput(f'{place} has a tool call that is not an object such as {{"name": "...", "arguments": {{}}}}.')
    arguments = decoded(function.get("arguments", function.get("parameters")))  # OpenAI writes them as JSON in a text.
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        raise BadInput(f'{place} has a tool call whose "arguments" are not valid JSON. Mend the record.')
    return Call(function["name"], arguments or {}, value.get("id"))


def _is_left_out(place: str, marks: dict[str, object]) -> bool:
    for key, value in marks.items():
        if truth_of(value) is None:
            raise BadInput(f'{place} has a "{key}" that is neither true, false nor a number. Mend the record.')
    return any(truth_of(value) is LEFT_OUT_BY[key] for key, value in marks.items())


def turn_of(record_place: str, place: str, value: object) -> Turn:
    """An assistant's turn counts unless it is empty or marked. The layout may leave out more."""
    where = f"{record_place}: {place}"
    if not isinstance(value, dict):
        raise BadInput(f'{where} is not an object such as {{"role": "user", "content": "..."}}.')
    message = {key.lower(): part for key, part in value.items() if part is not None}

    def take(*keys: str) -> Any:
        """Removes these keys, and returns the first value that is not empty, if there is one."""
        values = [message.pop(key) for key in keys if key in message]
        return next(filter(None, values), values[0] if values else None)

    speaker = take("role", "from")
    spelling = speaker.strip().lower() if isinstance(speaker, str) else ""
    if spelling not in ROLES:
        raise BadInput(f"{where} has the role {json.dumps(speaker)}. Use system, user, assistant or tool.")
    role = ROLES[spelling]
    calls = list_of(f'{where}: "tool_calls"', take("tool_calls", "function_call"))
    reasoning = text_of(f"{where}: its reasoning", take(*REASONING_KEYS) or "")

    content = take("content", "value", "refusal")
    if content is None and (calls or reasoning):
        content = ""
    elif (role == "tool" or spelling in CALL_ROLES) and _is_data(content):
        content = json.dumps(content, ensure_ascii=False)
    if _is_in_parts(content):
        content, reasoning_in_parts = _join_parts(f"{where}: its content", content)
        reasoning = reasoning or reasoning_in_parts
    text, tags = text_of(f"{where}: its content", content), None
    if role == "assistant" and not reasoning:
        text, reasoning, tags = _split_thinking(text)
    if spelling in CALL_ROLES and not calls:
        text, calls = "", list_of(f"{where}: its call", text)

    marks = {key: take(key) for key in LEFT_OUT_BY if key in message}
    counts = role == "assistant" and bool(text.strip() or reasoning or calls) and not _is_left_out(where, marks)
    return Turn(role, text, reasoning, tuple(_call(where, call) for call in calls), counts, tags, message, place)
