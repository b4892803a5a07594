#!/usr/bin/env bash
# Runs `train-gpt-tools reproduce` from this checkout. --help describes it.
# shellcheck source=scripts/verb.sh
source "$(dirname "$(readlink -f "$0")")/verb.sh"
run_verb reproduce "$@"
