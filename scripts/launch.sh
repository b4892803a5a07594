# shellcheck shell=bash
# Sourced by the other scripts: how to start train_gpt on this machine.
#   TRAIN_GPT  the executable (default: this checkout's, or else the one on the PATH)
#   LAUNCH     the launcher and its flags (default: what `make` found, or else mpirun)

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# launch RANKS FLAG...
launch() {
  local ranks=$1 program=${TRAIN_GPT:-$checkout/train_gpt} launcher
  shift
  if ! program=$(command -v "$program" || { [[ -z ${TRAIN_GPT:-} ]] && command -v train_gpt; }); then
    echo "$(basename "$0"): ${TRAIN_GPT:-train_gpt} was not found. Run make first." >&2
    return 2
  fi
  read -ra launcher <<< "${LAUNCH:-$(sed -n 's/^LAUNCH := //p' "$checkout/build/config.mk" 2> /dev/null || true)}"
  # mpirun would otherwise swallow the calling script's standard input.
  "${launcher[@]:-mpirun}" -np "$ranks" "$program" "$@" < /dev/null
}

# One for each visible GPU, or 1.
default_ranks() {
  local gpus
  gpus=$(nvidia-smi -L 2> /dev/null | grep -c '^GPU' || true)
  if ((gpus > 0)) && [[ -n ${CUDA_VISIBLE_DEVICES+set} ]]; then
    gpus=$(tr ',' '\n' <<< "$CUDA_VISIBLE_DEVICES" | grep -c '^[^-]' || true)
  fi
  echo $((gpus > 0 ? gpus : 1))
}
