// GELU, in the form x sigmoid(z) that ops.h derives.
#include "kernels/cuda/pack.cuh"

namespace gpu {
namespace {

// Where exp overflows, the quotient is 0, as it should be.
__device__ float gate(float x) { return __fdividef(1, 1 + expf(-x * (gelu_linear + gelu_cubic * x * x))); }

template <class T>
__global__ void gelu_kernel(T* out, const T* in, i64 size) {
  const i64 at = my_pack();
  if (at >= size) return;
  Pack x = load(in + at, size - at);
  for (int i = 0; i < pack_size; ++i) x[i] *= gate(x[i]);
  store(out + at, x, size - at);
}

template <class T>
__global__ void gelu_backward_kernel(T* gradient, const T* in, i64 size) {
  const i64 at = my_pack();
  if (at >= size) return;
  const Pack x = load(in + at, size - at);
  Pack d = load(gradient + at, size - at);
  for (int i = 0; i < pack_size; ++i) {
    const float s = gate(x[i]);
    d[i] *= s + x[i] * s * (1 - s) * (gelu_linear + 3 * gelu_cubic * x[i] * x[i]);
  }
  store(gradient + at, d, size - at);
}

}  // namespace

void run(const Context& context, const Gelu& op) {
  with_type(op.in, [&]<class T>(T) {
    launch(context, gelu_kernel<T>, thread_per_pack(op.in.size()), block_size, op.out.as<T>(), op.in.as<T>(),
           op.in.size());
  });
}

void run(const Context& context, const GeluBackward& op) {
  with_type(op.in, [&]<class T>(T) {
    launch(context, gelu_backward_kernel<T>, thread_per_pack(op.in.size()), block_size, op.gradient.as<T>(),
           op.in.as<T>(), op.in.size());
  });
}

}  // namespace gpu
