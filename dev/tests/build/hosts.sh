# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# dev/tests/hosts.sh, where this machine allows it.

hosts=$sources/dev/tests/hosts.sh
mock other-mpirun <<< 'echo "mpirun (Open MPI) 4.1"'
mock id <<< 'echo 1000'
run "$hosts" available
expect "hosts are not available without root" 2 'takes root'
rm bin/id
if ! "$hosts" available 2> why; then
  echo "skipped the tests of dev/tests/hosts.sh. $(cat why)"
  return 0
fi
LAUNCH=other-mpirun run "$hosts" available
expect "nor without MPICH" 2 "not MPICH's"

export HOSTS_ID=build-test-$$ HOOKS=$here
trap '"$hosts" down; HOSTS_ID=$HOSTS_ID-other "$hosts" down' EXIT
"$hosts" up 2 && HOSTS_ID=$HOSTS_ID-other "$hosts" up 1
mkdir disk && echo "mount -t tmpfs none '$here/disk' && touch '$here/disk/private'" > host2
# shellcheck disable=SC2016
run timeout -s KILL 20 "$hosts" run host1:2,host2:1 sh -c 'echo "$(uname -n) sees [$(ls disk)]"'
expect "each host has its own name, ranks and mounts" 0 'host1 sees \[\].*host1 sees \[\]' 'host2 sees \[private\]'
run "$hosts" sent 2
expect "the job crossed the link" 0 '^[1-9][0-9]{2,}$'
run "$hosts" run host1,elsewhere true
expect "no other host can be named" 2 "'elsewhere' is not a host"

"$hosts" cut 2
run timeout -s KILL 1 "$hosts" run host1,host2 echo arrived
expect "nothing crosses a cut link" 137 '!arrived.*arrived'
"$hosts" mend 2
run timeout -s KILL 20 "$hosts" run host1,host2 echo arrived
expect "a mended link works" 0 'arrived.*arrived'

# shellcheck disable=SC2016
"$hosts" run host2 sh -c 'echo $$ > rank; exec sleep 60' < /dev/null > /dev/null 2>&1 &
disown
while [[ ! -s rank ]] && kill -0 $!; do sleep 0.1; done
run readlink "/proc/$(cat rank)/ns/net"
expect "a rank is running" 0 net
"$hosts" down
run readlink "/proc/$(cat rank)/ns/net"
expect "down ends what still runs" 1
HOSTS_ID=$HOSTS_ID-other run "$hosts" sent 1
expect "and leaves another set of hosts alone" 0
