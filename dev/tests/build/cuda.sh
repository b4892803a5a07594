# shellcheck shell=bash disable=SC2154  # dev/tests/build/run.sh sets the variables.
# The search for CUDA, with a made-up toolkit, made-up wheels and made-up cards.

# library FILE SOURCE [FLAG...]
library() { mkdir -p "${1%/*}" && c++ -shared -fPIC -x c - -o "$1" -Wl,-soname,"${1##*/}" "${@:3}" <<< "$2"; }
header() { mkdir -p "${1%/*}" && printf '%s\n' "${@:2}" > "$1"; }

export NVCC=$here/bin/nvcc
mock nvcc << 'END'
case $1 in
  --version) echo "release 13.0" ;;
  --list-gpu-code) printf 'sm_%s\n' ${KNOWN:-75 80 86 89 90 100 120} ;;
esac
END
mock nvidia-smi << 'END'
[[ -n ${CARDS:-} ]] || { echo "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."; exit 9; }
printf '%s\n' $CARDS
END
mock python3 <<< "echo '$here/site/nvidia'"
header include/cuda_runtime.h ""
header include/cublasLt.h 'extern "C" int cublasLtGetVersion();'
library lib/libcublasLt.so 'int cublasLtGetVersion() { return 1; }'
library lib/libcudart.so ""
# These two also hide any real headers of this machine.
header include/nccl.h '#error NCCL is not installed.'
header include/cudnn.h '#define CUDNN_MAJOR 8' 'extern "C" int cudnnGetVersion();'
library lib/libcudnn.so 'int cudnnGetVersion() { return 8; }'
mkdir -p kernels/cuda && touch kernels/cuda/one.cu

search() { run make_here build/config.mk; }
# Prints nvcc's command for the kernels, after whatever the search says.
compile() { run make_here V=1 build/kernels/cuda/kernels.o "$@"; }

compile
expect "without NCCL and with cuDNN 8, the build says what it lacks" 0 'NCCL +no' 'cuDNN +no'
expect "without a card, all four architectures are built" 0 code=sm_{80,90,100,120} code=compute_90 -lineinfo
search
expect "nothing is searched for again while nothing changes" 0 '!compiler'

header include/nccl.h 'extern "C" int ncclGroupStart();'
library lib/libnccl.so 'int ncclGroupStart() { return 0; }'
CARDS="9.0 9.0" compile
expect "a machine with cards builds for those alone" 0 code=sm_90 '!sm_80' '!sm_100' '!sm_120'
expect "NCCL in the toolkit is found" 0 'NCCL +yes'

# As in NVIDIA's wheels, cuDNN knows where NVRTC is, but NVRTC asks for its builtins by name alone.
wheels=$here/site/nvidia
library "$wheels/cu13/lib/libnvrtc-builtins.so.0" ""
library "$wheels/cu13/lib/libnvrtc.so.0" $'#include <dlfcn.h>\nint compiles() { return dlopen("libnvrtc-builtins.so.0", RTLD_NOW) != 0; }' -ldl
library "$wheels/cudnn/lib/libcudnn.so.9" 'int compiles(); int cudnnGetVersion() { return compiles(); }' \
  -x none "$wheels/cu13/lib/libnvrtc.so.0" -Wl,--enable-new-dtags,-rpath,"$wheels/cu13/lib"
header "$wheels/cudnn/include/cudnn.h" '#define CUDNN_MAJOR 9' 'extern "C" int cudnnGetVersion();'
CARDS="9.0 9.0" search
expect "a cuDNN wheel that came after the first make is found" 0 "cuDNN +yes \($wheels/cudnn\)"
read -ra found <<< "$(sed -n 's/^CUDA_\(FLAGS\|LIBS\) := //p' build/config.mk | tr '\n' ' ')"
echo $'#include <cudnn.h>\nint main() { return !cudnnGetVersion(); }' > plan.cpp
c++ plan.cpp "${found[@]}" -o plan
run ./plan
expect "the wheel's NVRTC finds its builtins" 0

mock python3 <<< 'echo /nowhere'
CARDS="9.0 9.0" search
expect "leaving the Python environment does not lose the wheel" 0 '!compiler'
header include/nccl.h '#error NCCL was removed.'
CARDS="9.0 9.0" search
expect "a change to the toolkit's NCCL alone is noticed" 0 'NCCL +no' 'cuDNN +yes'

export NO_NCCL=1 NO_CUDNN=1
CARDS="7.5 8.9 12.0" compile
expect "each usable card gets its own code" 0 code=sm_89 code=sm_120 '!sm_75' '!sm_90' 'capability 7.5 cannot be used'
KNOWN="80 90" CARDS=10.0 compile
expect "a card that is newer than nvcc gets PTX, and a warning" 0 code=compute_90 '!code=sm_100' 'nvcc has no sm_100'
CARDS=9.0 compile CUDA_ARCH=all
expect "CUDA_ARCH=all ignores the cards" 0 code=sm_{80,90,100,120}
CARDS=9.0 compile CUDA_ARCH="-gencode 'arch=compute_86,code=[sm_86,compute_86]'"
expect "CUDA_ARCH takes nvcc's flags" 0 '-ccbin .* -gencode .?arch=compute_86,code=\[sm_86,compute_86\]' '!sm_90'
