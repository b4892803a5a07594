// Softmax, cross-entropy and its gradient, in one visit to each row of logits:
//
//   odds = exp(logits - max(logits))          subtracting the maximum keeps exp from overflowing
//   loss = log(sum(odds)) + max(logits) - logits[target]
//   d_logits = odds / sum(odds) - one_hot(target)
#include "kernels/cpu/backend.h"

namespace cpu {

// A row has V logits, of which the first `vocab` are real and the rest are padding.
void run(Team& team, const CrossEntropy& op) {
  each_row(team, op.logits, [&]<class T>(T* logits, i64 row) {
    const i64 vocab = op.vocab, target = op.targets.as<int>()[row];
    if (target < 0) {
      if (op.gradient_scale != 0) std::fill_n(logits, op.logits.cols, T{});
      return;
    }

    // The sum is taken a chunk at a time: one running fp32 sum would drop the small terms of a large vocabulary.
    float* odds = scratch(vocab);
    const float largest = reduce(-INFINITY, larger, vocab, [=](i64 v) { return widen(logits[v]); });
    double sum = 0;
    for (i64 first = 0; first < vocab; first += chunk_size) {
      sum += sum_of(std::min(chunk_size, vocab - first),
                    [=](i64 i) { return odds[first + i] = exp_nonpositive(widen(logits[first + i]) - largest); });
    }
    if (op.loss) add_exactly(*op.loss, static_cast<float>(portable::log(sum) + largest - widen(logits[target])));
    if (op.gradient_scale == 0) return;

    const auto scale = static_cast<float>(op.gradient_scale / sum);
    odds[target] = static_cast<float>(odds[target] - sum);
#pragma omp simd
    for (i64 v = 0; v < vocab; ++v) logits[v] = narrow<T>(odds[v] * scale);
    std::fill(logits + vocab, logits + op.logits.cols, T{});
  });
}

}  // namespace cpu
