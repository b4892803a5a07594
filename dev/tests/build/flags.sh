# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# Flags that would change the bits, and that the Makefile cannot override. make test-bits builds with those that it can.

configure() { run make_here NO_CUDA=1 "$@" build/config.mk; }

configure CXXFLAGS=--no-such-flag
expect "a flag that the compiler refuses is named" 2 'cannot build with these flags: --no-such-flag'

if [[ $(uname -m) == x86_64 ]]; then
  for flag in -mfpmath=387 -fsingle-precision-constant; do
    configure CXX=g++ CXXFLAGS="-O2 $flag"
    expect "$flag is refused" 2 "change the precision of floats.*-O2 $flag"
  done
  configure CPU_ARCH=-march=x86-64-v3 CXXFLAGS=-mno-fma
  expect "CXXFLAGS cannot turn fusing off" 2 'CXXFLAGS turns off fused' CPU_ARCH
  configure CPU_ARCH=-march=x86-64 CXXFLAGS=-mfma
  expect "CXXFLAGS cannot turn fusing on" 2 'CXXFLAGS turns on fused' CPU_ARCH
  configure CPU_ARCH=-march=x86-64 CXXFLAGS="-march=haswell -O2"
  expect "CPU_ARCH has the last word, and a build that cannot fuse says so" 0 'overrides -march=haswell' 'has no fused multiply-add'
fi

# A second node sees the same folder, but has another processor.
configure CPU_ARCH=
configure CPU_ARCH=
expect "the same processor needs no new build" 0 '!compiler'
mock grep <<< "[[ \${*: -1} == /proc/cpuinfo ]] && echo 'flags : sse2' || exec '$(command -v grep)' \"\$@\""
configure CPU_ARCH=
expect "another processor gets a new build" 0 compiler
