// In which form cuDNN runs attention's backward pass, and how much scratch memory that takes. This is arithmetic alone,
// so that a machine without CUDA can plan a run for one with it.
//
// Each tile of keys adds a term to dQ, and cuDNN's usual engine adds those with atomics, in any order. The engine that
// gives equal bits on every card stores dS instead, a (T, T) matrix for each head, and takes dQ = dS K afterwards.
// For Llama 8B at 65,536 tokens that would be 275 GB. So a shape that is too large for one such call is cut into parts,
// which use the same scratch one after another. Some cards also have an engine that stores no dS.
#pragma once

#include <algorithm>
#include <string>

#include "kernels/cuda/card.h"
#include "kernels/ops.h"

namespace gpu {

// The shapes that cuDNN's fused attention is made for. A particular version or GPU may still refuse one.
constexpr bool cudnn_supports(const AttentionShape& shape, Type type) {
  return type == Type::bf16 && shape.D % 8 == 0 && shape.D <= 256 && shape.T > 1;
}

// The cases in which cuDNN might build a plan that we could not trust, each with its remedy. NVIDIA's cudnn-frontend
// and TransformerEngine avoid the same ones.
inline std::string known_problem(const AttentionShape& shape, const CardKind& card) {
  const i64 major = card.capability / 10, version = card.cudnn_version;
  if (major == 10 && version < 91800) return "has no deterministic attention for this GPU; install 9.18 or newer";
  if (major == 11) return "has no attention for this GPU that is known to be deterministic; use another GPU";
  if (major == 12 && version < 91801) return "has known faults in attention on this GPU; install 9.18.1 or newer";
  if (version == 91000 || version == 91001) return "has known faults in attention; install 9.10.2 or newer";
  if (version <= 91500 && shape.T % 128 != 0) {
    return "can give NaN gradients unless 128 divides --seq-len; install 9.15.1 or newer, or choose such a length";
  }
  if (shape.packed && shape.T % 128 != 0) return "can give NaN on packed sequences unless 128 divides their length";
  if (major != 9 && shape.D > 128) return "takes head sizes above 128 only on Hopper GPUs; use more --heads";
  return "";
}

enum class BackwardEngine {
  storing,    // It stores dS. Every card has it.
  ordered,    // On Hopper, from cuDNN 9.25 on. The tiles take turns to add to dQ, which NVIDIA says is slower.
  blackwell,  // On compute capability 10. It stores no dS either, and is the fastest there.
};

struct BackwardForm {
  BackwardEngine engine;
  AttentionShape whole;
  AttentionShape part;  // What one call covers. Its sequences and heads divide the whole's.

