"""The verbs of train-gpt-tools. A new verb is a module with a `main`, and a line here."""

from typing import NamedTuple

COMMAND = "train-gpt-tools"


class Verb(NamedTuple):
    module: str  # Its `main` reads sys.argv, and returns an exit status or None.
    script: str  # How a checkout runs the verb without installing.
    summary: str


VERBS = {
    "prepare": Verb("data.prepare", "data/prepare.py", "turns text or conversations into token files"),
    "finetune": Verb("runs.finetune", "scripts/finetune.sh", "fine-tunes a pretrained model on a file"),
    "generate": Verb("models.generate", "scripts/generate.py", "chats with a model, or continues a prompt"),
    "evaluate": Verb("models.evaluate", "scripts/evaluate.py", "scores a model on data, and another beside it"),
    "replay": Verb("models.replay", "scripts/replay.py", "writes a model's own answers to general prompts"),
    "merge": Verb("runs.merge", "scripts/merge.py", "merges a PEFT adapter into its base"),
    "convert": Verb("models.convert", "scripts/convert.py", "fetches a model, or converts it to or from llm.c's file"),
    "compare": Verb("runs.compare", "scripts/compare.sh", "checks every stage against the unsharded baseline"),
    "verify": Verb("runs.verify", "scripts/verify.sh", "replays a run's last steps, and checks the bits"),
    "reproduce": Verb("runs.reproduce", "scripts/reproduce.sh", "repeats the published run, and checks the bits"),
    "plot": Verb("runs.plot", "scripts/plot.py", "draws runs side by side, and ranks them"),
    "plot-trace": Verb("runs.plot_trace", "scripts/plot_trace.py", "draws one round of a trace"),
    "tensorboard": Verb("runs.to_tensorboard", "scripts/to_tensorboard.py", "copies runs' metrics for TensorBoard"),
}
