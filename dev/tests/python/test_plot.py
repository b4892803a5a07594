"""scripts/plot.py and scripts/plot_trace.py. TRAIN_GPT names the executable, and LAUNCH the launcher."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.colors import to_rgb
from matplotlib.image import imread

ROOT = Path(__file__).resolve().parents[3]
TRAIN_GPT = os.environ.get("TRAIN_GPT", str(ROOT / "train_gpt"))
LAUNCH = shlex.split(os.environ.get("LAUNCH", "mpirun"))


def run(script, *words):
    return subprocess.run([sys.executable, ROOT / "scripts" / script, *words], capture_output=True, text=True)


def has_color(picture, color):
    return (abs(imread(picture)[..., :3] - to_rgb(color)).max(axis=2) < 0.01).any()


@pytest.fixture(scope="module")
def real_run(tmp_path_factory):
    """Three traced steps of four rounds each, through two blocks."""
    out = tmp_path_factory.mktemp("run")
    flags = shlex.split("--device cpu --layers 2 --width 32 --seq-len 16 --steps 6 --generate 0")
    command = [*LAUNCH, "-np", "2", TRAIN_GPT, *flags, "--out", out, "--trace", out / "trace.json"]
    subprocess.run(command, check=True, capture_output=True)
    return out


def test_a_run_is_read_as_it_was_written(real_run):
    from train_gpt_tools.runs.curves import read_run

    events = [json.loads(line) for line in (real_run / "metrics.jsonl").read_text().splitlines()]
    found = read_run(real_run)
    assert found.label == "stage 3, 2 ranks"
    assert {"lr", "seq_len", "layers"} <= found.experiment.keys()
    assert not {"out", "stage", "val_every"} & found.experiment.keys()
    assert found.losses == {event["step"]: event["loss"] for event in events if event["event"] == "step"}
    assert sorted(found.val_losses) == [0, 6]
    assert sum(found.memory.values()) == events[-1]["bytes_per_rank"]["total"]


def test_the_steps_of_llmc_are_shifted_and_its_last_value_stands(tmp_path):
    from train_gpt_tools.runs.curves import read_run

    (tmp_path / "main.log").write_text(
        "s:0 tel:11.0000\ns:0 eval:0.2500\ns:0 trl:10.9000 lr:0.000001 norm:15.20\ns:1 trl:9.0000\n"
        "s:1 trl:10.5000 lr:0.000002 norm:14.00\ns:2 tel:10.1000\ns:2 trl:1.0"
    )
    found = read_run(tmp_path)
    assert (found.losses, found.val_losses) == ({1: 10.9, 2: 10.5}, {0: 11.0, 2: 10.1})


def test_runs_that_are_equal_unfinished_diverged_or_from_llmc_share_a_picture(real_run, tmp_path):
    from train_gpt_tools.runs.plot_comparison import COLORS
    from train_gpt_tools.runs.plot_parts import MEMORY_COLORS

    lines = (real_run / "metrics.jsonl").read_text().splitlines()
    (tmp_path / "going.jsonl").write_text("\n".join(lines[:6])[:-70])
    (tmp_path / "diverged.jsonl").write_text('{"event":"step","step":1,"loss":null}\n')
    (tmp_path / "main.log").write_text(f"s:0 tel:5.5000\ns:0 trl:{json.loads(lines[2])['loss'] + 0.25:.4f}\n")
    others = [tmp_path / name for name in ("going.jsonl", "diverged.jsonl", "main.log")]
    done = run("plot.py", real_run, *others, "--out", tmp_path / "new" / "plot.png")
    assert (done.returncode, done.stderr) == (0, "")
    verdicts = [line.split(": ")[1] for line in done.stdout.splitlines()[:3]]
    assert verdicts == ["identical", "not finite", "within 0.25"]
    assert all(has_color(tmp_path / "new" / "plot.png", color) for color in (*COLORS[:2], *MEMORY_COLORS.values()))


ROLES = {"layers": "shape", "keep": "output", "reduce": "launch", "out": "launch"}
ROLES |= dict.fromkeys(("model", "lr", "seed", "train_data", "beta1"), "training")


def write_run(folder, losses, first_step=1, ranks=1, norm=1.0, **settings):
    settings = {
        "model": "tiny",
        "layers": 4,
        "lr": 0.003,
        "seed": 42,
        "reduce": "ordered",
        "out": str(folder),
    } | settings
    events = [{"event": "start", "stage": 3, "ranks": ranks, "settings": settings, "roles": ROLES}]
    for step, loss in enumerate(losses, first_step):
        speed = {"lr": settings["lr"], "tokens_per_second": 100.0 * ranks}
        events.append({"event": "step", "step": step, "loss": loss, "grad_norm": norm, **speed})
    events.append({"event": "val", "step": first_step + len(losses) - 1, "loss": losses[-1]})
    folder.mkdir()
    (folder / "metrics.jsonl").write_text("".join(json.dumps(event) + "\n" for event in events))
    return folder


@pytest.mark.parametrize(
    ("settings", "labels"),
    [
        ([{"lr": 0.1, "keep": 1}, {"seed": 1, "keep": 2}], ["lr 0.1, seed 42", "lr 0.003, seed 1"]),
        ([{}, {"ranks": 2}], ["stage 3, 1 rank", "stage 3, 2 ranks"]),
        ([{}, {"ranks": 2}, {"lr": 1}], ["lr 0.003, stage 3, 1 rank", "lr 0.003, stage 3, 2 ranks", "lr 1"]),
        ([{}, {"model": "d12", "layers": 12}], ["model tiny", "model d12"]),
        ([{}, {"layers": 12}], ["layers 4", "layers 12"]),
        ([{"train_data": "/data/a/*.bin"}, {"train_data": None}], ["train-data a/*.bin", "train-data default"]),
        ([{}, {"beta1": 0.9}], ["0", "1"]),
        ([{"lr": 0.0003, "seed": 123456789, "model": "llama:tiny"}, {}], ["0", "1"]),
    ],
)
def test_runs_are_labelled_by_what_differs(settings, labels, tmp_path, monkeypatch):
    from train_gpt_tools.runs.curves import name_apart, read_run

    monkeypatch.chdir(tmp_path)
    runs = [read_run(write_run(Path(str(index)), [1.0], **own)) for index, own in enumerate(settings)]
    name_apart(runs)
    assert [run.label for run in runs] == labels


def test_runs_of_earlier_releases_are_labelled_with_or_without_the_executable(tmp_path, monkeypatch):
    stored = ROOT / "dev" / "tests" / "data" / "second_release" / "run" / "metrics.jsonl"
    start, *rest = map(json.loads, stored.read_text().splitlines())
    start["settings"] |= {"seed": 7, "keep": 9}
    other = tmp_path / "other.jsonl"
    other.write_text("\n".join(map(json.dumps, [start, *rest])))
    assert run("plot.py", stored, other, "--out", tmp_path / "a.svg").stdout.startswith("seed 7: identical")
    monkeypatch.setenv("TRAIN_GPT", "./missing")
    assert run("plot.py", stored, other, "--out", tmp_path / "a.svg").stdout.startswith(f"{other}: identical")


def test_a_sweep_with_branches_says_where_each_parts(tmp_path):
    runs = [
        write_run(tmp_path / "source", [5.0, 4.0, 3.0, 2.0, 1.0]),
        write_run(tmp_path / "branch", [3.0, 2.5, 1.25], first_step=3, lr=0.001),
        write_run(tmp_path / "same", [2.0, 1.0], first_step=4, lr=0.002),
        write_run(tmp_path / "norm", [1.0], first_step=5, norm=2.0, lr=0.004),
        write_run(tmp_path / "later", [0.5], first_step=6, lr=0.005),
    ]
    done = run("plot.py", *runs, "--out", tmp_path / "sweep.svg")
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines()[:6] == [
        "lr 0.001: within 0.5",
        "lr 0.002: identical",
        "lr 0.004: identical",
        "lr 0.005: no step in common",
        "lr 0.001 parts from lr 0.003 at step 4.",
        "lr 0.004 parts from lr 0.003 at step 5.",
    ]
    picture = (tmp_path / "sweep.svg").read_text()
    for text in ("Validation loss", "Gradient norm", "Learning rate", "Tokens a second", "Training loss"):
        assert text in picture


def test_runs_that_should_agree_are_drawn_with_their_difference(tmp_path):
    runs = [write_run(tmp_path / "one", [2.0, 1.0]), write_run(tmp_path / "two", [2.0, 1.5], ranks=2)]
    assert run("plot.py", *runs, "--out", tmp_path / "a.svg").returncode == 0
    assert "stage 3, 2 ranks: within 0.5, parts at step 2" in (tmp_path / "a.svg").read_text()
    assert run("plot.py", *runs, "--labels", "a,_b", "--out", tmp_path / "a.svg").returncode == 0
    assert "_b: within 0.5" in (tmp_path / "a.svg").read_text()


def test_a_study_is_ranked_and_its_branches_have_what_they_inherited(tmp_path):
    """Three rates, a branch, a branch of that, and a run on other data. All of it is then moved."""
    tiny = "--device cpu --threads 1 --layers 1 --heads 1 --width 16 --seq-len 16 -x 12 -g 0 -v 4 --keep-every 4"
    study = {f"rate_{rate}": f"{tiny} --lr {rate}" for rate in ("0.003", "0.03", "0.0003")}
    study["branch"] = "--resume-from runs/rate_0.003/checkpoints/step_00000004 --lr 0.01 --stop-after 8 --device cpu"
    study["twig"] = "--resume-from runs/branch --clip 0.1 --device cpu"
    study["other"] = f"{tiny} -i other.txt"
    (tmp_path / "other.txt").write_text("ab" * 3000)
    for name, flags in study.items():
        words = [*LAUNCH, "-np", "1", Path(TRAIN_GPT).resolve(), *flags.split(), "--out", f"runs/{name}"]
        subprocess.run(words, check=True, capture_output=True, cwd=tmp_path)
    (tmp_path / "runs").rename(tmp_path / "moved")
    runs = [tmp_path / "moved" / name for name in study]

    done = run("plot.py", *runs, "--out", tmp_path / "study.png")
    assert "did not all validate on the same data" in done.stderr
    assert "no step in common" not in done.stdout
    assert "twig parts from rate_0.003 at step 6." in done.stdout

    def last_loss(folder):
        events = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        return [event["loss"] for event in events if event["event"] == "val"][-1]

    best_first = sorted(runs, key=last_loss)
    rows = [line.split() for line in done.stdout.split("\n\n")[1].splitlines()[1:]]
    assert [(row[0], row[-1]) for row in rows] == [(f"{last_loss(each):.4f}", each.name) for each in best_first]
    done = run("plot.py", *runs, "--out", tmp_path / "study.png", "--json", "--labels", "a, b,c,d,e,_f")
    places = json.loads(done.stdout)
    assert [(place["run"], place["val_loss"]) for place in places] == [(str(one), last_loss(one)) for one in best_first]
    assert {place["label"]: place["data"] for place in places} == dict.fromkeys("abcde", 1) | {"_f": 2}

    # Another run in the source's folder is not the source.
    from train_gpt_tools.runs.curves import read_run

    assert read_run(tmp_path / "moved" / "branch").inherited_steps == 4
    shutil.copy(tmp_path / "moved" / "rate_0.03" / "metrics.jsonl", tmp_path / "moved" / "rate_0.003")
    assert read_run(tmp_path / "moved" / "branch").inherited_steps == 0


@pytest.mark.parametrize("count", [1, 12, 40])
def test_the_legend_of_a_study_covers_nothing_and_stays_in_the_picture(count, tmp_path):
    from train_gpt_tools.runs import plot_study
    from train_gpt_tools.runs.curves import read_run

    runs = [read_run(write_run(tmp_path / str(index), [3.0, index], seed=index)) for index in range(count)]
    runs[0].label = "a label that goes on " * 20
    figure = plot_study.picture(runs)
    figure.draw_without_rendering()
    large, *small = figure.axes
    legend = large.get_legend().get_window_extent()
    assert large.get_title("left") + large.get_title() == "Validation loss"
    assert len(large.get_legend().get_texts()) == count
    assert figure.bbox.contains(legend.x0, legend.y0)
    assert figure.bbox.contains(legend.x1, legend.y1)
    assert not any(legend.overlaps(axes.bbox) for axes in figure.axes)
    assert all(large.bbox.width > 2 * axes.bbox.width for axes in small)


def test_runs_without_a_finite_loss_are_ranked_last(tmp_path):
    (tmp_path / "main.log").write_text("s:0 trl:10.9000\n")
    runs = [tmp_path / "main.log", write_run(tmp_path / "nan", [None], lr=9), write_run(tmp_path / "good", [7.0])]
    done = run("plot.py", *runs, "--out", tmp_path / "a.png", "--json")
    assert done.stderr == ""
    assert [(place["val_loss"], place["step"]) for place in json.loads(done.stdout)] == [
        (7, 1),
        (None, 1),
        (None, None),
    ]


def test_one_run_without_memory_figures_is_drawn(tmp_path):
    (tmp_path / "main.log").write_text("s:0 trl:10.9000\ns:1 trl:10.5000\n")
    done = run("plot.py", tmp_path, "--out", tmp_path / "plot.svg")
    assert (done.returncode, done.stderr) == (0, "")
    assert "Training loss" in (tmp_path / "plot.svg").read_text()


def test_a_round_is_one_forward_and_one_backward_pass(real_run):
    from train_gpt_tools.runs.plot_trace import cut_round, read_spans

    spans = cut_round(read_spans(real_run / "trace.json", rank=1), 6)
    names = [span.name for span in spans]
    counted = ("embedding", "attention", "cross-entropy", "attention backward", "embedding backward")
    assert [names.count(name) for name in counted] == [1, 2, 1, 2, 1]
    assert min(span.start for span in spans) == 0


def test_a_trace_is_drawn_with_both_lanes(real_run, tmp_path):
    from train_gpt_tools.runs.plot_trace import COLORS

    done = run("plot_trace.py", real_run / "trace.json", "--out", tmp_path / "trace.png")
    assert (done.returncode, done.stderr) == (0, "")
    assert all(has_color(tmp_path / "trace.png", COLORS[kind]) for kind in ("backward", "gather weights"))


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        ("plot.py", "RUN/missing", "No such file"),
        ("plot.py", "RUN/checkpoints", "holds neither"),
        ("plot.py", "RUN/trace.json", "has no losses"),
        ("plot.py", "RUN --out RUN/plot.doc", "should end in .png"),
        ("plot.py", "RUN RUN --labels one", "one label for each run"),
        ("plot_trace.py", "RUN/missing", "No such file"),
        ("plot_trace.py", "RUN/metrics.jsonl", "not a whole trace"),
        ("plot_trace.py", "RUN/trace.json --rank 2", "nothing for --rank 2"),
        ("plot_trace.py", "RUN/trace.json --round 13", "the trace has 12"),
    ],
)
def test_bad_input_gets_one_line(script, words, message, real_run):
    done = run(script, *(word.replace("RUN", str(real_run)) for word in words.split()))
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
    assert message in done.stderr


def test_any_name_is_shown_as_text(real_run, tmp_path):
    odd = tmp_path / os.fsdecode(b"caf\xe9\x1b[31m")
    shutil.copytree(real_run, odd)
    result = run("plot.py", real_run, odd, "--out", tmp_path / "a.svg")
    assert (result.returncode, result.stderr) == (0, "")
    assert "caf??[31m: identical" in result.stdout
    assert ElementTree.parse(tmp_path / "a.svg").getroot().tag.endswith("svg")


def test_scratch_counts_among_the_activations(tmp_path):
    from train_gpt_tools.runs.curves import read_run

    sizes = dict.fromkeys(("weights", "gradients", "optimizer", "buffers", "activations", "attention_scratch"), 1)
    events = [{"event": "step", "step": 1, "loss": 1}, {"event": "end", "bytes_per_rank": sizes}]
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, events)))
    assert read_run(tmp_path).memory["activations"] == 2
