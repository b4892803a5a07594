"""Repeats the published run on TinyShakespeare, on the CPU, and names the first step whose bits differ, if any.
It takes 3 to 4 minutes on two cores, and stops at the first difference.

RANKS sets the number of ranks, which may be any. The default is 1, with a thread for each core.

Exit status: 0 the bits agree; 1 they differ; 2 it cannot tell, as when this build has another arithmetic.
"""

# The published run is a metrics.jsonl with fewer fields, whose first event also has the flags and the text's checksum.
# train_gpt hashes its weights when it ends, so the run stops and resumes at each step that has a published hash.

import argparse
import codecs
import hashlib
import http.client
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from pathlib import Path

from train_gpt_tools.command import BadInput, gist
from train_gpt_tools.data.presets import PRESETS
from train_gpt_tools.runs import launch
from train_gpt_tools.runs.compare import make_folder
from train_gpt_tools.runs.metrics import Event, events_of, first_parting, printable, read_events
from train_gpt_tools.runs.verify import AGREE, CANNOT_TELL, DIFFER, Verdict, arithmetic_of, steps_of

PUBLISHED = Path(__file__).with_name("reference_run.jsonl")


def read_text(path: Path | None, sha256: str) -> bytes:
    """The run's text, from a file or else from its publisher."""
    source = path or str(PRESETS["tinyshakespeare"].url)
    if isinstance(source, Path):
        text = source.read_bytes()
    else:
        try:
            with urllib.request.urlopen(source, timeout=60) as response:
                text = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise BadInput(f"{source} could not be fetched: {gist(error)}. Name a local copy of it as TEXT.") from None
    text = text.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")  # As a copy from Windows may have them.
    if hashlib.sha256(text).hexdigest() != sha256:
        raise BadInput(f"{source} is not the text that the published run read, whose SHA-256 is {sha256}.")
    return text


def train_in_legs(flags: list[str], text: bytes, stops: list[int], out: Path) -> Iterator[list[Event]]:
    """Yields all of the run's metrics after each stop. The last event has the hashes at that step."""
    with tempfile.TemporaryDirectory() as scratch:
        data, error_file = Path(scratch) / "text.txt", Path(scratch) / "errors"
        data.write_bytes(text)
        for stop in stops:
            leg = [*flags, "--train-data", data, "--out", out, "--stop-after", stop]
            with error_file.open("w") as errors:
                resume = [] if stop == stops[0] else ["--resume"]
                status = launch.train(launch.ranks(default=1), [*leg, *resume], subprocess.DEVNULL, errors)
            events = events_of(out)
            # A run that has diverged exits with 1, but it reports its end like any other.
            if status > 1 or not events or events[-1]["event"] != "end":
                raise BadInput(launch.last_words(error_file.read_text(errors="replace"), status))
            yield events


def compare(published: list[Event], expected: Event, events: list[Event]) -> None:
    """`expected` is the published end of the leg that has just been trained."""
    there, here = published[0]["computed_on"], events[0]["computed_on"]
    if arithmetic_of(there) != arithmetic_of(here):
        raise Verdict(CANNOT_TELL, f'the published run is from "{there}", and this is "{here}".')
    theirs, ours, end = steps_of(published), steps_of(events), events[-1]
    if step := first_parting(ours, theirs):
        numbers = [f"{steps[step]['loss']} and {steps[step]['grad_norm']}" for steps in (ours, theirs)]
        raise Verdict(DIFFER, f"first at step {step}, whose loss and norm are {numbers[0]}, and not {numbers[1]}.")
    if end["step"] != expected["step"]:
        raise Verdict(CANNOT_TELL, f"the run was stopped at step {end['step']}.")
    for name in ("weights_hash", "state_hash"):
        if end[name] != expected[name]:
            found = f"{name} is {end[name]}, and not {expected[name]}"
            raise Verdict(DIFFER, f"first at step {end['step']}, whose {found}. Every loss and norm so far agrees.")


def reproduce(reference: Path, text_file: Path | None, named_out: Path | None) -> Verdict:
    published = read_events(reference)
    ends = [event for event in published if event["event"] == "end"]
    if not ends or not {"flags", "text_sha256", "computed_on"} <= published[0].keys():
        raise BadInput(f"{reference} is not a published run, such as {PUBLISHED}.")
    launch.command_line(launch.ranks(default=1), [])  # This finds a missing executable before any download.
    text = read_text(text_file, published[0]["text_sha256"])
    out = make_folder(named_out, "reproduce")

    print(printable(f"Repeating {ends[-1]['step']} steps in {out}."), flush=True)
    legs = train_in_legs(published[0]["flags"], text, [end["step"] for end in ends], out)
    for events, expected in zip(legs, ends, strict=True):
        compare(published, expected, events)
        loss = steps_of(events)[expected["step"]]["loss"]
        print(f"step {expected['step']}  loss {loss:.4f}  weights hash {expected['weights_hash']}  agrees", flush=True)
    return Verdict(AGREE, f"every loss, norm and hash up to step {ends[-1]['step']} is the published one.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", nargs="?", type=Path, metavar="TEXT", help="a copy of the text (it is downloaded)")
    parser.add_argument(
        "--out", "-o", type=Path, metavar="FOLDER", help="where the run is kept (a new one under runs/)"
    )
    parser.add_argument("--reference", type=Path, default=PUBLISHED, metavar="FILE", help="another release's run")
    arguments = parser.parse_args()
    try:
        verdict = reproduce(arguments.reference, arguments.text, arguments.out)
    except Verdict as early:
        verdict = early
    print(verdict, file=sys.stderr if verdict.status == CANNOT_TELL else sys.stdout)
    return verdict.status
