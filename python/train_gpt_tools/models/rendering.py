"""Renders a conversation with a tokenizer's chat template, in the same way for training and for chatting."""

from datetime import date
from typing import Any, TypeAlias

Message: TypeAlias = dict[str, Any]

# Some templates, such as Llama 3.2's, print today's date, so the same file would give other tokens tomorrow. They get
# the date that Llama 3.1's template has built in.
DATE = date(2024, 7, 26)
# transformers lets no function of ours into a template, so a macro takes the place of its strftime_now.
_REPLACEMENTS = "".join(f"|replace('%{code}', '{DATE.strftime('%' + code)}')" for code in (*"aAbBdHImMpSyY", "-d"))
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}\n"


def render(
    tokenizer: Any,
    messages: list[Message],
    generation_prompt: bool,
    tools: list[Any] | None = None,
    options: dict[str, Any] | None = None,
) -> str:
    """The generation prompt is the text that opens the assistant's next turn. `options` are the template's own
    variables, such as enable_thinking."""
    variables = {"tools": tools, "date_string": DATE.strftime("%d %b %Y")} | (options or {})
    text: str = tokenizer.apply_chat_template(
        messages,
        chat_template=_FIXED_CLOCK + tokenizer.get_chat_template(tools=variables["tools"]),
        tokenize=False,
        add_generation_prompt=generation_prompt,
        **variables,
    )
    return text
