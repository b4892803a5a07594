"""The tools around train_gpt: all that is not training. cli.py lists the verbs."""

import sys

# pip checks this for an installed package, but a checkout's scripts run on whatever python3 is.
if sys.version_info < (3, 10):  # noqa: UP036
    sys.stderr.write("train_gpt's tools need Python 3.10 or later, and " + sys.executable + " is older.\n")
    sys.exit(2)
