# shellcheck shell=bash disable=SC2034,SC2154  # It shares its variables with scripts/configure/main.sh.
# The part of scripts/configure/main.sh that finds the CUDA toolkit, NCCL and cuDNN, and picks the GPUs to compile for.

# find_cuda_library NAME HEADER STATEMENT: on the usual paths, or inside the wheels that PyTorch installs.
find_cuda_library() {
  local wheels root library builtins
  if builds "$2" "$3" "${cuda_flags[@]}" "${cuda_libs[@]}" "-l$1"; then
    found=yes cuda_libs+=("-l$1")
    return
  fi
  while IFS= read -r wheels; do
    root=$wheels/$1
    for library in "$root/lib/lib$1".so*; do
      [[ -f $library ]] || continue
      # The wheel's header goes first, since the toolkit may hold one that is too old.
      builds "$2" "$3" -isystem "$root/include" "${cuda_flags[@]}" "$library" "${cuda_libs[@]}" || continue
      cuda_flags=(-isystem "$root/include" "${cuda_flags[@]}")
      # An RPATH, unlike a RUNPATH, also serves the libraries that these load by themselves. A cuDNN wheel compiles
      # its kernels with the NVRTC of a neighbouring wheel, which does not look beside itself for its own builtins.
      cuda_libs+=("$library" "-Wl,--disable-new-dtags,-rpath,$root/lib")
      for builtins in "$wheels"/*/lib/libnvrtc-builtins.so*; do
        [[ $1 != cudnn || ! -f $builtins ]] || cuda_libs+=("-Wl,-rpath,${builtins%/*}")
      done
      found="yes ($root)"
      return
    done
  done < "$build/wheels"
  return 1
}

native_code() { printf ' -gencode arch=compute_%s,code=sm_%s' "$1" "$1"; }
# The driver can compile PTX for any later GPU when the program starts, unless the driver is older than the toolkit.
ptx_code() { printf ' -gencode arch=compute_%s,code=compute_%s' "$1" "$1"; }

# Each architecture adds to nvcc's time, so a machine with cards gets code for those alone.
choose_gpu_code() {
  local known capability all=() cards=() unknown=""
  known=$("$nvcc" --list-gpu-code)
  for capability in 80 90 100 120; do
    if grep -qx "sm_$capability" <<< "$known"; then all+=("sm_$capability") gpu_code_for_all+=$(native_code $capability); fi
  done
  gpu_code_for_all+=$(ptx_code 90)
  if [[ ${CUDA_ARCH:-all} != all ]]; then
    gpu_code=$CUDA_ARCH
    say GPUs "$CUDA_ARCH"
    return
  fi

  for capability in $([[ ${CUDA_ARCH:-} == all ]] || card_capabilities); do
    if ((capability < 80)); then
      say WARNING "A card of compute capability ${capability%?}.${capability: -1} cannot be used: train_gpt needs 8.0 or later."
    elif grep -qx "sm_$capability" <<< "$known"; then
      cards+=("sm_$capability") gpu_code+=$(native_code "$capability")$(ptx_code "$capability")
    else
      unknown=$capability
      say WARNING "This nvcc has no sm_$capability, so that card gets PTX or an older card's code. Install a newer CUDA toolkit."
    fi
  done
  if [[ -n $gpu_code && -z $unknown ]]; then
    say GPUs "${cards[*]}, as in this machine (for other machines too: make CUDA_ARCH=all)"
  else
    gpu_code=$gpu_code_for_all
    say GPUs "${all[*]}, and PTX for later ones"
  fi
}

find_cuda() {
  cuda_flags=() cuda_libs=() cuda_parts=() gpu_code="" gpu_code_for_all="" nvcc=$(nvcc_path)
  local toolkit folder
  wheel_folders > "$scratch/wheels"
  cp "$scratch/wheels" "$build/wheels"
  if is_on "${NO_CUDA:-}" || [[ -z $nvcc ]]; then
    say CUDA "no ($(is_on "${NO_CUDA:-}" && echo NO_CUDA is set || echo nvcc was not found)): this build runs on the CPU only"
    [[ ! -e /dev/nvidiactl ]] || say WARNING "THIS MACHINE HAS AN NVIDIA GPU, AND THIS BUILD WILL NOT USE IT"
    nvcc=""
    return
  fi
  toolkit=$(toolkit_folder "$nvcc")
  if [[ -n $toolkit ]]; then
    cuda_flags+=(-isystem "$toolkit/include")
    for folder in "$toolkit/lib64" "$toolkit/lib"; do
      [[ ! -d $folder ]] || cuda_libs+=("-L$folder" "-Wl,-rpath,$folder")
    done
  fi
  cuda_flags+=(-DWITH_CUDA) cuda_libs+=(-lcublasLt -lcudart -ldl)
  echo '__global__ void kernel() {}' > "$scratch/probe.cu"
  "$nvcc" -std=c++20 -ccbin "${cxx[0]}" -arch=sm_80 -c "$scratch/probe.cu" -o "$scratch/probe.o" >> "$build/configure.log" 2>&1 ||
    fail "$nvcc cannot compile C++20 with ${cxx[0]}: see $build/configure.log." "It takes CUDA 12 or later and a CXX that it supports, or else NO_CUDA=1."
  builds cublasLt.h 'cublasLtGetVersion()' "${cuda_flags[@]}" "${cuda_libs[@]}" ||
    fail "$nvcc is there, but cuBLASLt is not." "Install NVIDIA's package libcublas-dev, or use NO_CUDA=1."
  say CUDA "$("$nvcc" --version | grep -o 'release [0-9.]*') ($nvcc)"
  cuda_parts=(cuda)
  choose_gpu_code

  if ! is_on "${NO_NCCL:-}" && find_cuda_library nccl nccl.h 'ncclGroupStart()'; then
    cuda_flags+=(-DWITH_NCCL) cuda_parts+=(nccl)
  else
    found="no: GPUs will exchange through the host, slowly (NVIDIA's package libnccl-dev, or pip install torch)"
  fi
  say NCCL "$found"
  if ! is_on "${NO_CUDNN:-}" && find_cuda_library cudnn cudnn.h 'static_assert(CUDNN_MAJOR >= 9); cudnnGetVersion()'; then
    cuda_flags+=(-DWITH_CUDNN) cuda_parts+=(cudnn)
  else
    found="no: attention will use our own, slower kernel (NVIDIA's package libcudnn9-dev, or pip install torch)"
  fi
  say cuDNN "$found"
}
