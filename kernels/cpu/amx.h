// AMX is the matrix unit of Intel's Xeons from Sapphire Rapids on. It only makes bf16 faster, and changes no bit, so a
// first reading can skip it.
#pragma once

#include "kernels/cpu/gemm.h"

// Its instructions are written as assembly, which needs no compiler flag. So any build for x86 with FMA has them.
#if defined(__x86_64__) && defined(__linux__) && (defined(__AVX512F__) || defined(__FMA__))
#define WITH_AMX

namespace cpu {

// Its gemm() ends the process unless Linux has granted the tiles, as best_multiplier sees to.
const Multiplier<bf16>& amx_multiplier();

}  // namespace cpu
#endif
