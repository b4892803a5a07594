"""How to start train_gpt on this machine, and how to ask it for a plan. It needs only the standard library.

TRAIN_GPT  the executable (default: the checkout's, or else the one on the PATH)
LAUNCH     the launcher and its flags (default: what `make` found, or else mpirun)
RANKS      the number of ranks (default: one for each visible GPU, or 1)
"""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import IO, Any

from train_gpt_tools.command import CHECKOUT, BadInput

Plan = dict[str, Any]  # What train_gpt --plan --json prints.
Output = IO[Any] | int | None  # As subprocess takes it. None is our own stream.


class Refused(BadInput):
    """train_gpt would not make a plan."""

    def __init__(self, message: str, damaged: bool) -> None:
        super().__init__(message)
        self.damaged = damaged  # The checkpoint that --resume-from names is not as it was saved.


def executable() -> str:
    if named := os.environ.get("TRAIN_GPT"):
        if found := shutil.which(named):
            return found
        raise BadInput(f"{named} was not found. Run make first, or correct TRAIN_GPT.")
    if found := (CHECKOUT and shutil.which(str(CHECKOUT / "train_gpt"))) or shutil.which("train_gpt"):
        return found
    if CHECKOUT:
        raise BadInput("train_gpt was not found. Run make first.")
    raise BadInput("train_gpt was not found. Put it on the PATH, as `make install` does, or name it in TRAIN_GPT.")


def launcher() -> list[str]:
    words = os.environ.get("LAUNCH", "")
    if not words and CHECKOUT and (config := CHECKOUT / "build" / "config.mk").is_file():
        words = " ".join(re.findall(r"(?m)^LAUNCH := (.*)", config.read_text()))
    program, *flags = shlex.split(words) or ["mpirun"]
    if not shutil.which(program):
        raise BadInput(f"{program} was not found. Set LAUNCH to the launcher of the MPI that train_gpt was built with.")
    return [program, *flags]


def visible_gpus() -> int:
    if not shutil.which("nvidia-smi"):
        return 0
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    installed = sum(line.startswith("GPU") for line in listing.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if not installed or chosen is None:
        return installed
    return sum(bool(name) and not name.startswith("-") for name in chosen.split(","))


def ranks(default: int | None = None) -> int:
    """RANKS, or else the default, or else one for each visible GPU."""
    named = os.environ.get("RANKS")
    if not named:
        return default or visible_gpus() or 1
    if not re.fullmatch(r"[1-9][0-9]{0,8}", named):
        raise BadInput(f"RANKS={named} is not a number of ranks.")
    return int(named)


def command_line(ranks: int, flags: Sequence[object]) -> list[str]:
    return [*launcher(), "-np", str(ranks), executable(), *map(str, flags)]


def _put_off_interruptions() -> Callable[[], None]:
    """Returns a function that allows them again, and raises KeyboardInterrupt if one has come in the meantime."""
    numbers = [number for number in signal.Signals if signal.getsignal(number) is signal.default_int_handler]
    arrived: list[int] = []
    for number in numbers:
        signal.signal(number, lambda came, _: arrived.append(came))

    def allow() -> None:
        for number in numbers:
            signal.signal(number, signal.default_int_handler)
        if arrived:
            raise KeyboardInterrupt

    return allow


def train(ranks: int, flags: Sequence[object], stdout: Output = None, stderr: Output = None) -> int:
    """Runs train_gpt to its end, and returns its exit status. If we are stopped, it is stopped first."""
    words = command_line(ranks, flags)
    allow_interruptions = _put_off_interruptions()  # One inside Popen would leave the new process running.
    try:
        # A launcher would otherwise swallow the standard input of the script that called us.
        run = subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr)
    except BaseException:
        allow_interruptions()
        raise
    with run:
        try:
            allow_interruptions()
            status = run.wait()
        except KeyboardInterrupt:
            run.send_signal(signal.SIGUSR1)  # This one every launcher passes on, and the ranks then save and stop.
            run.wait()
            raise
    return 128 - status if status < 0 else status


def plan(flags: Sequence[object], ranks: int = 1) -> Plan:
    """Asks what a run with these flags would be. Where train_gpt refuses them, its message becomes ours."""
    words = command_line(1, [*flags, "--plan", "--json", "--ranks", ranks])
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    answer: Plan = {}
    with suppress(ValueError):
        answer = json.loads(done.stdout)
    if done.returncode != 0 or not answer:
        message = answer.get("error") or last_words(done.stderr, done.returncode)
        raise Refused(message, answer.get("damaged", False))
    return answer


@cache
def roles() -> dict[str, str]:
    """Each setting's role: shape, training, output or launch."""
    return dict(plan(["--device", "cpu"])["roles"])


def last_words(errors: str, status: int) -> str:
    """The line to quote when train_gpt has failed: its own, in preference to those that a launcher adds."""
    lines = [line for line in errors.splitlines() if line.strip()] or [f"train_gpt ended with status {status}."]
    return next((line for line in lines if line.startswith("train_gpt: ")), lines[-1]).removeprefix("train_gpt: ")
