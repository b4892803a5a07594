#!/usr/bin/env bash
# Checks and measures the CUDA backend on a real GPU, in 15 minutes or less once built, and ends with a report to paste
# into a bug report. Our own speed comes first. A part that fails or cannot run does not stop the others.
# OUT (runs/gpu_check) gets each part's output, the report as summary.txt, and all of it as all.tar.gz.
#
#   dev/gpu_check.sh                                 builds what it needs
#   dev/gpu_check.sh --bundle build/bundle.tar.gz    uses what `make bundle` packed: no compiler, MPI or network needed
#   dev/gpu_check.sh --bundle FILE --rebuild         builds these sources instead, with the bundle's MPI and headers
#   dev/gpu_check.sh --text FILE                     trains on that text instead of the built-in one
#   dev/gpu_check.sh --device cpu                    a rehearsal, on small models
#   dev/gpu_check.sh --only 'speed|operation'        only the parts whose names match
#   dev/gpu_check.sh --seconds 900                   the time for all parts together (900)
#
# dev/gpu/parts.sh holds the parts. This file finds the programs, runs the parts and writes the report.
set -uo pipefail

refuse() { echo "gpu_check.sh: $1" >&2; exit 2; }
# A file may be named from the caller's folder, or from the top of the sources.
caller=$PWD
cd "$(dirname "$0")/.." || exit
find_file() { (cd "$caller" && [[ -f $1 ]] && realpath "$1") || { [[ -f $1 ]] && realpath "$1"; }; }

device=cuda bundle="" rebuild="" text="" only=. seconds=900
while (($# > 0)); do
  case $1:${2:-} in
    --device:cpu | --device:cuda) device=$2 ;;
    --bundle:?*) bundle=$(find_file "$2") || refuse "there is no file $2. \`make bundle\` writes build/bundle.tar.gz." ;;
    --text:?*) text=$(find_file "$2") || refuse "there is no file $2. Name a text, or leave out --text for the built-in one." ;;
    --only:?*) only=$2 ;;
    --seconds:?*) seconds=$2 ;;
    --rebuild:*) rebuild=yes && shift && continue ;;
    *) sed -n '2,12s/^# \?//p' dev/gpu_check.sh >&2; exit 2 ;;
  esac
  shift 2
done
[[ $seconds =~ ^[1-9][0-9]*$ ]] || refuse "--seconds takes a whole number, such as 900, not '$seconds'."
[[ -z $rebuild || -n $bundle ]] || refuse "--rebuild needs --bundle. Without a bundle, the sources are built anyway."

python=${PYTHON:-python3}
command -v "$python" > /dev/null || refuse "$python was not found. Run scripts/setup.sh, or set PYTHON to a Python 3 interpreter."
out=${OUT:-runs/gpu_check}
mkdir -p "$out" || exit 2
work=$(mktemp -d) || exit 2
runs=$work/runs logs=() table="" failures=0 job=""
trap 'rm -rf "$work"' EXIT

# ---- The report ----

# record NAME VERDICT SECONDS RESULT
record() {
  local row
  row=$(printf '%-24s %-10s %4s s  %s' "$@")
  echo "$row"
  table+=$row$'\n'
  [[ $2 == ok || $2 == skipped ]] || failures=$((failures + 1))
}

# The first line of any log that starts with this word of train_gpt's header.
header_line() { grep -ah "^$1 " "${logs[@]}" /dev/null | head -n 1 | grep . || printf '%-9s unknown\n' "$1"; }

describe_machine() {
  local cards
  if [[ $device == cpu ]]; then
    echo "A rehearsal on the CPU"
  elif cards=$(nvidia-smi --query-gpu=name,driver_version,compute_cap,memory.total --format=csv,noheader 2>&1); then
    sort <<< "$cards" | uniq -c | sed -E 's/^ *([0-9]+) ([^,]*), ([^,]*), ([^,]*), /card      \1 x \2, driver \3, compute capability \4, /'
  else
    echo "card      none found: ${cards%%$'\n'*}"
  fi
  header_line device
  [[ $device == cpu ]] || header_line libraries
  echo "program   $("${TRAIN_GPT:-false}" --version 2>&1 || echo none), $origin"
  echo "host      $(sed -n 's/^PRETTY_NAME="\(.*\)"/\1/p' /etc/os-release), $(uname -m), $(nproc) cores"
  echo "text      $(basename "${text:-built in}")"
}

