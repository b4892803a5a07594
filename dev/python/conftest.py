"""Fixtures for the tests of the Python commands, the shell scripts and Hugging Face folders.

TRAIN_GPT names the executable, and LAUNCH the launcher. Only tests marked `slow` use the network. They take a
local copy of TinyShakespeare from TINY_SHAKESPEARE, if that is set.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
TRAIN_GPT = Path(shutil.which(os.environ.get("TRAIN_GPT") or ROOT / "train_gpt") or ROOT / "train_gpt").resolve()
LAUNCH = os.environ.get("LAUNCH") or "mpirun"


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: downloads OpenAI's GPT-2 or DistilGPT2, and takes minutes")


class Commands:
    """Runs the product as a user does, in a scratch folder."""

    def __init__(self, folder, online):
        self.folder = folder
        self.environment = os.environ | {"TRAIN_GPT": str(TRAIN_GPT), "LAUNCH": LAUNCH, "PYTHON": sys.executable}
        if not online:
            self.environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub-cache")}
        self.runs = 0

    def start(self, program, *words, ranks=1):
        if program == "train_gpt":
            front = [*shlex.split(LAUNCH), "-np", str(ranks), TRAIN_GPT, "--device", "cpu"]
        else:
            front = [sys.executable, ROOT / program] if program.endswith(".py") else [ROOT / program]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*front, *map(str, words)], cwd=self.folder, env=self.environment, text=True, **pipes)

    def finish(self, program, *words, status=0, ranks=1):
        with self.start(program, *words, ranks=ranks) as process:
            try:
                output, errors = process.communicate(timeout=900)
            finally:
                process.kill()
        assert process.returncode == status, output + errors
        return output, errors

    def output(self, program, *words, ranks=1):
        return self.finish(program, *words, ranks=ranks)[0]

    def refusal(self, program, *words, ranks=1):
        """The one line that bad input earns."""
        errors = self.finish(program, *words, status=2, ranks=ranks)[1]
        lines = errors.splitlines()
        if program == "train_gpt":  # A launcher may add words of its own.
            lines = [line for line in lines if line.startswith("train_gpt:")]
        assert len(lines) == 1, errors
        return lines[0]

    def train(self, *words, ranks=1):
        self.runs += 1
        out = f"run{self.runs}"
        self.output("train_gpt", "--out", out, "--checkpoint-every", 0, *words, ranks=ranks)
        return self.events(out)

    def events(self, out):
        """A run's metrics, by kind of event."""
        events = {}
        for line in (self.folder / out / "metrics.jsonl").read_text().splitlines():
            event = json.loads(line)
            events.setdefault(event["event"], []).append(event)
        return events


@pytest.fixture
def commands(tmp_path, request):
    yield Commands(tmp_path, online=request.node.get_closest_marker("slow") is not None)
    for weights in tmp_path.rglob("*.safetensors"):  # pytest keeps the folders of three sessions.
        weights.unlink()


@pytest.fixture(scope="session")
def sample_file():
    return ROOT / "data" / "sample.txt"


@pytest.fixture(scope="session")
def tokenizer_folder(tmp_path_factory, sample_file):
    """A tokenizer of GPT-2's kind, with 500 tokens."""
    from tokenizers import ByteLevelBPETokenizer

    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train([str(sample_file)], vocab_size=500, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save_model(str(folder))
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="session")
def small_model():
    """Every tensor is random, and large enough that a misplaced one changes the loss."""
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(1)
    sizes = {"n_layer": 2, "n_head": 3, "n_embd": 24, "n_positions": 32, "vocab_size": 500}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
    return model


@pytest.fixture
def model_folder(tmp_path, small_model, tokenizer_folder):
    """The small model as save_pretrained writes it, for a test to change."""
    folder = shutil.copytree(tokenizer_folder, tmp_path / "model")
    small_model.save_pretrained(folder)
    return folder


@pytest.fixture
def weights(small_model):
    """The small model's tensors, under the hub's names."""
    return {name: tensor.clone() for name, tensor in small_model.transformer.state_dict().items()}
