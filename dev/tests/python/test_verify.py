"""scripts/verify.sh, on runs that are sound, damaged, changed, or from another machine."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
import xxhash

from train_gpt_tools.runs import launch

VERIFY = "scripts/verify.sh"
SMALL = ("--layers", 2, "--width", 32, "--heads", 2, "--context", 16, "-b", 2, "-i", "text.txt", "-g", 0, "-v", 0)


@pytest.fixture
def run(commands, tmp_path, sample_file):
    """A run of 9 steps that has stopped after 6, with checkpoints at 3 and 6."""
    shutil.copy(sample_file, tmp_path / "text.txt")
    commands.output(
        "train_gpt", *SMALL, "-o", "my run", "-x", 9, "-n", 3, "--pause-to-save", "--stop-after", 6, ranks=2
    )
    commands.environment["RANKS"] = "1"
    return tmp_path / "my run"


def test_one_rank_replays_a_run_with_replicas(commands, tmp_path, sample_file):
    shutil.copy(sample_file, tmp_path / "text.txt")
    flags = ("-o", "run", "-x", 4, "-n", 2, "--pause-to-save", "--replicas", 2, "--shard-ranks", 2)
    commands.output("train_gpt", *SMALL, *flags, ranks=4)
    commands.environment["RANKS"] = "1"
    assert "The bits agree" in verdict(commands, tmp_path / "run", 0)


def checkpoint(run, step):
    return run / "checkpoints" / f"step_{step:08}"


def verdict(commands, run, status, *flags):
    output, errors = commands.finish(VERIFY, run, *flags, status=status)
    (line,) = errors.splitlines() if status == 2 else output.splitlines()[-1:]
    return line


def rewrite_manifest(folder, **changes):
    """With checksums that fit its files, as if it had been saved so. None removes a key."""
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    manifest = {key: value for key, value in manifest.items() if value is not None and key != "checksum"}
    for file in manifest["files"]:
        file["checksum"] = xxhash.xxh3_64_hexdigest((folder / file["name"]).read_bytes())
    text = json.dumps(manifest, sort_keys=True, separators=(",", ":"), ensure_ascii=False)
    (folder / "manifest.json").write_text(json.dumps(manifest | {"checksum": xxhash.xxh3_64_hexdigest(text.encode())}))


def flip_bit(folder, kind, bit=0):
    """In the first value of one of the shard's tensors."""
    path = folder / "rank_00001.safetensors"
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    entry = next(
        entry for name, entry in json.loads(data[8:start]).items() if name.endswith(f"mlp.c_proj.weight.{kind}")
    )
    data[start + entry["data_offsets"][0] + bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)


def test_a_sound_run_agrees_on_other_ranks_and_is_left_untouched(commands, run, tmp_path):
    def snapshot():
        return {
            path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [run, *run.rglob("*")]
        }

    before = snapshot()
    (tmp_path / "scratch").mkdir()
    commands.environment |= {"RANKS": "3", "TMPDIR": str(tmp_path / "scratch")}
    output = commands.output(VERIFY, run)
    assert "steps 4 to 6 on 3 ranks" in output
    assert commands.events(run)["end"][0]["state_hash"] in output.splitlines()[-1]
    assert snapshot() == before
    assert not list((tmp_path / "scratch").glob("verify-*"))


@pytest.mark.parametrize("kind", ["master", "variance"])
def test_one_bit_that_went_wrong_before_the_save_is_found(commands, run, kind):
    flip_bit(checkpoint(run, 6), kind)
    rewrite_manifest(checkpoint(run, 6))
    assert "DIFFER: at step 6, the checkpoint has the hash" in verdict(commands, run, 1)


def test_the_first_step_that_differs_is_named(commands, run):
    flip_bit(checkpoint(run, 3), "master", bit=22)
    rewrite_manifest(checkpoint(run, 3))
    assert "first differs at step 4" in verdict(commands, run, 1)


@pytest.mark.parametrize(
    ("step", "damage"),
    [
        (3, lambda folder: flip_bit(folder, "mean")),
        (6, lambda folder: flip_bit(folder, "mean")),
        (6, lambda folder: os.truncate(folder / "rank_00001.safetensors", 100)),
        (6, lambda folder: (folder / "rank_00001.safetensors").unlink()),
        (6, lambda folder: os.truncate(folder / "manifest.json", 100)),
    ],
)
def test_a_damaged_checkpoint_differs_and_stays_where_it_is(commands, run, step, damage):
    damage(checkpoint(run, step))
    line = verdict(commands, run, 1)
    assert "damaged" in line
    assert checkpoint(run, step).name in line
    assert checkpoint(run, step).is_dir()


@pytest.mark.parametrize(
    ("flags", "reason"), [(("--lr", 0.001), "--lr from 0.003 to 0.001"), (("-x", 12, "-n", 12), "--steps from 9 to 12")]
)
def test_a_setting_that_changed_between_the_two_is_named(commands, run, flags, reason):
    commands.output("train_gpt", "-o", run, "--resume", *flags)
    assert reason in verdict(commands, run, 1)


def test_changed_data_is_named(commands, run, tmp_path):
    text = (tmp_path / "text.txt").read_text()
    (tmp_path / "text.txt").write_text(text.upper())
    assert "data here is not the data that the run read" in verdict(commands, run, 1)
    (tmp_path / "text.txt").write_text(text)
    (tmp_path / "other.txt").write_text(text.upper())
    commands.output("train_gpt", "-o", run, "--resume", "-i", "other.txt")
    assert "the run changed the training data" in verdict(commands, run, 1)


