#!/usr/bin/env bash
# The tutorial's blocks that are marked worked-step, taken together, must be all that dev/tutorial/worked_step.cpp prints.
# Usage, through make test-tutorial: dev/tests/process/tutorial_test.sh COMMAND...
set -euo pipefail

page=$(dirname "$0")/../../../docs/how-it-works.md
shown=$(awk '/^```/ { inside = /worked-step$/; next } inside' "$page")
# Open MPI gives its ranks a terminal, which may end their lines with a carriage return.
printed=$("$@" < /dev/null | tr -d '\r' | grep .)

if ! diff <(echo "$shown") <(echo "$printed"); then
  echo "FAILED  docs/how-it-works.md (<) differs from what make worked-step prints (>). Correct its prose too."
  exit 1
fi
echo "ok      the tutorial's worked step is what the engine prints"
