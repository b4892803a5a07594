"""The token that ends an answer. The model must be able to learn it, and its settings must stop on it.

A base model's tokenizer often has chat tokens that pretraining never used. Their rows in the output head all got the
same gradient, so they are almost equal: in SmolLM2-135M, 28 other rows have a cosine above 0.99 with <|im_end|>'s. The
model then cannot make one of them likely without the others, and a short fine-tune hardly moves them apart. So such a
model's answers end with the token that it already stops on.

With LoRA they always do. The head is frozen then, and PEFT runs an adapter with the generation settings of its base.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data.vocabulary import Vocabulary
from train_gpt_tools.models import hub, tokenizer_files
from train_gpt_tools.models.rendering import render
from train_gpt_tools.models.weight_files import open_weights

QUESTION = {"role": "user", "content": "Question"}
ALIKE = 0.95  # Two rows of the head with a higher cosine than this get nearly the same logit.
HEADS = ("lm_head.weight", "embed_tokens.weight", "wte.weight")  # A tied model stores only its token table.


def _ending(tokenizer: Any) -> str:
    """What the template prints after an answer."""
    try:
        text = render(tokenizer, [QUESTION, {"role": "assistant", "content": "ANSWER"}], False)
    except Exception as error:  # A template can raise anything.
        raise BadInput(
            f"the chat template fails on one question and its answer: {gist(error)}. Give another --chat-template."
        ) from None
    if "ANSWER" not in text:
        raise BadInput("the chat template does not print the messages. Give --chat-template a Jinja template.")
    return text.rpartition("ANSWER")[2]


def _end_token(vocabulary: Vocabulary) -> int | None:
    """Of the added tokens after an answer, the first that the model stops on, or else simply the first."""
    added = vocabulary.backend.get_added_tokens_decoder()
    ids: list[int] = vocabulary.backend.encode(_ending(vocabulary.tokenizer)).ids
    stops = [token for token in ids if token in vocabulary.stops]
    return next(iter(stops + [token for token in ids if token in added and added[token].content.strip()]), None)


def _has_own_row(model: str, token: int) -> bool:
    """Whether the model's head tells the token from all others.

    Only a folder that the user names is looked into. The result must not depend on what the hub's cache holds.
    """
    try:
        tensors = open_weights(model) if any(Path(model).glob("*.safetensors")) else {}
    except BadInput:  # That is for the trainer to report.
        return False
    name = next((name for head in HEADS for name in tensors if name.endswith(head)), None)
    if name is None or token >= tensors[name].shape[0]:
        return False
    head = tensors[name].read()
    row, alike = head[token].astype(np.float32), 0
    for begin in range(0, len(head), 4096):
        rows = head[begin : begin + 4096].astype(np.float32)
        alike += np.count_nonzero(rows @ row > ALIKE * np.linalg.norm(rows, axis=1) * np.linalg.norm(row))
    return bool(alike == 1)  # The row is like itself.


def _ending_answers_with(tokenizer: Any, old: str, new: str) -> tokenizer_files.Templates:
    """Each of its templates, wrapped in Jinja that puts `new` for `old` at the end of the assistant's turns."""
    question, prompt = render(tokenizer, [QUESTION], False), render(tokenizer, [QUESTION], True)
    header = prompt.removeprefix(question).strip().partition("\n")[0] if prompt.startswith(question) else ""
    header, old, new = (json.dumps(text, ensure_ascii=False) for text in (header, old, new))
    return {
        name: (
            "{% set whole_text %}" + template.removesuffix("\n") + "{% endset %}"  # Jinja drops the last line end.
            "{% for turn in whole_text.split(" + old + ") %}"
            "{{ turn }}{% if not loop.last %}{{ " + new + " if " + header + " in turn else " + old + " }}{% endif %}"
            "{% endfor %}"
        )
        for name, template in tokenizer_files.by_name(tokenizer.chat_template).items()
    }


def settle_end_of_turn(vocabulary: Vocabulary, for_lora: bool) -> tuple[int, list[str]]:
    """Returns the token that ends an answer, and notes for the report. It may change the tokenizer's template."""
    tokenizer, spell, notes = vocabulary.tokenizer, vocabulary.backend.id_to_token, []
    usual = vocabulary.end_of_document()
    if tokenizer.eos_token is None and usual is not None:
        tokenizer.eos_token = spell(usual)
    token = _end_token(vocabulary)
    is_new = bool((vocabulary.config or for_lora) and vocabulary.stops) and token not in vocabulary.stops
    if token is None or (is_new and (for_lora or not _has_own_row(vocabulary.name, token))):
        ending = _ending(tokenizer).strip() if token is None else spell(token)
        if usual is not None and ending:
            tokenizer.chat_template = _ending_answers_with(tokenizer, ending, spell(usual))
            notes.append(f"Answers end with {spell(usual)}, which the model stops on, in place of {ending}.")
        token = _end_token(vocabulary)
    if token is None:
        advice = 'Name one as "eos_token" in tokenizer_config.json' if usual is None else "Use --chat-template plain"
        raise BadInput(f"the chat template ends an answer with no token that the model could stop on. {advice}.")
    tokenizer.eos_token = spell(token)  # The export's tokenizer will say so too, and templates can print it.
    return token, notes


def save_stop(vocabulary: Vocabulary, token: int, folder: Path) -> None:
    """Makes the generation settings and the tokenizer in the folder agree that this token ends a text."""
    if hub.token_ids(hub.settings_in(folder, tokenizer_files.GENERATION).get("eos_token_id"))[:1] != [token]:
        stops = [token, *(other for other in vocabulary.stops if other != token)]
        tokenizer_files.write_stops(folder, stops, vocabulary.config)

    spelling = vocabulary.backend.id_to_token(token)
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        settings = hub.settings_in(folder, name)
        named = settings.get("eos_token")
        is_needed = settings or name == "tokenizer_config.json"
        if is_needed and (named.get("content") if isinstance(named, dict) else named) != spelling:
            hub.write_settings(folder, name, settings | {"eos_token": spelling})
