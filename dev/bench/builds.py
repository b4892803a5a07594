#!/usr/bin/env python3
"""Says what a training step on the CPU costs with one executable, as a ratio to another's. It takes about two minutes.

The two take turns, on one thread. A step's cost is the processor time of a short run, less that of a run of no steps.
"""

import argparse
import resource
import statistics
import subprocess
import tempfile
from pathlib import Path

CASES = (
    "--model tiny --steps 4",
    "--model tiny --precision bf16 --steps 4",
    "--model llama:tiny --steps 4",
    "--model llama:tiny --precision bf16-lean --steps 4",
    "--model d12 --layers 1 --vocab 2048 --seq-len 256 --batch-tokens 2048 --steps 1",
)
ONLY_TRAIN = "--device cpu --threads 1 --val-every 0 --generate 0 --checkpoint-every 0"


def processor_seconds(program: Path, flags: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    with tempfile.TemporaryDirectory() as out:
        words = [str(program.resolve()), *flags, *ONLY_TRAIN.split(), "--out", out]
        subprocess.run(words, stdout=subprocess.DEVNULL, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def seconds_in_steps(program: Path, flags: list[str]) -> float:
    return processor_seconds(program, flags) - processor_seconds(program, [*flags[:-1], "0"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path)
    parser.add_argument("new", type=Path)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    print("new / old: the median, and the range")
    for case in CASES:
        ratios = []
        for _ in range(arguments.turns):
            old, new = (seconds_in_steps(program, case.split()) for program in (arguments.old, arguments.new))
            ratios.append(new / old)
        print(f"{statistics.median(ratios):.3f}  {min(ratios):.3f} to {max(ratios):.3f}  {case}", flush=True)


if __name__ == "__main__":
    main()
