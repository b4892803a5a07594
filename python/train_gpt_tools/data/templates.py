"""A chat template, which turns a conversation into the text that the model reads.

Templates differ in how they want tool calls and reasoning. We find that out once, by rendering small examples.
"""

import json
from dataclasses import replace
from pathlib import Path

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data import stopping
from train_gpt_tools.data.conversations import Call, Conversation, Turn
from train_gpt_tools.data.own_templates import OWN_TEMPLATES
from train_gpt_tools.data.turns import END_THINK, THINK
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models.rendering import Message, render
from train_gpt_tools.models.tokenizer_files import Templates, by_name


def _read_template(choice: str) -> str | Templates:
    if Path(choice).is_file():
        try:
            return Path(choice).read_text("utf-8-sig")
        except UnicodeError:
            raise BadInput(f"--chat-template {choice} is not UTF-8 text. Save it as UTF-8.") from None
    if choice in OWN_TEMPLATES:
        return OWN_TEMPLATES[choice]
    if choice.endswith((".jinja", ".j2", ".txt")):
        raise BadInput(f"--chat-template {choice} does not exist.")
    lender = Vocabulary(choice, for_chat=True).tokenizer
    if not lender.chat_template:
        raise BadInput(f"--chat-template {choice} is a model without a chat template. Name its Instruct version.")
    return by_name(lender.chat_template)


class Template:
    def __init__(self, vocabulary: Vocabulary, choice: str | None, for_lora: bool) -> None:
        self.vocabulary, self._tokenizer = vocabulary, vocabulary.tokenizer
        self.is_chat_model = bool(self._tokenizer.chat_template)
        # This one of ours suits the tokenizer, and messages advise it.
        self.fitting = "plain" if vocabulary.backend.token_to_id("<|im_end|>") is None else "chatml"
        if choice is not None:
            self._tokenizer.chat_template = _read_template(choice)
        elif not self.is_chat_model:
            raise BadInput(
                f"the records are conversations, and {vocabulary.name} has no chat template to render them with. Add "
                f"--chat-template {self.fitting}, or give that flag a Jinja file or the name of a model that has one."
            )
        self.end_of_turn, self.notes = stopping.settle_end_of_turn(vocabulary, for_lora)

        self._arguments_as_text, self._tags_as_written, self._strips_reasoning = False, True, False
        self._find_form_of_calls()
        self._find_form_of_reasoning()

    def _try(self, answer: Turn) -> str:
        """The text for one question and this answer, or nothing if the template fails."""
        tools = [{"type": "function", "function": {"name": "f", "description": "", "parameters": {"properties": {}}}}]
        try:
            return self.render(Conversation("", [Turn("user", "Question"), answer], tools if answer.calls else ()))
        except BadInput:
            return ""

    def _find_form_of_calls(self) -> None:
        """Most take a call's arguments as an object. DeepSeek's want them as JSON text."""
        call = Call("f", {"ARGUMENT": 1}, "call00001")
        as_text = replace(call, arguments=json.dumps(call.arguments))
        by_object, by_text = (self._try(Turn("assistant", "", calls=(each,))) for each in (call, as_text))
        takes_object = "ARGUMENT" in by_object and repr(call.arguments) not in by_object
        self._arguments_as_text = not takes_object and "ARGUMENT" in by_text

    def _find_form_of_reasoning(self) -> None:
        """A template may print it from a key of its own, from tags in the answer's text, from both or from neither."""
        thinker = Turn("assistant", "ANSWER", "REASONING")
        by_key, by_tags = self._try(thinker), self._try(replace(thinker, think_tags=(THINK, END_THINK)))
        if "ANSWER" in by_tags and "REASONING" not in by_tags:
            self._tags_as_written = self._strips_reasoning = "REASONING" not in by_key

    def _message(self, turn: Turn) -> Message:
        """Empty keys are left out, since some templates take a message that merely has "tool_calls" for a call."""
        message: Message = turn.extras | {"role": turn.role, "content": turn.text}
        if turn.think_tags and self._tags_as_written:
            message["content"] = turn.think_tags[0] + turn.reasoning + turn.think_tags[1] + turn.text
        elif turn.reasoning:
            message["reasoning_content"] = turn.reasoning
        for call in turn.calls:
            as_text = self._arguments_as_text and not isinstance(call.arguments, str)
            arguments = json.dumps(call.arguments, ensure_ascii=False) if as_text else call.arguments
            entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
            message.setdefault("tool_calls", []).append({"id": call.id} | entry if call.id else entry)
        return message

    def render(self, conversation: Conversation, generation_prompt: bool = False) -> str:
        messages = [self._message(turn) for turn in conversation.turns]
        try:
            return render(
                self._tokenizer, messages, generation_prompt, list(conversation.tools) or None, conversation.options
            )
        except Exception as error:  # A template can raise anything, and many do when roles do not alternate.
            raise BadInput(
                f"{conversation.place}: the chat template fails with: {gist(error)}. "
                f"Mend the record, or give another template, such as --chat-template {self.fitting}."
            ) from None

    def prompt_and_answer(self, conversation: Conversation) -> tuple[str, str]:
        """The text that the model would be given before the last turn, and the text that it should then write."""
        if parts := self._divide(conversation):
            return parts
        # Mistral's template prints the system text only while a user's turn is the last. The model will see it in a
        # chat, so the prompt keeps it, and the answer's text comes from the conversation without it.
        rest = [turn for turn in conversation.turns if turn.role != "system"]
        if len(rest) > 1 and (parts := self._divide(conversation.with_turns(rest))):
            return self.render(conversation.with_turns(conversation.turns[:-1]), True), parts[1]
        raise BadInput(
            f"{conversation.place}: the chat template's text for {conversation.turns[-1].place} does not continue its "
            f"generation prompt, so the assistant's part cannot be told. Use --chat-template {self.fitting}."
        )

    def _divide(self, conversation: Conversation) -> tuple[str, str] | None:
        *before, last = conversation.turns
        prompt = self.render(conversation.with_turns(before), True)
        if not self._strips_reasoning or prompt.rstrip().endswith(END_THINK):
            through = self.render(conversation)
            return (prompt, through[len(prompt) :]) if through.startswith(prompt) else None

        # DeepSeek-R1's template strips the reasoning from every answer, even from the last, though the model writes it.
        # So we put it back. One version's generation prompt opens the reasoning, and the answer must then close it.
        through = self.render(conversation.with_turns([*before, replace(last, reasoning="", think_tags=None)]))
        is_opened = prompt.rstrip().endswith(THINK)
        start = prompt.rstrip().removesuffix(THINK) if is_opened else prompt
        if not through.startswith(start):
            return None
        thinking = f"{last.reasoning}\n{END_THINK}\n\n" if is_opened or last.reasoning else ""
        if thinking and not is_opened:
            thinking = f"{THINK}\n{thinking}"
        return prompt, thinking + through[len(start) :]

    def save(self, folder: Path) -> None:
        """The trainer's export takes this folder whole, so the model chats and stops as it was trained to."""
        self.vocabulary.save(folder)
        stopping.save_stop(self.vocabulary, self.end_of_turn, folder)
