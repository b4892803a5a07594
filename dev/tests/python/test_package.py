"""The tools as users get them: in a checkout, in the archive of `make dist`, as a wheel, and from a git URL."""

import ast
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distributions, packages_distributions
from pathlib import Path

import pytest
from conftest import LAUNCH, ROOT, TRAIN_GPT
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from transformers import AutoModelForCausalLM

from train_gpt_tools.verbs import VERBS

OFFLINE = ("--quiet", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check")
BRIEFLY = ("--device", "cpu", "--epochs", "1")


def call(*words, status=0, **options):
    done = subprocess.run(list(map(str, words)), stdin=subprocess.DEVNULL, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {str(path.relative_to(folder)) for path in paths}


def as_a_user(folder, *on_the_path):
    """An environment in which nothing names the executable or the checkout."""
    kept = {name: value for name, value in os.environ.items() if name not in ("TRAIN_GPT", "PYTHONPATH", "PYTHON")}
    path = os.pathsep.join([*map(str, on_the_path), os.environ["PATH"]])
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub-cache")}
    return kept | offline | {"PATH": path, "LAUNCH": LAUNCH, "RANKS": "1"}


def install(folder, *what, **options):
    """Into a new environment, which borrows this one's libraries. pip checks that they meet the package's needs."""
    call(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib") + "\n")
    call(folder / "bin" / "python", "-m", "pip", "install", *OFFLINE, *what, **options)
    assert files_in(packages / "train_gpt_tools") == files_in(ROOT / "python" / "train_gpt_tools")
    return packages


@pytest.fixture
def sources(tmp_path):
    """What the archive holds."""
    archive = tmp_path / "sources.tar.gz"
    call("make", "-C", ROOT, "dist", f"BUILD={tmp_path / 'build'}", f"ARCHIVE={archive}")
    call("tar", "-xzf", archive, cwd=tmp_path)
    (folder,) = tmp_path.glob("train_gpt-*")
    return folder


def test_a_wheel_fine_tunes_with_the_sources_gone(sources, tmp_path, chat_folder, make_llama):
    make_llama()
    call(sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", "--wheel-dir", tmp_path, sources)
    shutil.copy(sources / "data" / "chat_example.jsonl", tmp_path)
    shutil.rmtree(sources)
    (wheel,) = tmp_path.glob("*.whl")
    install(tmp_path / "env", f"{wheel}[torch]")
    (tmp_path / "env" / "bin" / "train_gpt").symlink_to(TRAIN_GPT)

    user = {"cwd": tmp_path, "env": as_a_user(tmp_path, tmp_path / "env" / "bin")}
    said = call("train-gpt-tools", "finetune", chat_folder, "chat_example.jsonl", *BRIEFLY, "--out", "tuned", **user)
    before, after = (AutoModelForCausalLM.from_pretrained(path) for path in (chat_folder, tmp_path / "tuned" / "model"))
    assert not before.lm_head.weight.equal(after.lm_head.weight)
    assert "scripts/" not in said
    assert "train-gpt-tools plot " in call(
        "train-gpt-tools", "compare", "--layers", 1, "-t", 8, "-x", 1, "-g", 0, **user
    )


def test_a_git_url_installs_the_command_and_declares_all_that_is_imported(sources, tmp_path):
    git = ("git", "-C", sources, "-c", "user.name=test", "-c", "user.email=test", "-c", "commit.gpgsign=false")
    for words in (["init"], ["add", "."], ["commit", "-m", "Sources"]):
        call(*git, *words)
    packages = install(tmp_path / "env", f"git+{sources.as_uri()}")
    shutil.rmtree(sources)
    assert all(verb in call(tmp_path / "env" / "bin" / "train-gpt-tools", status=2) for verb in VERBS)

    imported = set()
    for path in (packages / "train_gpt_tools").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "train_gpt_tools", "wandb"}  # --wandb asks for its library itself.
    (package,) = distributions(path=[str(packages)])
    needs = [need for need in map(Requirement, package.requires) if "test" not in str(need.marker)]
    declared, providers = {canonicalize_name(need.name) for need in needs}, packages_distributions()
    assert {name for name in imported if not declared & set(map(canonicalize_name, providers[name]))} == set()


def test_the_readmes_commands_run_from_the_archive(sources, tmp_path, chat_folder, make_llama):
    named = set(re.findall(r"\b(?:data|dev|docs|scripts)/[\w/]+\.\w+", (sources / "README.md").read_text()))
    assert "data/chat_example.jsonl" in named
    assert named - files_in(sources) == set()

    make_llama()
    (sources / "train_gpt").symlink_to(TRAIN_GPT)
    install(tmp_path / "env", "-r", "requirements.txt", "torch", cwd=sources)
    user = {"cwd": sources, "env": as_a_user(tmp_path, tmp_path / "env" / "bin")}
    call("scripts/finetune.sh", chat_folder, "data/chat_example.jsonl", *BRIEFLY, "--out", "runs/chat", **user)
    assert (sources / "runs" / "chat" / "model" / "model.safetensors").is_file()


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="these sources are not a git checkout")
def test_the_archive_has_every_tracked_file(sources):
    assert set(call("git", "-C", ROOT, "ls-files").splitlines()) - files_in(sources) == set()


@pytest.mark.parametrize("script", [*(verb.script for verb in VERBS.values()), "scripts/gpt2_124m.sh"])
def test_a_script_works_through_a_symlink_and_says_what_it_lacks(script, tmp_path):
    """The Python here has no libraries, which compare and verify do not need."""
    python = tmp_path / "python3"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    link = tmp_path / "link"
    link.symlink_to(ROOT / script)
    done = subprocess.run([link, "--help"], env=as_a_user(tmp_path, tmp_path), capture_output=True, text=True)
    if Path(script).stem in ("compare", "verify", "gpt2_124m") or done.returncode == 0:
        assert (done.returncode, done.stdout[1:7]) == (0, "sage: "), done.stderr
    else:
        assert done.returncode == 2
        assert re.fullmatch(r"link: the Python package \w+ is missing\. Run: .* -m pip install .*\n", done.stderr)
