"""Measures what fine-tuning learns and what it forgets at several learning rates, for the table in docs/models.md.

usage: PYTHONPATH=python python3 dev/sweep_rate.py MODEL FOLDER [LORA_RANK]

FOLDER gets the data and the runs. What is learned is the loss on held-out conversations. What is forgotten is the rise
of the loss on 1,024 tokens of data/sample.txt.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

from train_gpt_tools.command import verb_command
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.metrics import events_of

ROOT = Path(__file__).resolve().parents[1]
RATES = {"small": ("3e-5", "1e-4", "3e-4"), "larger": ("1e-5", "3e-5", "1e-4")}
LORA_RATES = {"small": ("3e-4", "1e-3", "3e-3"), "larger": ("1e-4", "3e-4", "1e-3")}
NAMES = ("Ada", "Ben", "Chen", "Dana", "Emil", "Fay", "Gus", "Hana", "Ivan", "Jo", "Kim", "Lev")
NUMBERS = ("two", "three", "four", "five", "six", "seven", "eight", "nine")
AISLES = {
    "dairy": ("eggs", "cheeses", "yogurts"),
    "fruit": ("pears", "plums", "lemons", "melons"),
    "tools": ("saws", "hammers", "drills"),
    "paper": ("maps", "cards", "books"),
}
REQUESTS = ("{name} wants {number} {goods}.", "Send {name} {number} {goods}.", "Get {number} {goods} for {name}.")


def orders(count: int) -> list[str]:
    """Different conversations that teach one task: to rewrite an order in a fixed form, with the goods' aisle."""
    generator = random.Random(1)
    records: dict[str, str] = {}
    while len(records) < count:
        name, number, aisle = generator.choice(NAMES), generator.choice(NUMBERS), generator.choice(list(AISLES))
        goods = generator.choice(AISLES[aisle])
        request = generator.choice(REQUESTS).format(name=name, number=number, goods=goods)
        answer = f"{aisle}: {goods} x{NUMBERS.index(number) + 2} ({name})"
        turns = [("system", "Shop"), ("user", request), ("assistant", answer)]
        records[answer] = json.dumps({"messages": [{"role": role, "content": text} for role, text in turns]})
    return list(records.values())


def write_data(folder: Path) -> None:
    example, larger = (ROOT / "data" / "chat_example.jsonl").read_text().splitlines(), orders(180)
    files = {"small": example[:40], "small_val": example[-12:], "larger": larger[:160], "larger_val": larger[160:]}
    for name, lines in files.items():
        (folder / f"{name}.jsonl").write_text("\n".join(lines) + "\n")


def run_verb(verb: str, *words: object) -> None:
    subprocess.run([*verb_command(verb), *map(str, words)], stdout=subprocess.DEVNULL, check=True)


def loss_on_other_text(model: Path, folder: Path) -> float:
    data = ["--train-data", folder / "other" / "train*.bin", "--val-data", folder / "other" / "val*.bin"]
    only_validate = ["--steps", 0, "--checkpoint-every", 0, "--generate", 0, "--out", folder / "scored"]
    windows = ["--seq-len", 256, "--micro-batch", 1, "--val-batches", 4, "--val-from-start"]
    flags = ["--model", model, *data, *windows, *only_validate]
    if status := launch.train(1, flags, stdout=subprocess.DEVNULL):
        sys.exit(status)
    return float(events_of(folder / "scored", "val")[0]["loss"])


def main() -> None:
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    lora = ["--lora-rank", sys.argv[3]] if len(sys.argv) == 4 else []
    folder = Path(sys.argv[2])
    base = folder / "base"
    run_verb("convert", sys.argv[1], base, "--force")
    run_verb("prepare", ROOT / "data/sample.txt", "--tokenizer", base, "--val-tokens", 2048, "--out", folder / "other")
    write_data(folder)
    before = loss_on_other_text(base, folder)
    print(f"The loss on other text is {before:.3f} at the start.")
    for name, packing in (("small", "--no-pack"), ("larger", "--pack")):
        data = [folder / f"{name}.jsonl", "--val-data", folder / f"{name}_val.jsonl", packing, *lora]
        for rate in (LORA_RATES if lora else RATES)[name]:
            out = folder / f"{name}-{rate}"
            batch = ["--micro-batch", 4] if name == "small" else []
            run_verb("finetune", base, *data, *batch, "--lr", rate, "--checkpoint-every", 0, "--out", out)
            learned = ", ".join(f"{event['loss']:.4f}" for event in events_of(out, "val"))
            forgotten = loss_on_other_text(out / "model", folder) - before
            print(f"{name} at {rate}: held-out loss by epoch {learned}; other text {forgotten:+.3f}", flush=True)


if __name__ == "__main__":
    main()
