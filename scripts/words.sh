# shellcheck shell=bash
# Sourced by the recipes and check_llmc_losses.sh, which pass their flags on to train_gpt and must know a few of them.

# refuse MESSAGE
refuse() {
  echo "$(basename "$0"): $1" >&2
  exit 2
}

# The comment at the top of the running script is its help.
print_header() { sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"; }

# has_flag FLAG WORD...
has_flag() {
  local word
  for word in "${@:2}"; do [[ $word == "$1" ]] && return 0; done
  return 1
}

# flag_value DEFAULT --LONG -SHORT WORD...: as in train_gpt, the last one counts.
flag_value() {
  local value=$1 long=$2 short=${3:-$2}
  shift 3
  while (($# > 0)); do
    case $1 in
      "$long" | "$short") value=${2:-$value} ;;
      "$long"=*) value=${1#*=} ;;
    esac
    shift
  done
  printf '%s\n' "$value"
}

# as_glob PATH: the glob that matches only this path.
as_glob() { printf '%s\n' "$1" | sed 's/[][*?\\]/\\&/g'; }