  constexpr bool is_split() const { return part.B < whole.B || part.H < whole.H; }
  // The query heads that share a key head are its group. They are either all in one call, or each in a different one.
  // In the second case, a part's query heads lie a whole group apart, and cuDNN cannot sum the group's dK and dV.
  constexpr i64 calls_per_group() const { return (whole.H / whole.K) / (part.H / part.K); }
  constexpr bool we_sum_keys() const { return calls_per_group() > 1; }
};

// The size of dS, in bf16 and in whole tiles.
constexpr i64 stored_bytes(const AttentionShape& s) { return 2 * s.B * s.H * round_up(s.T, 128) * round_up(s.T, 128); }

// Larger parts fill the GPU better. So a part is as many whole sequences as fit, or else as many key heads of one
// sequence, each with all of its query heads, or else as many key heads, each with just one of them.
constexpr AttentionShape largest_part(const AttentionShape& s, i64 most_bytes) {
  const i64 heads_that_fit = most_bytes / stored_bytes({1, s.T, 1, s.D}), group = s.H / s.K;
  if (heads_that_fit >= s.H) return {largest_divisor(s.B, heads_that_fit / s.H), s.T, s.H, s.D, s.K, s.packed};
  const i64 queries_per_key = heads_that_fit >= group ? group : 1;
  const i64 key_heads = largest_divisor(s.K, heads_that_fit / queries_per_key);
  return {1, s.T, key_heads * queries_per_key, s.D, key_heads, s.packed};
}

// The form decides the last bits, so it must not depend on the memory that happens to be free.
constexpr BackwardForm backward_form(const AttentionShape& shape, const CardKind& card) {
  const i64 major = card.capability / 10;
  // In older versions, Blackwell's engine takes no mask between packed conversations.
  const bool has_blackwell = major == 10 && (!shape.packed || card.cudnn_version >= 92801);
  if (has_blackwell) return {BackwardEngine::blackwell, shape, shape};

  // The ordered engine is the slower one, so it only replaces parts that have shrunk to a single head.
  const AttentionShape part = largest_part(shape, card.most_stored_bytes);
  const bool has_ordered = major == 9 && card.cudnn_version >= 92500 && !shape.packed;
  const bool is_down_to_one_head = stored_bytes(shape) > card.most_stored_bytes && part.B * part.H == 1;
  if (has_ordered && is_down_to_one_head) return {BackwardEngine::ordered, shape, shape};
  return {BackwardEngine::storing, shape, part};
}

// What cuDNN itself asks for, at the most. A test holds this against the real library.
constexpr i64 library_bytes(const BackwardForm& form) {
  const AttentionShape& s = form.part;
  const i64 rows = s.B * s.H * round_up(s.T, 128);
  i64 bytes = 4 * rows + (1 << 20);
  if (form.engine == BackwardEngine::storing) bytes += stored_bytes(s);
  // With grouped heads it stores dK and dV for every query head, before it sums each group.
  const Type ungrouped = form.engine == BackwardEngine::blackwell ? Type::f32 : Type::bf16;
  if (s.K != s.H) bytes += 2 * rows * s.D * size_of(ungrouped);
  return bytes;
}

// Attention's tensors in the workspace. The forward pass uses only `mask` and `library`.
// With a null base this only counts. What a form does not need is empty.
struct AttentionScratch {
  explicit AttentionScratch(const BackwardForm& form, void* base = nullptr) {
    const auto take = [&](bool needed, Type type, i64 rows, i64 cols) {
      if (!needed) return Tensor{};
      const Tensor tensor{base ? static_cast<std::byte*>(base) + bytes : nullptr, type, rows, cols};
      bytes += round_up(tensor.bytes(), 256);
      return tensor;
    };
    const AttentionShape& s = form.part;
    mask = take(s.packed, Type::bf16, form.whole.B * s.T, s.T);
    delta = take(true, Type::f32, s.B * s.H, s.T);
    logsumexp = take(form.is_split(), Type::f32, s.B * s.H, s.T);
    d_q_sums = take(form.engine == BackwardEngine::ordered, Type::f32, s.B * s.H * s.T, s.D);
    d_kv = take(form.we_sum_keys(), Type::bf16, s.T, 2 * s.K * s.D);
    d_kv_sums = take(form.we_sum_keys(), Type::f32, s.T, 2 * s.K * s.D);
    library = take(true, Type::byte, 1, library_bytes(form));
  }

  Tensor mask;       // For packed sequences: what is added to the scores, to hide the other conversations.
  Tensor delta;      // rowsum(dO O)
  Tensor logsumexp;  // A copy of the part's own.
  Tensor d_q_sums;   // Where the ordered engine adds up dQ.
  Tensor d_kv;       // The part's dK and dV, side by side.
  Tensor d_kv_sums;  // Their sums over each group's heads so far.
  Tensor library;
  i64 bytes = 0;
};

// Without a card to ask, this is the most that any kind of card would take.
inline i64 cudnn_scratch_bytes(const AttentionShape& shape, const CardKind& card) {
  if (card.capability != 0) {
    const bool runs = card.cudnn_version != 0 && known_problem(shape, card).empty();
    return runs ? AttentionScratch(backward_form(shape, card)).bytes : 0;
  }
  i64 most = 0;
  for (const int capability : {80, 90, 100}) {
    const CardKind with_newest_cudnn{capability, INT64_MAX, card.most_stored_bytes};
    most = std::max(most, AttentionScratch(backward_form(shape, with_newest_cudnn)).bytes);
  }
  return most;
}

}  // namespace gpu
