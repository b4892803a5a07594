"""Teaches a chat model one narrow task, and measures what it forgets, for the table in docs/evaluation.md.

usage: PYTHONPATH=python python3 dev/measure_forgetting.py MODEL FOLDER [FLAG...]

FOLDER gets the data and the run. The flags go to finetune, such as --lora-rank 16 --replay 20. The task is to turn a
customer's request into JSON. A model has collapsed if it answers ordinary questions with JSON too.
"""

import json
import random
import subprocess
import sys
from pathlib import Path

from train_gpt_tools.command import verb_command
from train_gpt_tools.runs.metrics import events_of

GOODS = ("lamp", "kettle", "jacket", "tent", "phone", "chair", "bicycle", "camera", "pillow", "guitar")
REQUESTS = {
    "refund": (
        "I want my money back for the {goods}, order {number}.",
        "Can you refund order {number}? It is a {goods}.",
    ),
    "track": ("Where is my {goods}? The order is {number}.", "When will the {goods} from order {number} arrive?"),
    "cancel": ("Please cancel order {number}, the {goods}.", "I no longer need the {goods}. Stop order {number}."),
    "repair": ("My {goods} is broken. It was order {number}.", "How do I get the {goods} of order {number} fixed?"),
}
# None of these is among the general conversations that finetune scores or replays.
QUESTIONS = (
    *("What is the capital of France?", "How do airplanes stay up?", "Who was Marie Curie?", "What is 7 plus 5?"),
    *("Give me a tip for running.", "What should I cook tonight?", "Write a line about autumn.", "Hey, what's up?"),
    *("Why is the sea salty?", "How do I learn to swim?", "Name a large bird.", "What does a dentist do?"),
)


def requests(count: int) -> list[dict[str, str]]:
    generator = random.Random(1)
    records = []
    for number in generator.sample(range(100, 1000), count):
        intent, goods = generator.choice(list(REQUESTS)), generator.choice(GOODS)
        prompt = generator.choice(REQUESTS[intent]).format(goods=goods, number=number)
        records.append({"prompt": prompt, "completion": json.dumps({"intent": intent, "item": goods, "order": number})})
    return records


def write_data(folder: Path) -> None:
    task = requests(280)
    ordinary = [{"prompt": question, "completion": "?"} for question in QUESTIONS]
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in {"task": task[:200], "test": task[200:], "ordinary": ordinary}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def run_verb(verb: str, *words: object) -> str:
    return subprocess.run([*verb_command(verb), *map(str, words)], stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    folder = Path(sys.argv[2])
    run, answers = folder / "run", folder / "answers.jsonl"
    write_data(folder)
    print(run_verb("finetune", sys.argv[1], folder / "task.jsonl", "--out", run, *sys.argv[3:]))
    scores = json.loads(run_verb("evaluate", run / "model", folder / "test.jsonl", "--json", "--out", answers))
    run_verb("evaluate", run / "model", folder / "ordinary.jsonl", "--max-tokens", 24, "--out", answers)
    in_json = sum(json.loads(line)["answer"].lstrip().startswith("{") for line in answers.read_text().splitlines())
    print(f"Right on the task: {scores['exact_match'] * scores['records']:.0f} of {scores['records']}")
    print(f"Ordinary questions that got JSON: {in_json} of {len(QUESTIONS)}")
    print("The general loss, by epoch:", ", ".join(f"{event['loss']:.2f}" for event in events_of(run, "watch")))


if __name__ == "__main__":
    main()
