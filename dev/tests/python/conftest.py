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
import tempfile
from pathlib import Path

import pytest
from prepared import PREPARE, Chat, read_all

ROOT = Path(__file__).resolve().parents[3]
TRAIN_GPT = Path(shutil.which(os.environ.get("TRAIN_GPT") or ROOT / "train_gpt") or ROOT / "train_gpt").resolve()
LAUNCH = os.environ.get("LAUNCH") or "mpirun"
FORKED = (PREPARE, "scripts/convert.py", "scripts/generate.py", "scripts/evaluate.py", "scripts/replay.py")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: downloads GPT-2, DistilGPT2 or SmolLM2, and takes minutes")


class ForkServers:
    """Runs Python commands through fork_server.py, offline. Each server starts when it is first needed."""

    def __init__(self, folder):
        self.folder = folder
        self.servers = {}

    def run(self, program, words, folder, typed):
        """The exit status, standard output and standard error."""
        kind = "without-torch" if program == PREPARE else "with-torch"
        if kind not in self.servers:
            self.servers[kind] = subprocess.Popen(
                [sys.executable, Path(__file__).with_name("fork_server.py"), kind],
                env=os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(self.folder / "hub-cache")},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
        streams = [self.folder / name for name in ("input", "output", "errors")]
        for path, text in zip(streams, (typed, "", ""), strict=True):
            path.write_text(text)
        request = {"words": [ROOT / program, *map(str, words)], "folder": folder, "streams": streams}
        print(json.dumps(request, default=str), file=self.servers[kind].stdin, flush=True)
        status = int(self.servers[kind].stdout.readline())
        return status, streams[1].read_text(), streams[2].read_text()


@pytest.fixture(scope="session")
def fork_servers():
    with tempfile.TemporaryDirectory() as folder:
        forks = ForkServers(Path(folder))
        yield forks
        for server in forks.servers.values():
            server.communicate()


class Commands:
    """Runs the product as a user does, in a scratch folder."""

    def __init__(self, folder, online, fork_servers=None):
        self.folder = folder
        self.environment = os.environ | {"TRAIN_GPT": str(TRAIN_GPT), "LAUNCH": LAUNCH, "PYTHON": sys.executable}
        if not online:
            self.environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub-cache")}
        self.runs = 0
        self._fork_servers = None if online else fork_servers
        self._first_environment = dict(self.environment)

    def start(self, program, *words, ranks=1):
        if program == "train_gpt":
            front = [*shlex.split(LAUNCH), "-np", str(ranks), TRAIN_GPT, "--device", "cpu"]
        else:
            front = [sys.executable, ROOT / program] if program.endswith(".py") else [ROOT / program]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*front, *map(str, words)], cwd=self.folder, env=self.environment, text=True, **pipes)

    def finish(self, program, *words, status=0, ranks=1, typed=""):
        """`typed` is the standard input of a command that is forked. A test that changes the environment gets none."""
        if program in FORKED and self._fork_servers and self.environment == self._first_environment:
            actual, output, errors = self._fork_servers.run(program, words, self.folder, typed)
            assert actual == status, output + errors
            return output, errors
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
def commands(tmp_path, request, fork_servers):
    yield Commands(tmp_path, online=request.node.get_closest_marker("slow") is not None, fork_servers=fork_servers)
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
def tokens_of(tokenizer_folder):
    """The tokens that documents should get from that tokenizer."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokenizer.encode_special_tokens = True
    return lambda *documents: [token for text in documents for token in [0, *tokenizer.encode(text).ids]]


@pytest.fixture
def flags(tokenizer_folder):
    return ["--tokenizer", tokenizer_folder, "--out", "out"]


@pytest.fixture
def prepare(commands, tmp_path, flags):
    """Writes the input file, and returns every token made from it. Its `errors` is then the standard error.

    Nothing is held out unless `split` is set, so the tokens are in the input's order.
    """

    def run(data, *words, name="input", split=False):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        run.errors = commands.finish(PREPARE, name, *flags, *(() if split else ("--val-tokens", 0)), *words)[1]
        return read_all(tmp_path / "out")

    return run


CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@pytest.fixture
def chat_folder(tmp_path, tokenizer_folder):
    """That tokenizer with ChatML's two tokens, 500 and 501, and its template."""
    from tokenizers import Tokenizer, processors

    tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    folder = tmp_path / "chat"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>", "chat_template": CHATML}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


@pytest.fixture
def run(commands, chat_folder):
    return Chat(commands, chat_folder)


@pytest.fixture
def make_llama(chat_folder):
    """Adds a small random model of the Llama family to the chat folder, and returns the model."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    def make(model_type="llama", dtype=torch.float32, config=None, **saving):
        torch.manual_seed(1)
        sizes = {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 24, "max_position_embeddings": 256}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 4}
        tokens = {"vocab_size": 502, "bos_token_id": 0, "eos_token_id": 501} | (config or {})
        config = AutoConfig.for_model(model_type, **sizes, **heads, **tokens, initializer_range=0.5)
        model = AutoModelForCausalLM.from_config(config).to(dtype).eval()
        model.save_pretrained(chat_folder, **saving)
        return model

    return make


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
