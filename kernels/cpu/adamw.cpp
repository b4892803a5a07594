// The AdamW update. Its arithmetic is AdamRule::apply in ops.h; this file walks the tensors, reading and writing each
// once. A task is one chunk. A rank's slice is made of whole chunks, so an element meets the same instructions however
// many ranks there are, and is never in a loop's scalar remainder on one and in a vector on another.
#include "kernels/cpu/backend.h"

namespace cpu {

// Exact is the type in which updates accumulate, and the gradient's too: fp32, unless bf16 weights have no master copy.
void run(Team& team, const AdamW& op) {
  if (*op.scale < 0) return;  // The step went wrong, and the weights must stay as they are.
  each_row(team, chunks_of(op.gradient), [&]<class Exact>(const Exact* gradient, i64 chunk) {
    const i64 first = chunk * chunk_size;
    Exact* exact = (op.master ? op.master : op.weights).as<Exact>() + first;
    float *mean = op.mean.as<float>() + first, *variance = op.variance.as<float>() + first;

    // Local copies, so that the compiler need not fear that the loop's stores change them.
    const AdamRule rule = op.rule;
    const Noise noise = op.noise;
    const float scale = *op.scale;
    const bool decayed = first < op.decayed;
#pragma omp simd
    for (i64 i = 0; i < chunk_size; ++i) {
      const float updated = rule.apply(widen(exact[i]), widen(gradient[i]) * scale, mean[i], variance[i], decayed);
      exact[i] = narrow_randomly<Exact>(updated, noise.random.at(noise.first + first + i));
    }
    if (!op.master) return;
    bf16* weights = op.weights.as<bf16>() + first;
#pragma omp simd
    for (i64 i = 0; i < chunk_size; ++i)
      weights[i] = narrow_randomly<bf16>(widen(exact[i]), noise.random.at(noise.first + first + i));
  });
}

}  // namespace cpu