def test_data_that_moved_can_be_named_or_is_found(commands, run, tmp_path):
    (tmp_path / "text.txt").rename(tmp_path / "moved.txt")
    assert "text.txt" in verdict(commands, run, 2)
    assert "agree" in verdict(commands, run, 0, "--train-data", "moved.txt")
    commands.output("train_gpt", "-o", run, "--resume", "-i", "moved.txt", "--keep", 3, "--stage", 1)
    assert "agree: at step 9" in verdict(commands, run, 0)


@pytest.mark.parametrize(("computed_on", "reason"), [("another card", '"another card"'), (None, "does not say")])
def test_another_machine_cannot_tell_unless_the_bits_agree(commands, run, computed_on, reason):
    rewrite_manifest(checkpoint(run, 6), computed_on=computed_on)
    assert "agree" in verdict(commands, run, 0)
    flip_bit(checkpoint(run, 6), "master")
    rewrite_manifest(checkpoint(run, 6))
    assert reason in verdict(commands, run, 2)


@pytest.mark.parametrize(
    ("was", "becomes", "status"),
    [
        (r"^.*-bit vectors(, CPU.*, train_gpt )[^,]*", r"Neoverse, N1, 128-bit vectors\g<1>9.9.9 0123456789abcdef", 1),
        (r"arithmetic \d+", "arithmetic 1000", 2),
        (r"arithmetic \d+", r"\g<0> unfused", 2),
        (r", CPU arithmetic [^,]*", "", 2),
        ("ordered", "native", 2),
    ],
)
def test_another_cpu_is_judged_strictly_if_it_has_the_same_arithmetic(commands, run, was, becomes, status):
    computed_on, changes = re.subn(was, becomes, commands.events(run)["start"][0]["computed_on"])
    assert changes == 1
    flip_bit(checkpoint(run, 6), "master")
    for step in (3, 6):
        rewrite_manifest(checkpoint(run, step), computed_on=computed_on)
    assert ("DIFFER: at step 6" if status == 1 else computed_on) in verdict(commands, run, status)


def test_native_sums_cannot_tell(commands, run):
    commands.output("train_gpt", "-o", run, "--resume", "--reduce", "native", ranks=3)
    assert "--reduce native" in verdict(commands, run, 2)


def test_what_cannot_be_replayed_gets_one_line(commands, run):
    assert "name the folder of a run" in commands.refusal(VERIFY)
    assert "is not a folder" in commands.refusal(VERIFY, "missing")
    assert "each rank needs" in commands.refusal(VERIFY, run, "--memory-limit", "1kB")
    commands.environment["TRAIN_GPT"] = "./missing"
    assert "Run make first" in commands.refusal(VERIFY, run)
    shutil.rmtree(checkpoint(run, 3))
    assert "needs two checkpoints" in commands.refusal(VERIFY, run)
    commands.environment["RANKS"] = "two"
    assert "RANKS=two" in commands.refusal(VERIFY, run)


def test_an_interruption_is_no_verdict_and_ends_the_replay(commands, run, tmp_path):
    # The launcher says through a pipe that it has started, and holds that pipe open for as long as it lives.
    os.mkfifo(tmp_path / "pipe")
    outlive = f"{sys.executable} -c 'import time; time.sleep(30); print(\"it was not stopped\")'"
    (tmp_path / "launcher").write_text(f"exec > pipe\necho started\nexec {outlive}\n")
    commands.environment["LAUNCH"] = "sh launcher"
    with commands.start(VERIFY, run) as process, (tmp_path / "pipe").open() as pipe:
        pipe.readline()
        process.send_signal(signal.SIGTERM)
        assert (process.communicate()[1], process.returncode) == ("verify.sh: interrupted.\n", 130)
        assert pipe.read() == ""


def test_a_run_that_diverged_can_be_verified(commands, run):
    commands.finish("train_gpt", "-o", run, "--resume", "--lr", 50, "-x", 12, "--keep", 0, status=1)
    assert "agree: at step 12" in verdict(commands, run, 0)


def test_a_replay_keeps_the_split_and_finds_data_of_any_name(commands, tmp_path, sample_file):
    shutil.copy(sample_file, tmp_path / "text.txt")
    commands.output("train_gpt", *SMALL, "-v", 5, "-o", "run", "-x", 6, "--keep-every", 3, "--stop-after", 3)
    odd = (tmp_path / "text.txt").rename(tmp_path / os.fsdecode(b"caf\xe9.txt"))
    commands.output("train_gpt", "-o", "run", "--resume", "-i", odd)
    commands.environment["RANKS"] = "1"
    assert "agree: at step 6" in verdict(commands, tmp_path / "run", 0)


def test_an_interruption_while_the_launcher_starts_ends_it_too(monkeypatch):
    start, started = subprocess.Popen, []

    def interrupted(*words, **options):
        started.append(start(*words, **options))
        signal.raise_signal(signal.SIGINT)
        return started[0]

    monkeypatch.setattr(launch, "command_line", lambda *_: ["sleep", "5"])
    monkeypatch.setattr(subprocess, "Popen", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            launch.train(1, [])
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert started[0].poll() == -signal.SIGKILL
