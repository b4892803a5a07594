"""A model's tokenizer, as the Hugging Face libraries read it, and what token files need to know about it."""

import json
import os
import sys
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import xxhash

from train_gpt_tools.command import BadInput, gist, libraries, pip_install
from train_gpt_tools.data.documents import END_OF_TEXT
from train_gpt_tools.models import adapters, hub, tokenizer_files


class Frame(NamedTuple):
    """The tokens that go before each document, and the one, if any, that goes after it."""

    begin: list[int]
    end: list[int]


def import_transformers() -> Any:
    """Importing it takes a second or two, so that waits until a tokenizer is needed."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # It would spend several more on loading PyTorch, to no purpose. It looks for that once, so we hide it until then.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    with libraries():
        import transformers
    transformers.is_torch_available()
    if sys.modules["torch"] is None:
        del sys.modules["torch"]
    return transformers


def _names_class(folder: Path) -> bool:
    """Whether AutoTokenizer can tell from the folder which class of tokenizer to use."""
    settings = hub.settings_in(folder, "tokenizer_config.json") | hub.settings_in(folder, "config.json")
    return bool(settings.get("tokenizer_class") or settings.get("model_type"))


def _load(name: str, folder: Path) -> Any:
    if not tokenizers.__version__.startswith("0."):
        raise BadInput(f"tokenizers {tokenizers.__version__} has another interface. Run: {pip_install('tokenizers<1')}")
    present = {path.name for path in folder.iterdir()}
    if not present & {"tokenizer.json", "tokenizer.model"} and not present >= {"vocab.json", "merges.txt"}:
        raise BadInput(
            f"--tokenizer {name} has neither a tokenizer.json, nor a tokenizer.model, "
            "nor a vocab.json and a merges.txt."
        )
    transformers = import_transformers()
    # AutoTokenizer may replace some of tokenizer.json's rules with those of the tokenizer's class. The trained model
    # will get its tokens in that way, so it is trained on the same.
    if _names_class(folder):
        kind = transformers.AutoTokenizer
    elif "tokenizer.json" in present:
        kind = transformers.PreTrainedTokenizerFast
    else:
        kind = transformers.GPT2TokenizerFast if "vocab.json" in present else transformers.LlamaTokenizerFast
    try:
        return kind.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # They raise no narrower type.
        raise BadInput(f"--tokenizer {name} is damaged, or of a kind that cannot be read: {gist(error)}.") from None


class Vocabulary:
    def __init__(self, name: str, adapter: str | None = None, for_chat: bool = False) -> None:
        self.name, self.model = name, adapters.open_named(name, adapter)
        self.folder = self.model.folder
        self.config = hub.settings_in(self.folder, "config.json")  # The model's, if the folder holds one.
        self.tokenizer = _load(name, self.folder)

        # The backend is the part that turns text into ids. A saved one remembers the truncation and padding of its last
        # use, and its post-processor would trim spaces off the tokens' character offsets.
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        rules |= dict.fromkeys(("truncation", "padding", "post_processor"))
        # Added tokens are recognised wherever they stand, with one exception: a document that mentions the end-of-text
        # marker does not end there. So that alone stays "special", and special tokens are encoded as ordinary text.
        for token in rules["added_tokens"]:
            token["special"] = token["special"] and token["content"] == END_OF_TEXT and not for_chat
        self.backend = tokenizers.Tokenizer.from_str(json.dumps(rules))
        self.backend.encode_special_tokens = True
        self.size: int = max(self.backend.get_vocab().values()) + 1
        self._is_byte_level = rules["model"]["type"] == "BPE" and "ByteLevel" in json.dumps(rules["pre_tokenizer"])

        self.stops = [token for token in tokenizer_files.stops_in(self.folder) if 0 <= token < self.size]

    def context(self) -> int | None:
        """The longest sequence that the model can be trained on, if its config says."""
        keys = ["max_position_embeddings", "n_positions"]
        if self.config.get("model_type") in ("mistral", "phi3") or self.config.get("use_sliding_window"):
            keys.append("sliding_window")
        return min((size for key in keys if isinstance(size := self.config.get(key), int) and size > 0), default=None)

    def end_of_document(self) -> int | None:
        """A chat model may stop on several tokens. Of those, the one that ended documents in pretraining is best."""
        usual = [self.backend.token_to_id(spelling) for spelling in (END_OF_TEXT, "<|end_of_text|>")]
        named = self.tokenizer.eos_token_id
        choices = [token for token in (*usual, named) if token in self.stops] + self.stops + [named, *usual]
        return next((token for token in choices if token is not None), None)

    def frame(self, as_in_llmc: bool) -> Frame:
        """A document begins as the tokenizer begins a text, and ends with the token that the model stops on.

        GPT-2 and llm.c have one separator instead, which goes before each document and so ends the one before it.
        """
        marked, bare = self.tokenizer.encode("a"), self.tokenizer.encode("a", add_special_tokens=False)
        begin = marked[: marked.index(bare[0])] if bare else []
        end, end_of_text = self.end_of_document(), self.backend.token_to_id(END_OF_TEXT)
        is_gpt2 = self.config.get("model_type", "gpt2") == "gpt2" and end == end_of_text and not begin
        if end is not None and not is_gpt2 and not as_in_llmc:
            return Frame(begin, [end])
        for token in (end_of_text, self.tokenizer.bos_token_id, *begin, end, self.config.get("bos_token_id")):
            if isinstance(token, int) and 0 <= token < self.size:
                return Frame([token], [])
        raise BadInput(
            f'--tokenizer {self.name} has no token to end a document with. Name one as "eos_token" in its '
            "tokenizer_config.json. A model that was trained on bytes takes the text itself as --train-data."
        )

    def fingerprint(self) -> int:
        """The trainer computes the same from the model's files, to tell whether the data is in the model's tokens.

        It leaves out added tokens, so a base model and its chat version agree. 0 means unknown.
        """
        vocab = tokenizer_files.vocabulary_in(self.folder)
        return int(sum(xxhash.xxh3_64_intdigest(text.encode(), seed=token) for text, token in vocab.items())) % 2**64

    def save(self, folder: Path) -> None:
        """Writes the one folder that checkpoints and exports carry: the tokenizer as transformers has it now."""
        if self._is_byte_level:
            self.backend.model.save(str(folder))  # vocab.json and merges.txt, which the source may lack.
        hub.copy_files(self.folder, folder, tokenizer_files.NAMES)
        tokenizer_files.write_templates(folder, tokenizer_files.by_name(self.tokenizer.chat_template))
        tokenizer_files.write_added_tokens(
            folder, json.loads(self.tokenizer.backend_tokenizer.to_str())["added_tokens"]
        )
        settings = hub.settings_in(folder, "tokenizer_config.json")
        if not settings.get("tokenizer_class"):
            # Otherwise AutoTokenizer would choose a class, with rules of its own, by the type of the exported model.
            is_generic = type(self.tokenizer) is import_transformers().PreTrainedTokenizerFast
            kind = "PreTrainedTokenizerFast" if is_generic else type(self.tokenizer).__name__
            hub.write_settings(folder, "tokenizer_config.json", settings | {"tokenizer_class": kind})
