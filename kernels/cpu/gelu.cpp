// GELU, in the form x sigmoid(z) that ops.h derives.
#include "kernels/cpu/backend.h"

namespace cpu {
namespace {

constexpr i64 elements_per_task = 16384;

inline float gate(float x) {
  const float z = x * (gelu_linear + gelu_cubic * x * x);
  const float e = exp_nonpositive(-std::fabs(z));
  return (z < 0 ? e : 1) / (1 + e);
}

}  // namespace

void run(Team& team, const Gelu& op) {
  with_type(op.in, [&]<class T>(T) {
    team.split(op.in.size(), elements_per_task, [&](i64 first, i64 count) {
      const T* in = op.in.as<T>() + first;
      T* out = op.out.as<T>() + first;
#pragma omp simd
      for (i64 i = 0; i < count; ++i) out[i] = narrow<T>(widen(in[i]) * gate(widen(in[i])));
    });
  });
}

void run(Team& team, const GeluBackward& op) {
  with_type(op.in, [&]<class T>(T) {
    team.split(op.in.size(), elements_per_task, [&](i64 first, i64 count) {
      const T* in = op.in.as<T>() + first;
      T* gradient = op.gradient.as<T>() + first;
#pragma omp simd
      for (i64 i = 0; i < count; ++i) {
        const float x = widen(in[i]), s = gate(x);
        gradient[i] = narrow<T>(widen(gradient[i]) * (s + x * s * (1 - s) * (gelu_linear + 3 * gelu_cubic * x * x)));
      }
    });
  });
}

}  // namespace cpu
