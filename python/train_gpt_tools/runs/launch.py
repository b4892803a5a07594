"""How to start train_gpt on this machine, and how to ask it for a plan. It needs only the standard library.

TRAIN_GPT  the executable (default: the checkout's, or else the one on the PATH)
LAUNCH     the launcher and its flags (default: what `make` found, or else mpirun)
RANKS      the number of ranks (default: one for each visible GPU, or 1)
"""

import ctypes
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import IO, Any

from train_gpt_tools.command import CHECKOUT, BadInput, verb_command

Plan = dict[str, Any]  # What train_gpt --plan --json prints.
Output = IO[Any] | int | None  # As subprocess takes it. None is our own stream.
STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
LONGEST_START_SECONDS = 10
PR_SET_PDEATHSIG = 1  # From Linux's headers.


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


def _when_we_die(number: int) -> Callable[[], object]:
    """Returns what a new child calls so that it gets this signal if we are killed outright. Only Linux offers that."""
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
    return lambda: prctl(PR_SET_PDEATHSIG, int(number))


def _lock_time(words: list[str]) -> int | None:
    """train_gpt writes to its folder's lock as soon as all of its ranks are running."""
    with suppress(OSError, IndexError):
        return Path([after for word, after in pairwise(words) if word == "--out"][-1], ".lock").stat().st_mtime_ns
    return None


def run_job(
    ranks: int,
    flags: Sequence[object],
    stdout: Output = None,
    stderr: Output = None,
    watch: Callable[[], None] | None = None,
) -> tuple[int, bool]:
    """Runs train_gpt to its end. Returns its exit status, and whether we were asked to stop it.

    SIGUSR1 is the one signal that every launcher hands to the ranks, which then save. But it would kill a process that
    is still starting, and leave the others waiting for it. So until the ranks run, a stop kills the whole job, which
    has nothing to lose yet. So does a second Ctrl-C. `watch` is called every second.
    """
    words = command_line(ranks, flags)
    stops: list[int] = []
    heeded = [number for number in STOPS if signal.getsignal(number) != signal.SIG_IGN]  # nohup ignores SIGHUP.
    earlier = {number: signal.signal(number, lambda came, _: stops.append(came)) for number in heeded}
    try:
        sys.stdout.flush()
        old_lock, began, is_told, tick = _lock_time(words), time.monotonic(), False, 0
        # In a session of its own, the launcher does not see the terminal's Ctrl-C, on which Open MPI kills the ranks.
        job = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=_when_we_die(signal.SIGUSR1),
        )
        while job.poll() is None:
            tick += 1
            if stops and not is_told:
                if _lock_time(words) == old_lock and time.monotonic() - began < LONGEST_START_SECONDS:
                    os.killpg(job.pid, signal.SIGKILL)
                    job.wait()
                    return 0, True
                job.send_signal(signal.SIGUSR1)
                is_told = True
            if signal.SIGINT in stops[1:]:
                job.kill()
            if watch and tick % 10 == 0:
                watch()
            with suppress(subprocess.TimeoutExpired):
                job.wait(0.1)
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
    return (128 - job.returncode if job.returncode < 0 else job.returncode), bool(stops)


def train(ranks: int, flags: Sequence[object], stdout: Output = None, stderr: Output = None) -> int:
    """The same for a verb that has nothing to add after a stop."""
    status, is_stopped = run_job(ranks, flags, stdout, stderr)
    if is_stopped:
        raise KeyboardInterrupt
    return status


def run_verb(verb: str, words: Sequence[object]) -> str:
    """Returns what the verb prints. A process of its own gives its libraries' memory back before training begins."""
    with subprocess.Popen(
        [*verb_command(verb), *map(str, words)],
        stdout=subprocess.PIPE,
        close_fds=False,  # The data may be a pipe that our shell has opened.
        preexec_fn=_when_we_die(signal.SIGTERM),
        text=True,
        errors="replace",
    ) as child:
        try:
            output = child.communicate()[0]
        except KeyboardInterrupt:
            child.terminate()
            child.wait()
            raise
    if child.returncode != 0:
        sys.exit(child.returncode if child.returncode > 0 else 128 - child.returncode)
    return output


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


def plan_in_words(flags: Sequence[object], ranks: int) -> str:
    words = command_line(1, [*flags, "--plan", "--ranks", ranks])
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise Refused(last_words(done.stderr, done.returncode), damaged=False)
    return done.stdout


@cache
def roles() -> dict[str, str]:
    """Each setting's role: shape, training, output or launch."""
    return dict(plan(["--device", "cpu"])["roles"])


def last_words(errors: str, status: int) -> str:
    """The line to quote when train_gpt has failed: its own, in preference to those that a launcher adds."""
    lines = [line for line in errors.splitlines() if line.strip()] or [f"train_gpt ended with status {status}."]
    return next((line for line in lines if line.startswith("train_gpt: ")), lines[-1]).removeprefix("train_gpt: ")
