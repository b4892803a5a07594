"""The benchmark's arithmetic and bookkeeping. Nothing here depends on how fast anything is."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from prepared import edit_json

ROOT = Path(__file__).resolve().parents[3]
BENCH, TWIN = ROOT / "dev" / "bench", ROOT / "dev" / "twin"


@pytest.fixture(autouse=True)
def twin_modules(monkeypatch):
    monkeypatch.syspath_prepend(TWIN)
    monkeypatch.syspath_prepend(BENCH)


def test_ratios_and_mfu_with_a_peer_out_of_memory(tmp_path):
    from cases import cuda_case
    from report import Machine, Result, peer_table

    stage3, stage0, single, ddp, fsdp2 = cuda_case("d48", tmp_path, gpus=8).contenders
    seconds = 2.74719 / 2  # llm.c's published step, of twice these tokens, is 47.4%.
    results = [
        Result(stage3, [9.0, seconds, 1.0], 1 << 30),
        Result(stage0, [seconds]),
        Result(single, failure="CUDA out of memory"),
        Result(ddp, [1.5 * seconds], 8 << 30),
        Result(fsdp2, [2 * seconds], 4 << 30),
    ]
    machine = Machine("NVIDIA H100 80GB HBM3", 8, "2", {"torch.matmul": 988.8e12 / 2})
    lines = peer_table(results, machine).splitlines()
    assert lines[1].split()[-7:] == ["1.50x", "2.00x", "1,024", "MiB", "0.25x", "95%", "47.4%"]
    assert lines[3].endswith("failed: CUDA out of memory")


def test_a_contender_that_fails_leaves_the_others_running(tmp_path):
    from bench import run_case
    from cases import Case, Contender, write_tokens
    from recipe import Recipe

    tokens = write_tokens(tmp_path / "tokens.bin", 1000, 300)
    small = {"layers": 1, "seq_len": 8, "batch_tokens": 64, "steps": 2, "train_data": tokens}
    contenders = [Contender("broken", Recipe(**small, vocab=5)), Contender("sound", Recipe(**small, vocab=300))]
    broken, sound = run_case(Case("", 2, 1, contenders), 2, False, tmp_path / "run")
    assert "vocabulary" in broken.failure
    assert (sound.failure, len(sound.step_seconds)) == ("", 2)


def test_peak_memory_is_that_of_one_rank(tmp_path):
    # In a process of its own, which is as small as the benchmark's.
    measure = """if True:
        from programs import *
        recipe = Recipe(layers=int(sys.argv[1]), width=512, seq_len=8, batch_tokens=64, steps=1)
        print(run_train_gpt(recipe, 2, ["--device", "cpu", "--stage", "0"], Path(sys.argv[2])).resident_bytes)"""
    peaks, plans = [], []
    for layers in ("1", "5"):  # Their difference leaves out the libraries.
        command = [sys.executable, "-c", measure, layers, tmp_path]
        done = subprocess.run(command, capture_output=True, check=True, env=os.environ | {"PYTHONPATH": str(TWIN)})
        peaks.append(int(done.stdout))
        plans.append(json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])["bytes_per_rank"]["total"])
    assert peaks[1] - peaks[0] == pytest.approx(plans[1] - plans[0], rel=0.1)


def test_gpu_memory_is_the_largest_rise(tmp_path, monkeypatch):
    from gpu_memory import GpuMemoryWatch

    # The second sample is over once a third has opened the pipe.
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "nvidia-smi").write_text(
        f"#!/bin/sh\ncd '{tmp_path}'\necho >> calls\ncase $(($(wc -l < calls))) in\n"
        "1) echo 9000; echo 100;;\n2) echo 9200; echo 600;;\n3) echo > pipe;;\nesac\n"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with GpuMemoryWatch() as watch:
        (tmp_path / "pipe").read_text()
    assert watch.peak_bytes == 500 << 20


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("d13", "no case d13"),
        ("--repeats 0", "at least 1"),
        ("--against /missing", "not an executable"),
        ("--peers ddp,trl", "no peer trl"),
    ],
)
def test_bad_input_gets_one_line(flags, message):
    done = subprocess.run([sys.executable, BENCH / "bench.py", *flags.split()], capture_output=True, text=True)
    assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
    assert message in done.stderr


def test_another_binary_takes_turns_with_ours_and_needs_no_pytorch(tmp_path):
    # Both stand-ins note their turn, and report steps of a fixed length.
    for name, seconds in (("ours", 0.5), ("old", 0.75)):
        lines = [{"event": "start", "device": "cpu"}, *[{"event": "step", "seconds": seconds}] * 15]
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        (tmp_path / name).write_text(
            f'#!/usr/bin/env bash\necho {name} >> turns\nmkdir -p "${{@: -1}}"\n'
            f'cp {name}.jsonl "${{@: -1}}/metrics.jsonl"\n'
        )
        (tmp_path / name).chmod(0o755)
    (tmp_path / "launcher").write_text('shift 2\nexec "$@"\n')

    command = [sys.executable, "-S", BENCH / "bench.py", "tiny", "--against", "old", "--no-torch", "--repeats", "2"]
    environment = os.environ | {"TRAIN_GPT": str(tmp_path / "ours"), "LAUNCH": "sh launcher"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "turns").read_text().split() == ["ours", *["ours", "old", "ours"] * 2]
    assert "PyTorch" not in done.stdout
    assert "train_gpt, stage 3, first run: 8,192 tokens/s" in done.stdout
    header, ours, old, _ = done.stdout.splitlines()[-4:]
    assert header.split() == ["tokens/s", "spread", "/", "against", "peak", "a", "rank"]
    assert (ours.split()[3:6], old.split()[3:6]) == (["8,192", "0%", "1.50x"], ["5,461", "0%", "1.00x"])

    (tmp_path / "old").write_text("#!/bin/sh\necho 'train_gpt: no such size' >&2\nexit 2\n")
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout.count("failed: train_gpt: no such size")) == (0, 1)


def test_bf16_is_set_against_our_fp32_and_the_other_programs_bf16(tmp_path, monkeypatch):
    import bench
    from cases import cpu_case, with_rivals
    from peers import Peers
    from programs import Run
    from report import Machine, peer_table

    seconds = {("", "fp32"): 4, ("old", "fp32"): 5, ("", "bf16"): 1, ("old", "bf16"): 6}

    def run_train_gpt(recipe, ranks, flags, _, program):
        assert (ranks, recipe.micro_batches, recipe.micro_batch, recipe.seq_len) == (1, 4, 2, 512)
        return Run([{"seconds": seconds[program, flags[flags.index("--precision") + 1]]}] * recipe.steps, 1, "cpu")

    monkeypatch.setattr(bench, "run_train_gpt", run_train_gpt)
    monkeypatch.setattr("cases.write_tokens", lambda *_: "")
    results = bench.run_case(with_rivals(cpu_case("d12-1", tmp_path), "old", Peers([])), 1, False, tmp_path)
    header, fp32, _, bf16, _ = (" ".join(line.split()) for line in peer_table(results, Machine("", 0)).splitlines())
    assert header.startswith("tokens/s spread / our fp32 / against")
    assert fp32.startswith("train_gpt, fp32 1,024 - 1.00x 1.25x")
    assert bf16.startswith("train_gpt, bf16 4,096 - 4.00x 6.00x")


def test_our_figure_is_out_before_a_peer_starts(tmp_path, monkeypatch):
    import bench
    from cases import cpu_case
    from programs import Run

    order = []

    def run_once(contender, *_):
        order.append(contender.name)
        return Run([{"seconds": 1.0}] * 15, 1, "cpu")

    monkeypatch.setattr(bench, "run_once", run_once)
    bench.run_case(cpu_case("tiny", tmp_path), 1, False, tmp_path, lambda result: order.append(result.speed))
    assert order[:5] == ["train_gpt, stage 3", 4096, "train_gpt, stage 0", 4096, "PyTorch, one process"]


@pytest.mark.parametrize(("name", "parameters"), [("llama:135m", 134_515_008), ("llama:1b", 1_235_814_400)])
def test_a_llama_case_has_the_size_of_the_published_model(name, parameters):
    import torch
    from plain_llama import PlainLlama
    from recipe import named_recipe

    recipe = named_recipe(name)
    with torch.device("meta"):
        assert sum(p.numel() for p in PlainLlama(recipe, recipe.vocab, {}).parameters()) == parameters
    assert recipe.flops_per_token == 6 * parameters + 6 * recipe.layers * recipe.width * recipe.seq_len


def test_tokens_past_65536_reach_the_twin(tmp_path):
    from batches import read_tokens
    from cases import write_tokens

    tokens = read_tokens(Path(write_tokens(tmp_path / "tokens.bin", 1000, 128256)))
    assert (len(tokens), 65536 < tokens.max() < 128256) == (1000, True)


def test_each_peer_runs_in_every_form_that_the_machine_has(tmp_path):
    from cases import cpu_case, with_rivals
    from failure import Failure
    from peers import Peers, forms_for

    def rivals(*names, on_gpu=False, only_eager=False, cpu_has_bf16=False):
        peers = Peers(forms_for(on_gpu, only_eager, cpu_has_bf16), names)
        contenders = with_rivals(cpu_case("tiny", tmp_path), "", peers).contenders
        return [" ".join([each.mode, *each.form.flags()]) for each in contenders if not each.is_ours]

    assert rivals() == ["single", "single --compile", "ddp", "ddp --compile", "fsdp2", "fsdp2 --compile"]
    assert rivals(only_eager=True) == ["single", "ddp", "fsdp2"]
    assert rivals(on_gpu=True) == ["single --compile", "ddp --compile", "fsdp2 --compile"]
    assert rivals(cpu_has_bf16=True)[2:4] == ["single --precision bf16", "single --compile --precision bf16"]
    assert rivals("ddp-compiled", "single") == ["single", "ddp --compile"]
    with pytest.raises(Failure, match="ddp-bf16 does not run"):
        rivals("ddp-bf16")


def test_the_fine_tuning_table_has_a_ratio_for_each_form():
    from finetuning import Entry, entry_table
    from peers import EAGER, Form
    from programs import Run

    def entry(name, form, seconds, mebibytes):
        steps = [{"seconds": seconds / 2, "counted_tokens": 600, "computed_tokens": 1000}] * 2
        return Entry(name, [], form, [Run(steps, mebibytes << 20, "cpu", seconds + 5)])

    entries = [entry("ours", None, 40, 300), entry("padded", EAGER, 200, 900), entry("single", EAGER, 100, 500)]
    entries += [entry("compiled", Form(compiled=True), 120, 600), Entry("bf16", [], Form(bf16=True), failure="no room")]
    header, ours, *_, failed = (" ".join(line.split()) for line in entry_table(entries).splitlines())
    assert "/ best eager / best compiled whole command peak / least peer" in header
    assert ours == "ours 2 1,200 2,000 40.0 s - 2.50x 3.00x 45.0 s 300 MiB 0.60x"
    assert failed == "bf16 failed: no room"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_finetune_and_trl_learn_from_the_same_tokens(tmp_path, chat_folder, make_llama, capsys, lora_rank):
    from finetuning import Job, benchmark
    from peers import EAGER, Peers

    make_llama()
    edit_json(chat_folder / "config.json", max_position_embeddings=4096)
    assert benchmark(Job(str(chat_folder), 12, 1, lora_rank=lora_rank), Peers([EAGER], ("trl-padded",)), tmp_path) == 0
    ours, in_bf16, trl = (line.replace(",", "").split() for line in capsys.readouterr().out.splitlines()[-3:])
    assert (ours[:2], trl[:4]) == (["train_gpt", "fp32"], ["TRL", "padded", "batches", "2"])
    assert in_bf16[:5] == ["train_gpt", "bf16", *ours[2:5]]
    (counted, computed), (trl_counted, trl_computed) = map(int, ours[3:5]), map(int, trl[4:6])
    assert counted == trl_counted
    assert counted < computed < trl_computed
