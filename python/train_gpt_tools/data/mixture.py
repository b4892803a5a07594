"""prepare --weights: each input becomes a source with files of its own, and mixture.json names and weights them."""

import json
import re
from collections import Counter
from pathlib import Path

from train_gpt_tools.command import BadInput
from train_gpt_tools.data import inputs
from train_gpt_tools.data.job import Result

BY_SIZE = "size"
MOST_SOURCES, MOST_WEIGHT = 256, 1e18  # train_gpt's limits.
LONGEST_NAME = 40


def parse_weights(text: str, input_count: int) -> list[float] | None:
    """None stands for the sources' sizes, which are not yet known."""
    if not 1 <= input_count <= MOST_SOURCES:
        raise BadInput(
            f"a mixture has 1 to {MOST_SOURCES} sources, one for each input, and here are {input_count}. "
            "To make one source of many files, name their folder, or put their glob in quotes."
        )
    if text.strip().casefold() == BY_SIZE:
        return None
    try:
        weights = [float(word.strip().removesuffix("%")) for word in text.split(",")]
    except ValueError:
        weights = []
    if len(weights) != input_count or not all(0 < weight <= MOST_WEIGHT for weight in weights):
        raise BadInput(
            f"--weights {text} must have a number above 0 for each of the {input_count} inputs, with commas between "
            f"them, or be the word {BY_SIZE}. A glob counts as one input if it is in quotes."
        )
    return weights


def _names_along(pattern: str) -> list[str]:
    """Those of the file and of the folders above it, without endings, and without what a glob would read."""
    parts = reversed(Path(pattern).absolute().parts)
    names = (re.sub(r"[^\w-]+", "_", part.partition(".")[0]).strip("_")[:LONGEST_NAME] for part in parts)
    return [name for name in names if name] or ["source"]


def source_names(patterns: list[str]) -> list[str]:
    """Each input's own name. Where two share that, their folders' names are added, and at last their numbers."""

    def are_shared(names: list[str]) -> list[bool]:
        counts = Counter(name.casefold() for name in names)
        return [counts[name.casefold()] > 1 for name in names]

    along = list(map(_names_along, patterns))
    own = [names[0] for names in along]
    longer = [
        "-".join(names[1::-1] if shared else names[:1]) for names, shared in zip(along, are_shared(own), strict=True)
    ]
    return [f"{name}-{number}" for number, name in enumerate(own, 1)] if any(are_shared(longer)) else longer


def require_apart(patterns: list[str], files: list[list[Path]]) -> None:
    owners: dict[Path, str] = {}
    for pattern, paths in zip(patterns, files, strict=True):
        for path in map(Path.resolve, paths):
            if path in owners:
                raise BadInput(f"{path} is in both {owners[path]} and {pattern}. A file can be in only one source.")
            owners[path] = pattern


def write_file(folder: Path, names: list[str], weights: list[float] | None, result: Result) -> None:
    """A source has a line to itself, since people edit this file."""
    lines = []
    for index, name in enumerate(names):
        shards = [shard for shard in result.shards if shard.source == name]
        size = sum(shard.rows or shard.tokens for shard in shards if shard.split == "train")
        weight = weights[index] if weights else size
        source = {"name": name, "weight": int(weight) if weight == int(weight) else weight}
        source |= {split: f"{split}.{name}.*.bin" for split in sorted({shard.split for shard in shards})}
        lines.append("  " + json.dumps(source, ensure_ascii=False))
    (folder / inputs.MIXTURE).write_text('{"sources": [\n' + ",\n".join(lines) + "\n]}\n", "utf-8")
