"""A model or a data set that cannot be had is refused with the cause. The hub here is a stand-in on this host."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prepared import PREPARE, parquet, read_all


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "/gated" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


def test_a_gated_model_and_an_unknown_one(commands):
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        commands.environment |= {"HF_ENDPOINT": endpoint, "HF_HUB_OFFLINE": "0", "HF_TOKEN": "", "no_proxy": "*"}
        try:
            gated, unknown = (commands.refusal("scripts/convert.py", name, "out") for name in ("a/gated", "a/b"))
        finally:
            server.shutdown()
    assert "a/gated is a gated model. Accept its terms at https://huggingface.co/a/gated" in gated
    assert "has no public model of that name" in unknown
    assert all("hf auth login" in refusal and "network" not in refusal for refusal in (gated, unknown))


def test_a_data_set_with_several_configs_lists_them(commands, tmp_path, flags, tokens_of):
    (tmp_path / "set").mkdir()
    configs = [{"config_name": name, "data_files": f"{name}.parquet"} for name in ("welsh", "irish")]
    (tmp_path / "set" / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name in ("welsh", "irish"):
        (tmp_path / "set" / f"{name}.parquet").write_bytes(parquet(text=[name]))
    words = (PREPARE, "--dataset", "set", *flags)
    assert "has several configs. Choose one with --config: welsh, irish." in commands.refusal(*words)
    assert "has no config manx. Choose one with --config: welsh, irish." in commands.refusal(*words, "--config", "manx")
    commands.output(*words, "--config", "irish")
    assert read_all(tmp_path / "out") == tokens_of("irish")


@pytest.mark.parametrize("beside_weights", [False, True])
def test_an_adapter_is_never_ignored(commands, tmp_path, model_folder, sample_file, beside_weights):
    folder = model_folder if beside_weights else tmp_path / "adapter"
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "base_model_name_or_path": "a/base"}')
    for words in (
        ("scripts/convert.py", folder, "out"),
        ("scripts/generate.py", folder),
        ("scripts/finetune.sh", folder, sample_file),
        ("train_gpt", "--model", folder, "--steps", 0),
    ):
        refusal = commands.refusal(*words)
        assert "holds a PEFT adapter" in refusal
        assert ("scripts/merge.py " if words[0] == "scripts/convert.py" else "--adapter") in refusal
