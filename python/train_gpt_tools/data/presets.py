"""llm.c's data sets, with its file names and its split."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Preset:
    prefix: str = ""  # Of the file names.
    numbered: bool = True
    val_tokens: int | None = None
    paragraphs: bool = False
    url: str | None = None
    dataset: str | None = None
    config: str | None = None


PRESETS = {
    "tinyshakespeare": Preset(
        "tiny_shakespeare_",
        numbered=False,
        val_tokens=32_768,
        paragraphs=True,
        url="https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
    ),
    "fineweb": Preset("fineweb_", val_tokens=10**8, dataset="HuggingFaceFW/fineweb", config="sample-10BT"),
    "fineweb-edu": Preset("edu_fineweb_", val_tokens=10**8, dataset="HuggingFaceFW/fineweb-edu", config="sample-10BT"),
}
