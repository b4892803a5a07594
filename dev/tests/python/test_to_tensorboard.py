"""scripts/to_tensorboard.py, read back with TensorBoard's own reader."""

import json
import math
import signal
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SCRIPT = "scripts/to_tensorboard.py"
SMALL = ("--layers", 1, "--width", 16, "--context", 8, "--generate", 4)


def scalars(reader, tag):
    reader.Reload()
    return [(point.step, point.value) for point in reader.Scalars(tag)] if tag in reader.Tags()["scalars"] else []


def step_lines(*losses):
    events = [{"event": "step", "step": step, "loss": loss, "seconds": 2.0} for step, loss in enumerate(losses, 1)]
    return "".join(json.dumps(event) + "\n" for event in events)


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    from train_gpt_tools.runs.to_tensorboard import Mirror

    mirror = Mirror(tmp_path / "metrics.jsonl", tmp_path / "tensorboard")
    yield mirror
    mirror.close()


def test_a_finished_run_is_copied_once_however_often_the_script_runs(commands, tmp_path):
    events = commands.train(*SMALL, "--steps", 5)
    folder = tmp_path / "run1" / "tensorboard"
    commands.output(SCRIPT, "run1")
    (folder / "notes.txt").write_text("mine")
    commands.output(SCRIPT, "run1/metrics.jsonl")
    assert sum(file.stat().st_size > 0 for file in folder.iterdir()) == 2

    reader = EventAccumulator(str(folder))
    wanted = [("step", field, f"train/{field}") for field in ("loss", "grad_norm", "lr", "tokens_per_second")]
    for kind, field, tag in (*wanted, ("val", "loss", "val/loss")):
        assert scalars(reader, tag) == [(event["step"], np.float32(event[field])) for event in events[kind]]
    assert sorted(reader.Tags()["tensors"]) == ["sample", "settings"]


def test_a_save_in_the_background_does_not_move_the_clock(mirror):
    first, second, third = step_lines(3.0, 2.0, 1.0).splitlines(keepends=True)
    save = json.dumps({"event": "checkpoint", "step": 1, "paused_seconds": 0.0, "seconds": 2.0})
    mirror.metrics.write_text(f"{first}{second}{save}\n{third}")
    mirror.update()
    reader = EventAccumulator(str(mirror.folder))
    reader.Reload()
    assert np.diff([point.wall_time for point in reader.Scalars("train/loss")]) == pytest.approx([2, 2])


def test_half_a_line_waits_for_its_end(mirror):
    mirror.update()  # The run has not started.
    text = step_lines(3.0, 2.0, None)
    mirror.metrics.write_text(text[:-20])
    mirror.update()
    reader = EventAccumulator(str(mirror.folder))
    assert scalars(reader, "train/loss") == [(1, 3.0), (2, 2.0)]

    with mirror.metrics.open("a") as file:
        file.write(text[-20:])
    mirror.update()
    *before, (step, loss) = scalars(reader, "train/loss")
    assert (before, step, math.isnan(loss)) == ([(1, 3.0), (2, 2.0)], 3, True)
    assert np.diff([point.wall_time for point in reader.Scalars("train/loss")]) == pytest.approx([2, 2])


@pytest.mark.parametrize("after", [(3.0, 2.5), (3.0, 2.5, 1.5, 0.5)])
def test_steps_that_a_resume_replaced_are_gone(mirror, after):
    mirror.metrics.write_text(step_lines(3.0, 2.0, 1.0))
    mirror.update()
    already_open = EventAccumulator(str(mirror.folder)).Reload()
    mirror.metrics.write_text(step_lines(*after))
    mirror.update()
    for reader in (already_open, EventAccumulator(str(mirror.folder))):
        assert scalars(reader, "train/loss") == list(enumerate(after, 1))


def test_following_starts_before_the_run_and_outlasts_a_resume(commands, tmp_path):
    def steps():
        folder = tmp_path / "live" / "tensorboard"
        return [step for step, _ in scalars(EventAccumulator(str(folder)), "train/loss")] if folder.exists() else []

    with commands.start(SCRIPT, "live", "--follow") as follower:
        try:
            assert "Following" in follower.stdout.readline()
            for last in (2, 4):
                commands.output("train_gpt", *SMALL, "-o", "live", "--resume", "--steps", 4, "--stop-after", last)
                deadline = time.monotonic() + 120
                while len(steps()) < last and time.monotonic() < deadline:
                    time.sleep(0.2)
                assert steps() == list(range(1, last + 1))
        finally:
            follower.send_signal(signal.SIGTERM)
        assert follower.wait() == 0


def test_wandb_is_started_before_the_events_are_written_and_ended_after(commands, tmp_path):
    (tmp_path / "wandb.py").write_text(
        "import contextlib, os\n@contextlib.contextmanager\ndef init(**options):\n"
        "    print(options, os.path.exists('events'))\n    yield\n    print('ended', os.path.exists('events'))\n"
    )
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "metrics.jsonl").write_text(step_lines(1.0))
    commands.environment["PYTHONPATH"] = str(tmp_path)
    first, *_, last = commands.output(SCRIPT, "run", "--out", "events", "--wandb", "demo").splitlines()
    assert (first, last) == ("{'project': 'demo', 'name': 'run', 'sync_tensorboard': True} False", "ended True")


def test_bad_input_gets_one_line(commands, tmp_path):
    assert "missing or has no events" in commands.refusal(SCRIPT, "nowhere")
    assert "for one run" in commands.refusal(SCRIPT, "a", "b", "--out", "events")
    assert not list(tmp_path.iterdir())
