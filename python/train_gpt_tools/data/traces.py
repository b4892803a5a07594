"""Makes sure that a template leaves out nothing of a conversation.

A template may trim, quote or escape a text, so searching for the text itself would not do. We render a copy of the
conversation in which every field carries a numbered mark, and look for the marks.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from train_gpt_tools.command import BadInput
from train_gpt_tools.data.conversations import Call, Conversation, Turn
from train_gpt_tools.data.examples import examples_of
from train_gpt_tools.data.templates import Template

MARK = re.compile(r"qztrace(\d+)zq")  # Letters and digits pass through any template unchanged.


class Field(NamedTuple):
    name: str  # For the message.
    counts: bool  # If so, it must be in the text that counts.


class _Marker:
    def __init__(self) -> None:
        self.fields: list[Field] = []

    def mark(self, field: Field) -> str:
        self.fields.append(field)
        return f"qztrace{len(self.fields) - 1}zq"

    def text(self, text: str, field: Field) -> str:
        """Both ends are marked, because some templates keep only what follows a tag."""
        return self.mark(field) + text + self.mark(field) if text.strip() else text

    def call(self, call: Call, field: Field) -> Call:
        name, mark = call.name + self.mark(field), self.mark(field)
        return Call(name, call.arguments | {mark: "x"} if isinstance(call.arguments, dict) else mark, call.id)

    def turn(self, turn: Turn) -> Turn:
        """Templates drop the reasoning of earlier turns by design, so it is marked only where it counts."""
        text, reasoning, calls = (
            Field(f"{name} of {turn.place}", turn.counts)
            for name in ("the text", 'the reasoning ("reasoning_content")', 'the "tool_calls"')
        )
        return replace(
            turn,
            text=self.text(turn.text, text),
            reasoning=self.text(turn.reasoning, reasoning) if turn.counts else turn.reasoning,
            calls=tuple(self.call(call, calls) for call in turn.calls),
        )

    def tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        name = str(tool["function"].get("name", "")) + self.mark(Field('the "tools"', False))
        return tool | {"function": tool["function"] | {"name": name}}


def require_traces(conversation: Conversation, template: Template) -> None:
    """The conversation must end with a turn that counts."""
    marker = _Marker()
    turns, tools = list(map(marker.turn, conversation.turns)), list(map(marker.tool, conversation.tools))
    printed: set[int] = set()
    counted: set[int] = set()
    for example in examples_of(Conversation(conversation.place, turns, tools), template):
        printed.update(map(int, MARK.findall(example.text)))
        for answer in example.answers:
            counted.update(map(int, MARK.findall(example.text, answer.begin, answer.end)))

    lost = [field.name for i, field in enumerate(marker.fields) if i not in (counted if field.counts else printed)]
    if lost:
        names = " and ".join(list(dict.fromkeys(lost))[:3])
        raise BadInput(
            f"{conversation.place}: the chat template leaves out {names}, so the model would learn something else. "
            f"--chat-template {template.fitting} prints all of a conversation."
        )
