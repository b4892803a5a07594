"""The one form of a conversation. Every layout becomes this, and rendering and masking see nothing else."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import xxhash

Role: TypeAlias = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class Call:
    """The assistant's call of a tool."""

    name: str
    arguments: Any  # Decoded from JSON. It is an object, unless the tool takes free text.
    id: str | None = None


@dataclass(frozen=True)
class Turn:
    role: Role
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    counts: bool = False  # Whether the model learns to write this turn.
    # If the reasoning stood in the answer's text, these are the tags around it as they were written there.
    think_tags: tuple[str, str] | None = None
    extras: dict[str, Any] = field(default_factory=dict)  # Keys that only a template may know, such as "name".
    place: str = ""  # Within the record, for messages.

    def content(self) -> list[object]:
        """What is said. Two turns that agree in this are duplicates."""
        return [self.role, self.text, self.reasoning, [[call.name, call.arguments] for call in self.calls]]


@dataclass(frozen=True)
class Conversation:
    place: str  # For messages, such as "chat.jsonl, line 3".
    turns: Sequence[Turn]
    tools: Sequence[
        dict[str, Any]
    ] = ()  # Each is {"type": "function", "function": {"name": ...}}, as templates expect.
    # In preference data, "chosen" is the better answer of a pair, and "bad" is an answer that is labelled as wrong.
    preference: Literal["chosen", "bad"] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # Its "chat_template_kwargs", such as enable_thinking.

    def with_turns(self, turns: Sequence[Turn]) -> "Conversation":
        return replace(self, turns=turns)

    def key(self) -> int:
        """A hash of the content, which is the same in every layout and for every tokenizer."""
        content = [[turn.content() for turn in self.turns], list(self.tools)]
        return int(xxhash.xxh3_64_intdigest(json.dumps(content, sort_keys=True).encode()))
