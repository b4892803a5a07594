"""Usage: run_verb.py NAME VERB [ARGUMENT...]

Runs a verb of the package beside this file, with NAME in its messages. The shell scripts call it.
"""

import sys

from train_gpt_tools.cli import run_verb

del sys.argv[0]
run_verb(sys.argv.pop(1))
