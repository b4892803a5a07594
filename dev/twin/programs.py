"""Starts train_gpt or the twin, and collects what the run measured.

TRAIN_GPT names the executable and LAUNCH the launcher with its flags, as for scripts/launch.sh.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from failure import Failure
from recipe import Recipe

HERE = Path(__file__).resolve().parent
SCRIPTS = HERE.parents[1] / "scripts"
# With --val-every 0 train_gpt would train on the text's last tenth too, which the twin leaves out.
ONLY_TRAIN = ["--no-shuffle", "--val-every", "1000000000", "--val-batches", "1", "--generate", "0", "-n", "0"]


@dataclass(frozen=True)
class Run:
    steps: list[dict[str, Any]]  # The step events of metrics.jsonl.
    resident_bytes: int  # The peak of its largest process.
    device: str
    seconds: float = 0  # Of the whole command.


def reason_in(output: str) -> str:
    """The line that says most about a failure: the launcher's and PyTorch's last words are seldom the cause."""
    lines = [line.strip() for line in output.splitlines() if any(c.isalpha() for c in line)]
    for sign in ("out of memory", "train_gpt: ", "Error: ", "twin.py: ", "sft.py: ", "launch: "):
        for line in reversed(lines):
            if sign in line:
                return line
    return lines[-1] if lines else "it failed without a message"


def run(command: list[str], out: Path) -> Run:
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": output}
        start = time.perf_counter()
        with subprocess.Popen([*command, "--out", str(out)], **streams) as process:
            # The kernel reports the largest peak among a process and its descendants, not their sum: a rank's, since
            # launchers are small. This process counts too, up to the exec, so callers that measure must stay small.
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
        seconds = time.perf_counter() - start
        if process.returncode != 0:
            output.seek(0)
            raise Failure(reason_in(output.read()))
    events = [json.loads(line) for line in (out / "metrics.jsonl").read_text(errors="replace").splitlines()]
    unit = 1 if sys.platform == "darwin" else 1024
    steps = [event for event in events if event["event"] == "step"]
    return Run(steps, usage.ru_maxrss * unit, events[0]["device"], seconds)


def from_launch_sh(function: str) -> list[str]:
    """The command that calls one of that script's functions."""
    return ["bash", "-c", 'source "$1" && "${@:2}"', "launch", str(SCRIPTS / "launch.sh"), function]


def run_train_gpt(recipe: Recipe, ranks: int, flags: list[str], out: Path, program: str = "") -> Run:
    """`program` takes the place of TRAIN_GPT."""
    launch = [*(["env", f"TRAIN_GPT={program}"] if program else []), *from_launch_sh("launch")]
    return run([*launch, str(ranks), *recipe.flags(), *ONLY_TRAIN, *flags], out)


def run_twin(recipe: Recipe, mode: str, ranks: int, flags: list[str], out: Path) -> Run:
    twin = [sys.executable, str(HERE / "twin.py"), "--mode", mode, "--ranks", str(1 if mode == "single" else ranks)]
    return run([*twin, *recipe.flags(), *flags], out)