finish() {
  local run packed=$work/gpu_check
  mkdir "$packed"
  echo $'\n----- The report: paste it from here on -----'
  {
    cat "$work"/figures.* 2> /dev/null
    echo
    describe_machine
    printf '\n%s' "$table"
  } | tee "$out/summary.txt"
  # Checkpoints are too large to keep, but each run's metrics hold all of its losses and times.
  for run in "$runs"/*/; do [[ ! -f $run/metrics.jsonl ]] || cp "$run/metrics.jsonl" "$packed/$(basename "$run").jsonl"; done
  [[ $device == cpu ]] || { nvidia-smi; nvidia-smi -q; } > "$packed/nvidia-smi.txt" 2>&1
  cp "${logs[@]}" "$out/summary.txt" "$packed"
  tar -czf "$out/all.tar.gz" -C "$work" gpu_check && echo $'\n'"Every output is in $out/all.tar.gz." || exit 1
  exit $((failures > 0))
}

# ---- The programs ----

# build FOLDER MAKE_ARGUMENT...: a failed build gets a report too.
build() {
  logs+=("$out/build.log")
  make "${@:2}" gpu-tests 2>&1 | tee "$out/build.log" && return
  cat "$1/configure.log" >> "$out/build.log" 2> /dev/null
  record build FAILED $SECONDS "see build.log"
  finish
}

if [[ -n $rebuild ]]; then
  # The folders stay, so that the next edit recompiles only what it touches.
  programs=build/variants/rebuilt tests=$programs/tests/gpu origin="built here with a bundle"
  mkdir -p $programs && tar -xzf "$bundle" -C $programs || exit 2
  kit=$PWD/$programs/bundle LAUNCH=$PWD/$programs/bundle/mpirun
  CPLUS_INCLUDE_PATH=$kit/include build $programs BUILD=$programs BIN=$programs MPIRUN="$kit/mpirun" MPICXX="$kit/mpicc"
  programs=$PWD/$programs
elif [[ -n $bundle ]]; then
  tar -xzf "$bundle" -C "$work" || exit 2
  programs=$work/bundle tests=$work/bundle LAUNCH=$work/bundle/mpirun origin="from a bundle"
  # A bundle leaves NVIDIA's libraries to this machine: PyTorch's wheels first, which belong together, then the toolkit.
  wheels=$("$python" -c 'import glob, sys; print(*(d for p in sys.path for d in glob.glob(p + "/nvidia/*/lib")), sep=":")' 2> /dev/null)
  export LD_LIBRARY_PATH=${wheels:+$wheels:}/usr/local/cuda/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
else
  programs=$PWD tests=$PWD/build/tests/gpu origin="built here"
  build build
  LAUNCH=$(sed -n 's/^LAUNCH := //p' build/config.mk)
fi
export LAUNCH TRAIN_GPT=$programs/train_gpt TEST_DEVICE=$device
read -ra launcher <<< "$LAUNCH"
# shellcheck source=scripts/launch.sh
source scripts/launch.sh
# shellcheck source=dev/gpu/parts.sh
source dev/gpu/parts.sh

# ---- Running the parts ----

# part NAME SECONDS FUNCTION [ARGUMENT...]
part() {
  [[ $1 =~ $only ]] || return 0
  if ((SECONDS >= deadline)); then record "$1" UNFINISHED 0 "no time was left: use --only or --seconds"; return; fi
  local log=$out/${1//[^a-zA-Z0-9]/_}.log start=$SECONDS end=$((SECONDS + $2 < deadline ? SECONDS + $2 : deadline)) verdict
  logs+=("$log")
  echo "== $1"
  set -m  # Gives the part a process group of its own, so that all of it can be stopped.
  "${@:3}" > "$log" 2>&1 < /dev/null &
  job=$!
  set +m
  while kill -0 $job 2> /dev/null && ((SECONDS < end)); do sleep 0.1; done
  { kill -KILL -- -$job; wait $job; } 2> /dev/null
  case $?:$((SECONDS >= end)) in
    0:*) verdict=ok ;;
    "$unavailable":*) verdict=skipped ;;
    137:1)
      if ((SECONDS < deadline)); then verdict=FAILED; else verdict=UNFINISHED; fi
      echo $'\n'"out of time" >> "$log" ;;
    *) verdict=FAILED ;;
  esac
  job=""
  [[ $verdict != FAILED ]] || tail -n 15 "$log"
  [[ $3 != time_per_operation ]] || cat "$work/figures.operations" 2> /dev/null
  record "$1" $verdict $((SECONDS - start)) "$(grep -a . "$log" | tail -n 1)"
}

# A visit that is cut short still gets its report and its archive.
# shellcheck disable=SC2317  # The trap calls it.
interrupted() {
  trap '' INT TERM HUP
  [[ -z $job ]] || { kill -KILL -- "-$job"; wait "$job"; } 2> /dev/null
  record "the rest" UNFINISHED 0 "stopped by a signal"
  finish
}
trap interrupted INT TERM HUP

deadline=$((SECONDS + seconds))
all_parts
[[ -n $table ]] || refuse "--only '$only' matches no part. The end of dev/gpu/parts.sh lists their names."
finish
