"""scripts/compare.sh. TRAIN_GPT names the executable, and LAUNCH the launcher."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
TRAIN_GPT = str(Path(os.environ.get("TRAIN_GPT", ROOT / "train_gpt")).resolve())
SMALL = shlex.split("--device cpu --layers 8 --width 32 --seq-len 8 --micro-batch 1 --steps 4 --generate 4")
NAMES = ["baseline", "stage0", "stage1", "stage2", "stage3", "all-reduce"]


def compare(folder, *flags, program=TRAIN_GPT, ranks="2"):
    environment = os.environ | {"TRAIN_GPT": str(program), "RANKS": ranks}
    command = [ROOT / "scripts" / "compare.sh", *SMALL, *flags]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)


def rows_of(done):
    """By the run's name, the columns from `first difference` on."""
    rows = [re.split(r" {2,}", line) for line in done.stdout.splitlines()[1:7]]
    assert [row[0] for row in rows] == NAMES, done.stdout + done.stderr
    return {row[0]: row[4:] for row in rows}


def wrap(folder, cases):
    """An executable that is train_gpt, but for the runs that these `case` branches match."""
    wrapper = folder / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nreal={shlex.quote(TRAIN_GPT)}\ncase "$*" in\n{cases}\nesac\nexec "$real" "$@"\n')
    wrapper.chmod(0o755)
    return wrapper


def planned_bytes(stage, ranks):
    flags = [*SMALL, "--plan", "--json", "--stage", str(stage), "--ranks", str(ranks)]
    command = [*shlex.split(os.environ.get("LAUNCH", "mpirun")), "-np", "1", TRAIN_GPT, *flags]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)["bytes_per_rank"]["total"]


def test_ordered_runs_are_identical_and_the_table_shows_their_metrics(tmp_path):
    done = compare(tmp_path, ranks="3")
    assert done.returncode == 0, done.stderr
    rows = rows_of(done)
    assert [rows[name][0] for name in NAMES[:5]] == ["(baseline)"] + ["identical"] * 4

    (folder,) = (tmp_path / "runs").iterdir()
    for name, (_, weights_hash, _, memory, sent, speed) in rows.items():
        events = [json.loads(line) for line in (folder / name / "metrics.jsonl").read_text().splitlines()]
        assert weights_hash == events[-1]["weights_hash"]
        for shown, exact in (
            (memory, events[-1]["bytes_per_rank"]["total"]),
            (sent, events[-1]["wire_bytes_per_step"]),
        ):
            number, unit = shown.split()
            assert float(number) * {"B": 1, "kB": 1e3, "MB": 1e6}[unit] == pytest.approx(exact, rel=0.005)
        seconds = [event["seconds"] for event in events if event["event"] == "step"]
        assert int(speed.replace(",", "")) == pytest.approx(3 * 64 / sum(seconds[1:]), abs=1)


def test_the_printed_plot_command_works_from_a_folder_with_spaces(tmp_path):
    done = compare(tmp_path, "--out", "my runs")
    assert done.returncode == 0, done.stderr
    plotted = subprocess.run(
        [sys.executable, *shlex.split(done.stdout.splitlines()[-1])], cwd=tmp_path, capture_output=True, text=True
    )
    assert plotted.stdout.count("identical") >= 4, plotted.stderr
    assert (tmp_path / "my runs" / "compare.png").exists()


def test_an_ordered_run_that_differs_fails_the_comparison(tmp_path):
    cases = """
        *"--stage 2"*) exec "$real" "$@" --weight-decay 0.2;;
        *"--stage 3"*) exec "$real" "$@" --stop-after 3;;"""
    done = compare(tmp_path, program=wrap(tmp_path, cases))
    rows = rows_of(done)
    assert [rows[name][0] for name in NAMES[1:5]] == ["identical", "identical", "step 2", "step 4"]
    assert done.returncode == 1
    assert "NOT IDENTICAL to baseline, in spite of ordered reduction: stage2 stage3." in done.stdout


def test_a_difference_in_the_last_update_alone_is_seen(tmp_path):
    wrapper = wrap(tmp_path, '*"--stage 1"*) exec "$real" "$@" --weight-decay 0.2;;')
    done = compare(tmp_path, "--stop-after", "1", program=wrapper)
    assert (done.returncode, rows_of(done)["stage1"][0]) == (1, "final weights")


def test_a_run_that_fails_is_shown_and_the_others_go_on(tmp_path):
    done = compare(tmp_path, program=wrap(tmp_path, '*"--stage 1"*) echo lost a rank >&2; exit 1;;'))
    rows = rows_of(done)
    assert (done.returncode, rows["stage1"], rows["stage3"][0]) == (1, ["failed with status 1"], "identical")
    assert "lost a rank" in done.stderr


def test_ctrl_c_is_an_interruption_and_not_a_difference(tmp_path):
    # Like train_gpt under mpirun, this answers Ctrl-C by ending early with status 0.
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "launcher").write_text("trap 'exit 0' INT\necho > pipe\nwhile :; do sleep 0.1; done\n")
    environment = os.environ | {"TRAIN_GPT": TRAIN_GPT, "RANKS": "2", "LAUNCH": "sh launcher"}
    with subprocess.Popen(
        [ROOT / "scripts" / "compare.sh"],
        cwd=tmp_path,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it as ignored.
    ) as process:
        (tmp_path / "pipe").read_text()
        os.killpg(process.pid, signal.SIGINT)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (130, "")
    assert errors.splitlines()[1:] == ["compare.sh: interrupted, so nothing was compared."]


def test_the_lowest_stage_that_fits_is_the_baseline(tmp_path):
    done = compare(tmp_path, "--memory-limit", f"{max(planned_bytes(2, 2), planned_bytes(3, 2)) / 1000 + 1}kB")
    assert done.returncode == 0, done.stderr
    expected = ["does not fit"] * 3 + ["(baseline)", "identical", "does not fit"]
    assert [row[0] for row in rows_of(done).values()] == expected


@pytest.mark.parametrize(
    ("flags", "ranks", "message"),
    [
        ("--stage 2", "2", "leave out --stage"),
        ("--resume", "2", "for a single run"),
        ("--out", "2", "needs a folder"),
        ("", "two", "RANKS=two"),
        ("--train-data missing.txt", "2", "missing.txt"),
        ("--memory-limit 1kB", "2", "no stage fits. each rank needs"),
    ],
)
def test_bad_input_gets_one_error(flags, ranks, message, tmp_path):
    done = compare(tmp_path, *flags.split(), ranks=ranks)
    assert (done.returncode, done.stdout, done.stderr.count(message)) == (2, "", 1), done.stderr
