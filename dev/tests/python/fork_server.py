"""Runs the Python commands for the tests, without importing their libraries anew each time, which takes seconds.

Each line of standard input asks for one command. A forked copy of this process runs it as the interpreter would, and
its exit status is the answer. The first argument says whether the commands get PyTorch.
"""

import json
import os
import runpy
import sys
from pathlib import Path

if sys.argv[1] == "without-torch":
    sys.modules["torch"] = None  # As data/prepare.py does.
os.environ["TRANSFORMERS_VERBOSITY"] = "error"

import pyarrow.parquet  # noqa: F401
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Tokenizer  # noqa: F401

if sys.argv[1] == "with-torch":
    import ml_dtypes  # noqa: F401
    import peft  # noqa: F401
    from transformers import GPT2LMHeadModel, LlamaForCausalLM  # noqa: F401
else:
    del sys.modules["torch"]

for line in sys.stdin:
    request = json.loads(line)
    if child := os.fork():
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        continue
    os.chdir(request["folder"])
    for descriptor, path in enumerate(request["streams"]):
        os.dup2(os.open(path, os.O_RDWR), descriptor)
    sys.argv = request["words"]
    sys.path[0] = str(Path(sys.argv[0]).parent)
    status = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        status = stop.code
    sys.stdout.flush()
    os._exit(status)  # Taking the libraries down in order is slow too.
