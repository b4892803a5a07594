"""scripts/reproduce.sh, on a short run that is recorded as the published one was, and the renewal of the table."""

import codecs
import hashlib
import sys
from pathlib import Path

import pytest
from conftest import LAUNCH, ROOT, TRAIN_GPT

from train_gpt_tools.runs.metrics import read_events

sys.path.append(str(ROOT / "dev" / "tests" / "bits"))
import reference
import table

REPRODUCE = "scripts/reproduce.sh"
SMALL = "--layers 1 --width 16 --heads 2 --context 16 --device cpu --steps 7 --val-every 3"


@pytest.fixture(scope="module")
def recorded(sample_file, tmp_path_factory):
    text, path = sample_file.read_bytes(), tmp_path_factory.mktemp("recorded") / "reference.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAIN_GPT", str(TRAIN_GPT))
        patch.setenv("LAUNCH", LAUNCH)
        reference.write(path, reference.record(SMALL.split(), text, hashlib.sha256(text).hexdigest(), [1, 4, 7]))
    return path


def changed(recorded, folder, kind, step, **fields):
    events = read_events(recorded)
    next(event for event in events if (event["event"], event.get("step")) == (kind, step)).update(fields)
    reference.write(folder / "changed.jsonl", events)
    return "--reference", "changed.jsonl"


def test_other_ranks_and_a_copy_from_windows_end_where_a_straight_run_does(commands, recorded, sample_file, tmp_path):
    (tmp_path / "windows.txt").write_bytes(codecs.BOM_UTF8 + sample_file.read_bytes().replace(b"\n", b"\r\n"))
    commands.environment["RANKS"] = "3"
    output = commands.output(REPRODUCE, "windows.txt", "--reference", recorded)
    assert "The bits agree" in output.splitlines()[-1]
    assert commands.train(*SMALL.split(), "-i", sample_file)["end"][0]["weights_hash"] in output.splitlines()[-2]


@pytest.mark.parametrize(
    ("kind", "step", "fields"),
    [("step", 3, {"loss": 5.0}), ("step", 2, {"grad_norm": 1.0}), ("end", 4, {"state_hash": "0" * 16})],
)
def test_the_first_step_that_differs_is_named(commands, recorded, sample_file, tmp_path, kind, step, fields):
    flags = changed(recorded, tmp_path, kind, step, **fields)
    output, _ = commands.finish(REPRODUCE, sample_file, *flags, "--out", "run", status=1)
    assert f"The bits DIFFER: first at step {step}," in output
    assert commands.events("run")["step"][-1]["step"] == 4


def test_another_arithmetic_is_no_verdict(commands, recorded, sample_file, tmp_path):
    other = "Neoverse, 128-bit vectors, CPU arithmetic 1000, train_gpt 9.9.9 0, ordered reduction"
    flags = changed(recorded, tmp_path, "start", None, computed_on=other)
    assert f'Cannot tell: the published run is from "{other}"' in commands.refusal(REPRODUCE, sample_file, *flags)


def test_bad_input_gets_one_line(commands, recorded, sample_file):
    assert "is not the text that the published run read" in commands.refusal(REPRODUCE, sample_file)
    assert "missing.txt: No such file" in commands.refusal(REPRODUCE, "missing.txt")
    assert "is not a published run" in commands.refusal(REPRODUCE, "--reference", sample_file)
    commands.output("train_gpt", *SMALL.split(), "--out", "taken")
    assert "taken" in commands.refusal(REPRODUCE, sample_file, "--reference", recorded, "--out", "taken")


class FakeBuild:
    program = TRAIN_GPT

    def __init__(self, fp32, bf16, fuses):
        self.versions, self.fuses = {"fp32": f"CPU arithmetic {fp32}", "bf16": f"CPU arithmetic {bf16}"}, fuses

    def hashes(self, run, turn):
        return [("a" if self.fuses else "b") * 16] * (1 if run.page else 2)


def test_hashes_move_only_with_the_version(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(table, "TABLE", Path("table.txt"))
    monkeypatch.setattr(reference, "renew", lambda *_: None)
    versions = "fp32: CPU arithmetic {}\nbf16: CPU arithmetic 3\n"
    before = versions.format(2) + f"GPT2 --new row\n{'c' * 16}  page.md: --steps 1\n"
    Path("table.txt").write_text(before)
    Path("page.md").write_text(f"It ends on {'c' * 16}.")
    later, unraised = "needs a later version", "Raise the version"
    for fp32, bf16, message in ((1, 3, later), (3, 4, later), (4, 4, later), (2, 3, unraised), (2, 4, unraised)):
        with pytest.raises(table.BadInput, match=message):
            table.renew(FakeBuild(fp32, bf16, True), FakeBuild(fp32, bf16, False), None)
        assert Path("table.txt").read_text() == before

    table.renew(FakeBuild(4, 3, True), FakeBuild(4, 3, False), None)
    a, b = "a" * 16, "b" * 16
    after = versions.format(4) + f"{a}  {a}  {b}  {b}  GPT2 --new row\n{a}  page.md: --steps 1\n"
    assert (Path("table.txt").read_text(), Path("page.md").read_text()) == (after, f"It ends on {a}.")
