"""Trains one model on one rank, then in stages 0 to 3 and with classic all-reduce data parallelism on several
ranks, and prints what differs and what each costs. Flags other than --out go to train_gpt.

RANKS sets the number of ranks. The default is one for each GPU if there are several, and else 4.

Exit status: 1 if a run with ordered reduction differs from the baseline, or a run fails; 2 for bad input;
130 after Ctrl-C.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from train_gpt_tools import command
from train_gpt_tools.command import BadInput, printable, shell_words
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.comparison import Trial, print_comparison
from train_gpt_tools.runs.metrics import events_of

CHOSEN_HERE = ("-z", "--stage", "--reduce")
FOR_A_SINGLE_RUN = ("--resume", "--plan", "--version", "--export", "--trace")


def parse_arguments() -> tuple[Path | None, list[str]]:
    """The folder for the runs, and train_gpt's flags."""
    parser = argparse.ArgumentParser(
        usage="%(prog)s [--out FOLDER] [FLAG...]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--out", "-o", metavar="FOLDER", help="where the runs are kept (a new folder under runs/)")

    # argparse would take some of train_gpt's flags and values for its own, so it only writes the help.
    out, flags = None, ["--checkpoint-every", "0"]
    words = iter(sys.argv[1:])
    for word in words:
        name = word.partition("=")[0] if word.startswith("--") else word[:2]
        if name in ("-h", "--help"):
            parser.print_help()
            parser.exit()
        elif name in CHOSEN_HERE:
            raise BadInput(f"leave out {word}: this command tries every stage and reduction.")
        elif name in FOR_A_SINGLE_RUN:
            raise BadInput(f"{word} is for a single run. Give it to train_gpt.")
        elif name in ("-o", "--out"):
            folder = next(words, "") if word == name else word.removeprefix(name).removeprefix("=")
            if not folder:
                raise BadInput(f"{name} needs a folder.")
            out = Path(folder)
        elif word == "--prompt":  # Its value may look like any flag.
            flags += [word, next(words, "")]
        else:
            flags.append(word)
    return out, flags


def make_folder(out: Path | None, verb: str) -> Path:
    """The folder that --out names, or else a new one under runs/."""
    parent = out or Path("runs")
    with suppress(OSError):
        parent.mkdir(parents=True, exist_ok=True)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise BadInput(f"{parent} cannot be written to. Name another folder with --out.")
    return out or parent / Path(tempfile.mkdtemp(prefix=time.strftime(f"{verb}-%Y%m%d-%H%M%S-"), dir=parent)).name


def shortage_of(flags: list[str], ranks: int) -> str:
    """Why a run does not fit in memory, or nothing if it does, or if train_gpt refuses it for another reason."""
    try:
        plan = launch.plan(flags, ranks)
    except launch.Refused:
        return ""
    return "" if plan["fits"] else str(plan["problem"])


def train(trial: Trial, flags: list[str], is_first: bool) -> None:
    """Runs the trial, and records in it how that went. `is_first` says that no run has finished yet."""
    print(trial, file=sys.stderr, flush=True)
    flags = ["--stage", str(trial.stage), "--reduce", trial.reduce, *flags]
    log = trial.folder.with_suffix(".log")
    with log.open("w") as output, tempfile.TemporaryFile("w+", errors="replace") as error_file:
        status = launch.train(trial.ranks, [*flags, "--out", trial.folder], output, error_file)
        error_file.seek(0)
        errors = error_file.read()
        output.write(errors)

    if status == 0:
        trial.events = events_of(trial.folder)
        if not trial.is_finished:
            trial.failure = "failed to write its metrics"
        return
    if status == 2:
        trial.shortage = shortage_of(flags, trial.ranks)
    if trial.shortage:
        return
    print(printable(errors), end="", file=sys.stderr)
    if status == 2 and is_first:  # A flag or a file that is wrong for this run is wrong for the others too.
        log.unlink()
        with suppress(OSError):
            log.parent.rmdir()
        sys.exit(2)
    trial.failure = f"failed with status {status}"


def main() -> int:
    named_out, flags = parse_arguments()
    gpus = launch.visible_gpus()
    ranks = launch.ranks(default=gpus if gpus > 1 else 4)
    launch.command_line(ranks, flags)  # This finds a missing executable or launcher before a folder is made.
    out = make_folder(named_out, "compare")

    # The first run that fits is the baseline. On one rank no stage needs less memory than stage 0.
    trials = [
        Trial(out / "baseline", 1, 0, "ordered"),
        *(Trial(out / f"stage{stage}", ranks, stage, "ordered") for stage in range(4)),
        Trial(out / "all-reduce", ranks, 0, "native"),
    ]
    try:
        for trial in trials:
            train(trial, flags, is_first=not any(other.is_finished for other in trials))
    except KeyboardInterrupt:
        # train_gpt answers Ctrl-C by stopping early with status 0, and the table would take that for a difference.
        command.fail("interrupted, so nothing was compared.", 130)
    if all(trial.shortage for trial in trials):
        raise BadInput(f"no stage fits. {trials[-2].shortage}")

    print(file=sys.stderr)
    agree = print_comparison(trials)
    if finished := [str(trial.folder) for trial in trials if trial.is_finished]:
        plot = shell_words(*finished, "--out", out / "compare.png")
        print(f"\nTo draw them:\n  {command.spelled('plot')} {plot}")
    return 0 if agree else 1
