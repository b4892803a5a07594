#!/usr/bin/env python3
"""Runs `train-gpt-tools merge` from this checkout. --help describes it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "python"))
from train_gpt_tools.cli import run_verb

run_verb("merge")
