"""Fine-tunes in fp32 and in bf16 with three seeds, for the table of held-out losses in docs/models.md.

usage: PYTHONPATH=python python3 dev/compare_precisions.py MODEL FOLDER

FOLDER gets the data and the runs. The files are the README's example and the larger one of dev/sweep_rate.py.
"""

import sys
from pathlib import Path

from sweep_rate import ROOT, run_verb, write_data

from train_gpt_tools.runs.metrics import events_of

SEEDS = (42, 43, 44)


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    folder = Path(sys.argv[2])
    base = folder / "base"
    run_verb("convert", sys.argv[1], base, "--force")
    write_data(folder)
    files: dict[str, list[object]] = {
        "example": [ROOT / "data" / "chat_example.jsonl"],
        "larger": [folder / "larger.jsonl", "--val-data", folder / "larger_val.jsonl"],
    }
    for name, data in files.items():
        for seed in SEEDS:
            for precision in ("fp32", "bf16"):
                out = folder / f"{name}-{seed}-{precision}"
                flags = ["--device", "cpu", "--precision", precision, "--seed", seed, "--checkpoint-every", 0]
                run_verb("finetune", base, *data, *flags, "--out", out)
                losses = ", ".join(f"{event['loss']:.5f}" for event in events_of(out, "val"))
                print(f"{name}, seed {seed}, {precision}: held-out loss by epoch {losses}", flush=True)


if __name__ == "__main__":
    main()
