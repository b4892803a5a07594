"""Which of a conversation's text the model should learn: the assistant's.

Few chat templates say which text is the assistant's, so we render the conversation twice for each answer:

    prompt  = the turns before the answer, and the generation prompt   ...Hi<|im_end|>\\n<|im_start|>assistant\\n
    through = the turns up to and including the answer                 ...assistant\\nHello<|im_end|>\\n

What `through` has beyond `prompt` counts. That includes the token that ends the turn, so the model learns to stop.
"""

from collections.abc import Iterator
from typing import NamedTuple

from train_gpt_tools.command import BadInput
from train_gpt_tools.data.conversations import Conversation
from train_gpt_tools.data.templates import Template

FEW_ANSWERS = 8  # Up to here, rendering all that precedes each answer is the quicker way.


class Answer(NamedTuple):
    turn: int  # Its index in the conversation.
    begin: int  # These two are positions in the example's text.
    end: int


class Example(NamedTuple):
    text: str
    answers: list[Answer]


def answer_by_answer(conversation: Conversation, template: Template) -> Iterator[Example]:
    """An answer joins the example before it if that is how its prompt starts."""
    turns, example = conversation.turns, Example("", [])
    for i in (i for i, turn in enumerate(turns) if turn.counts):
        prompt, answer = template.prompt_and_answer(conversation.with_turns(turns[: i + 1]))
        if not prompt.startswith(example.text):
            yield example
            example = Example("", [])
        example = Example(prompt + answer, [*example.answers, Answer(i, len(prompt), len(prompt) + len(answer))])
    if example.answers and not turns[-1].counts and (whole := template.render(conversation)).startswith(example.text):
        example = Example(whole, example.answers)
    if example.answers:
        yield example


def in_one_pass(conversation: Conversation, template: Template) -> Example | None:
    """Gives the same as answer_by_answer, in a time that is linear in the turns.

    Each answer is rendered in an excerpt: the conversation's opening, and the turns from the previous answer on. What
    the excerpt adds after that previous answer must be what comes next in the whole text. If it is not, the template
    rewrites earlier turns, and the result is None.
    """
    turns = list(conversation.turns)
    replies = [i for i, turn in enumerate(turns) if turn.role == "assistant"]
    first = next(i for i in replies if turns[i].counts or (i > 0 and turns[i - 1].role == "user"))
    whole, opening = template.render(conversation), turns[:first]
    answers, position, previous = [], 0, first
    for i in replies[replies.index(first) :]:
        try:
            known = template.render(conversation.with_turns([*opening, turns[previous]])) if i > first else ""
            prompt, answer = template.prompt_and_answer(conversation.with_turns(opening + turns[previous : i + 1]))
        except BadInput:  # The template may refuse an excerpt and yet accept the whole.
            return None
        added = prompt[len(known) :] + answer
        if not prompt.startswith(known) or not whole.startswith(added, position):
            return None
        position, previous = position + len(added), i
        if turns[i].counts:
            answers.append(Answer(i, position - len(answer), position))
    return Example(whole, answers)


def examples_of(conversation: Conversation, template: Template) -> Iterator[Example]:
    """One, unless the template rewrites earlier turns, as Qwen3's does. Such an answer gets its own example."""
    is_long = sum(turn.counts for turn in conversation.turns) > FEW_ANSWERS
    if is_long and (example := in_one_pass(conversation, template)):
        return iter([example])
    return answer_by_answer(conversation, template)
