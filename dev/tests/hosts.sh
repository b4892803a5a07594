#!/usr/bin/env bash
# Makes several hosts out of one Linux machine, so that tests can run a job across a network and break that network.
#
#   dev/tests/hosts.sh available                     status 0 if this machine can do it; otherwise says why not
#   dev/tests/hosts.sh up N                          makes host1 ... hostN
#   dev/tests/hosts.sh run host1:3,host2:1 CMD...    runs CMD under mpirun, with that many ranks on each host
#   dev/tests/hosts.sh sent K                        prints the bytes that host K has sent on its link
#   dev/tests/hosts.sh slow K RATE                   lets host K send no more than that, such as 100mbit
#   dev/tests/hosts.sh cut K                         silently drops every packet to and from host K
#   dev/tests/hosts.sh mend K                        undoes that
#   dev/tests/hosts.sh down                          ends whatever still runs on the hosts, and removes them
#
#   HOSTS_ID  names this set of hosts, so that several sets can exist at once (default)
#   HOOKS     a folder. Before host K starts its ranks, it sources $HOOKS/hostK if that exists. What the hook
#             mounts is seen only by that host's ranks, and only in that run.
#   LAUNCH    the launcher, which must be MPICH's (mpirun)
#
# Each host is a network namespace whose one link, eth0, leads to a bridge in a further namespace, the switch.
# Nothing connects these to the machine's own network. mpirun itself runs on host1.
set -euo pipefail

self=$(realpath "$0")
export HOSTS_ID=${HOSTS_ID:-default}
prefix=train_gpt.$HOSTS_ID
switch=$prefix.switch subnet=10.213.0
read -ra launcher <<< "${LAUNCH:-mpirun}"
PATH+=:/usr/sbin:/sbin

refuse() { echo "hosts.sh: $1" >&2; exit 2; }
usage() { sed -n '2,16s/^# \?//p' "$self" >&2; exit 2; }
namespaces() { ip netns list | awk -v ours="$prefix." 'index($1, ours) == 1 { print $1 }'; }
require_host() { grep -qxF "$prefix.$1" <<< "$(namespaces)" || refuse "there is no $1 for HOSTS_ID=$HOSTS_ID. Make it with: dev/tests/hosts.sh up N"; }

available() {
  local output status=0
  (($(id -u) == 0)) || refuse "making hosts takes root."
  command -v ip > /dev/null || refuse "there is no ip command (package iproute2)."
  [[ $("${launcher[0]}" --version 2>&1) == *HYDRA* ]] || refuse "${launcher[0]} is not MPICH's launcher."
  # Root in a container often may not make namespaces, and only trying shows it.
  export HOSTS_ID=trial-$$
  output=$("$self" up 1 2>&1 && HOOKS="" "$self" -x host1 true 2>&1) || status=$?
  "$self" down
  ((status == 0)) || refuse "this machine does not allow namespaces with links between them: ${output%%$'\n'*}"
}

up() {
  local k host
  [[ $1 =~ ^[1-9][0-9]?$ ]] || refuse "up takes a number of hosts from 1 to 99, not '$1'."
  [[ -z $(namespaces) ]] || refuse "the hosts of HOSTS_ID=$HOSTS_ID are up already. Use down first, or another HOSTS_ID."
  ip netns add "$switch"
  trap down EXIT  # Half a network would block the next attempt.
  ip -netns "$switch" link add bridge0 up type bridge
  for ((k = 1; k <= $1; ++k)); do
    host=$prefix.host$k
    ip netns add "$host"
    ip -netns "$host" link add eth0 type veth peer name "port$k" netns "$switch"
    # Without an IPv6 address an idle host sends nothing, so `sent` counts the job alone.
    printf '%s\n' "link set eth0 addrgenmode none" "address add $subnet.$k/24 dev eth0" "link set eth0 up" "link set lo up" |
      ip -netns "$host" -batch -
    ip -netns "$switch" link set "port$k" up master bridge0
  done
  trap - EXIT
}

down() {
  local namespace processes
  for namespace in $(namespaces); do
    # A process may start another between the listing and the signal.
    while mapfile -t processes < <(ip netns pids "$namespace") && ((${#processes[@]} > 0)); do
      kill -KILL "${processes[@]}" 2> /dev/null || true
      sleep 0.05
    done
    ip netns delete "$namespace"
  done
}

# This process becomes mpirun, so a test can signal it by its id.
run() {
  local entry entries
  IFS=, read -ra entries <<< "$1"
  for entry in "${entries[@]}"; do
    [[ $entry =~ ^host[0-9]+(:[1-9][0-9]*)?$ ]] || refuse "'$entry' is not a host and its ranks, such as host1:3."
    require_host "${entry%:*}"
  done
  # Left alone, MPICH's transports would notice that the hosts share a kernel, and bypass the link.
  export UCX_TLS=tcp,self UCX_NET_DEVICES=eth0 FI_PROVIDER=tcp FI_TCP_IFACE=eth0
  exec ip netns exec "$prefix.host1" "${launcher[@]}" -hosts "$1" -localhost "$subnet.1" -launcher ssh -launcher-exec "$self" "${@:2}"
}

# mpirun takes this script for ssh, and calls it as `-x HOST WORD...`. As with ssh, a shell on that host reads the words.
log_in() {
  require_host "$1"
  # shellcheck disable=SC2016  # The inner shell expands these.
  exec ip netns exec "$prefix.$1" unshare --mount --uts bash -ec '
    hostname "$0"
    if [[ -n ${HOOKS:-} && -f $HOOKS/$0 ]]; then source "$HOOKS/$0"; fi
    eval "exec $*"' "$@"
}

[[ $HOSTS_ID =~ ^[A-Za-z0-9_-]+$ ]] || refuse "HOSTS_ID may hold only letters, digits, - and _, not '$HOSTS_ID'."
case ${1:-}:$# in
  available:1) available ;;
  up:2) up "$2" ;;
  down:1) down ;;
  sent:2) require_host "host$2"; ip netns exec "$prefix.host$2" cat /sys/class/net/eth0/statistics/tx_bytes ;;
  slow:3) require_host "host$2"; tc -netns "$prefix.host$2" qdisc replace dev eth0 root tbf rate "$3" burst 256kb latency 50ms ;;
  # The host's own link stays up, so it gets no notice, as when a switch fails further along.
  cut:2) require_host "host$2"; ip -netns "$switch" link set "port$2" nomaster ;;
  mend:2) require_host "host$2"; ip -netns "$switch" link set "port$2" master bridge0 ;;
  run:[12] | -x:[12]) usage ;;
  run:*) run "${@:2}" ;;
  -x:*) log_in "${@:2}" ;;
  *) usage ;;
esac
