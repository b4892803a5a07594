# shellcheck shell=bash
# Sourced by the scripts that stand for a verb of train-gpt-tools. PYTHON names the interpreter.

# run_verb VERB ARGUMENT...
run_verb() {
  local python=${PYTHON:-python3}
  if ! command -v "$python" > /dev/null; then
    echo "$(basename "$0"): $python was not found. Run scripts/setup.sh, or set PYTHON to a Python 3 interpreter." >&2
    exit 2
  fi
  exec "$python" "$(dirname "${BASH_SOURCE[0]}")/../python/run_verb.py" "$0" "$@"
}
