// The vocabulary of the program: every operation that a backend implements, as a struct of named arguments.
// The model is a list of calls such as device.run(Linear{.out = qkv, .in = normed, .weight = w}), and kernels/cpu
// and kernels/cuda each hold one implementation of every struct here.
//
//   B sequences      T positions in a sequence     M = B * T rows, one for each token
//   C width          F width inside the MLP        V vocabulary, padded
//   H query heads    K key and value heads         D width of a head
//
// d_x is the gradient of the loss with respect to x, and has the shape of x. Gradients of parameters are added to,
// because a parameter may be used more than once. Other outputs are overwritten, unless their comment says otherwise.
// A tensor with the default `= {}` may be left out. So may the gradient of any parameter, as it is for a frozen one.
//
// The tensors of a call are all fp32 or all bf16, unless marked. That is only how they are stored: arithmetic is
// always fp32. Every operation is deterministic, so its bits depend on its inputs and their shapes alone.
#pragma once

#include <variant>

#include "kernels/numerics.h"
#include "kernels/tensor.h"

// ---- The model's operations ----

// A sequence may be packed, which means that it holds several conversations that must not see each other. Operations
// then get `positions`, (B, T) int32: each token's place in its own conversation. Without them, token t is at t.
HOST_DEVICE inline int position_of(const Tensor& positions, i64 row, i64 T) {
  return positions.data ? static_cast<const int*>(positions.data)[row] : static_cast<int>(row % T);
}

// out[b, t] = token_table[tokens[b, t]] + position_table[the token's position]
struct Embedding {
  Tensor out;                  // (M, C)
  Tensor tokens;               // (B, T) int32
  Tensor token_table;          // (V, C)
  Tensor position_table = {};  // (T or more, C)
  Tensor positions = {};
};

// A token that occurs many times gets the sum of many rows. Adding them with atomics would leave the order of the
// sum to chance, so the caller supplies `order`, in which the rows of each token are neighbours.
struct EmbeddingBackward {
  Tensor d_token_table;
  Tensor d_position_table = {};
  Tensor d_out, tokens;
  Tensor order;  // (B, T) int32: the row numbers 0..M-1, sorted by their token
  Tensor positions = {};
  Tensor position_order = {};  // With positions: the row numbers, sorted by those
};

constexpr float layernorm_epsilon = 1e-5F;
enum class NormKind { layer_norm, rms_norm };

// The residual addition and the norm that follows it, in one pass over each row:
//   x = in + branch, which is stored in `sum`. Without a branch, x = in.
//   out = (x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias
// That is LayerNorm. RMSNorm is the same formula with the mean taken as 0.
struct Norm {
  Tensor out;          // (M, C)
  Tensor stats;        // (M, 2) fp32: each row's mean and 1 / sqrt(variance + epsilon), kept for backward
  Tensor sum = {};     // (M, C)
  Tensor in;           // (M, C)
  Tensor branch = {};  // (M, C)
  Tensor weight;       // (C)
  Tensor bias = {};    // (C)
  NormKind kind = NormKind::layer_norm;
  float epsilon = layernorm_epsilon;
};

// x also flows past the norm, along the residual stream, so d_x comes in holding the gradient of that path and the
// norm's share is added to it.
//
// A projection that adds into the residual stream has the stream's gradient as its d_out, and the column sums of that
// are the gradient of its bias. This pass reads and writes the stream's gradient anyway, so it can take those sums for
// the projections on both sides of the norm. Like GeluBackward, it sums the values as they are stored, after rounding.
struct NormBackward {
  Tensor d_x, d_weight;
  Tensor d_bias = {};
  Tensor d_out, x, stats, weight;
  Tensor d_later_bias = {};    // (C): gets the column sums of d_x as it comes in
  Tensor d_earlier_bias = {};  // (C): gets the column sums of d_x as it leaves
  bool overwrite = false;      // d_x is taken as 0 and never read. Nothing flows past the model's last norm.
  NormKind kind = NormKind::layer_norm;
};

// out = in * transpose(weight) + bias
struct Linear {
  Tensor out;        // (M, outputs)
  Tensor gelu = {};  // (M, outputs): receives GELU(out), in the same pass where the backend can
  Tensor in;         // (M, inputs)
  Tensor weight;     // (outputs, inputs)
  Tensor bias = {};  // (outputs)
};

// d_in = d_out * weight, d_weight += transpose(d_out) * in, and d_bias += the column sums of d_out.
struct LinearBackward {
  Tensor d_in, d_weight;
  Tensor d_bias = {};
  Tensor d_out, in, weight;
  bool overwrite = false;  // d_weight is written and never read, so it needs no zero fill. d_bias is still added to.
};

// The plain product, from which src/model/lora.cpp builds its adapters: out = scale * a * b, or out += a * b.
// At most one of the factors is read transposed. In bf16, a GPU may round the product before it adds it to `out`.
struct Multiply {
  Columns out, a, b;
  bool transpose_a = false, transpose_b = false;
  bool add = false;
  float scale = 1;  // It must be 1 with `add`.
};

// Widens weights that are held in 4 bits.
struct Dequantize {
  Tensor out;     // (blocks, 64)
  Tensor blocks;  // The bytes of that many nf4::Block.
};

// GPT-2's GELU is x (1 + tanh u) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3).
// That equals x sigmoid(z) with z = 2 u = x (gelu_linear + gelu_cubic x^2), which costs one exp.
constexpr float gelu_linear = 1.5957691216057308F;
constexpr float gelu_cubic = gelu_linear * 0.044715F;

struct Gelu {
  Tensor out, in;  // (M, F)
};

struct GeluBackward {
  Tensor gradient;     // (M, F): d_out before, d_in after
  Tensor in;           // (M, F)
  Tensor d_bias = {};  // (F): gets the column sums of d_in, for the bias of the projection that made `in`
};

// Llama's activation: out = gate * sigmoid(gate) * up. One projection makes both halves of `in`.
struct Swiglu {
  Tensor out;  // (M, F)
  Tensor in;   // (M, 2 F): a row is gate, then up
};

struct SwigluBackward {
  Tensor d_in, d_out, in;
};

// A row of qkv holds H query heads, then K key heads, then K value heads, each D wide. K divides H, and query head h
// reads key and value head h / (H / K). GPT-2 has K = H.
struct AttentionShape {
  i64 B, T, H, D;
  i64 K = H;
  bool packed = false;  // The operation gets `positions`.

  HOST_DEVICE i64 qkv_width() const { return (H + 2 * K) * D; }
};

// Rotary positions. In each query and key head at position t, element i and element i + D / 2 are taken as a point
// (u, v) and turned by an angle a that grows with t: (u cos a - v sin a, v cos a + u sin a). The product of a query and
// a key then depends on their distance, and not on where they are.
//
// Without weights, `out` is the same memory as `in`, and the value heads are not touched.
// With weights (Qwen3), each query and key head first goes through RMSNorm. Backward then needs `in` as it was, so
// `out` is other memory, and the value heads are copied to it.
struct Rotary {
  Tensor out, in;     // (M, qkv_width)
  Tensor rope_table;  // (T or more, D) fp32: row t holds the D / 2 cosines, then the D / 2 sines. D is even.
  AttentionShape shape;
  Tensor q_weight = {}, k_weight = {};  // (D): both or neither
  float epsilon = 0;
  Tensor positions = {};
};

struct RotaryBackward {
  Tensor gradient;  // (M, qkv_width): d_out before, d_in after
  Tensor d_q_weight = {}, d_k_weight = {};
  Tensor in = {};  // Read only with weights.
  Tensor rope_table;
  AttentionShape shape;
  Tensor q_weight = {}, k_weight = {};
  float epsilon = 0;
  Tensor positions = {};
};

// Causal attention: for each head, out = softmax(mask(q * transpose(k) / sqrt(D))) * v.
// The (T, T) probabilities are never stored. Backward computes them again from the scores and `logsumexp`.
// A query at position p sees its own key and the p before it.
struct Attention {
  Tensor out;        // (M, H D)
  Tensor logsumexp;  // (B * H, T) fp32: the log of each softmax's denominator
  Tensor qkv;        // (M, qkv_width)
  AttentionShape shape;
  Tensor positions = {};
};

struct AttentionBackward {
  Tensor d_qkv;
  Tensor d_out, out, logsumexp, qkv;
  AttentionShape shape;
  Tensor positions = {};
};

// Softmax and cross-entropy over the first `vocab` columns, with the backward pass in the same visit. Unless
// gradient_scale is 0, the logits are replaced by their gradient, gradient_scale * (probabilities - one-hot target),
// and their padding columns by 0. A row with a negative target is ignored: it adds no loss, and its gradient is 0.
struct CrossEntropy {
  Tensor logits;   // (rows, V)
  ExactSum* loss;  // Each row's loss is added to it, unless it is null.
  Tensor targets;  // (rows) int32
  i64 vocab;
  float gradient_scale;
};

// ---- The operations of the update ----
//
// These work on flat runs of n parameters, where n is a whole number of chunks.

// The random numbers for stochastic rounding of a run of a unit's elements to bf16. Element i of the run is element
// first + i of the unit, and draws the number of that position, so its rounding does not depend on which rank holds it.
struct Noise {
  Random random;
  i64 first = 0;
};

// sum += parts[0], then sum += parts[1], and so on, where each row of `parts` is one micro-batch's gradient. A bf16 sum
// is rounded after each part, with that micro-batch's noise, so its bits do not depend on how parts are grouped into
// calls.
struct AddGradients {
  Tensor sum;      // (n) fp32 or bf16
  Tensor parts;    // (count, n) fp32 or bf16
  bool from_zero;  // The sum is taken as 0, and never read.
  i64 first_part;  // Which of the step's micro-batches parts[0] is.
  Noise noise;
};

// For the gradient's norm. Each chunk's squares are summed in a fixed order, and the chunks' sums are added to `total`
// without rounding. So the total is the same however the chunks are divided among ranks.
struct SumSquares {
  ExactSum* total;
  Tensor values;
};

// The scalars that decide a step's update. They are integers, so one all-reduce sums them exactly.
struct Totals {
  ExactSum loss;
  ExactSum squares;              // Of the gradient.
  i64 failures;                  // Nonzero if a rank could not read its data.
  i64 targets = 0, ignored = 0;  // All of the step's targets, and those of them that carry no loss.

  // The backward pass divided by the number of all targets, since no rank then knew how many of them count. This
  // factor makes the gradient that of the mean over those that do.
  HOST_DEVICE double recount() const {
    return ignored < targets ? static_cast<double>(targets) / (targets - ignored) : 1;
  }
  HOST_DEVICE double norm() const { return sqrt(squares.value()) * recount(); }

  HOST_DEVICE bool usable() const { return loss.finite() && squares.finite() && failures == 0; }

  // What the gradient is multiplied by to bring its norm down to max_norm (0: no limit).
  // A negative result tells AdamW to leave everything as it is, which it also must if no target counts.
  HOST_DEVICE float clip_scale(float max_norm) const {
    if (!usable() || (ignored > 0 && ignored == targets)) return -1;
    const double length = norm();
    return static_cast<float>(recount() * (max_norm > 0 && length > max_norm ? max_norm / length : 1));
  }
};

// *scale = totals->clip_scale(max_norm), on the device, so that the update need not wait for the host.
struct ClipScale {
  float* scale;
  const Totals* totals;
  float max_norm;
};

// The constants of one step of AdamW, and the update of one parameter, which both backends call.
struct AdamRule {
  static constexpr float epsilon = 1e-8F;
  float rate, decay;                           // The learning rate and the weight decay.
  float mean_gain, variance_gain;              // 1 - beta1 and 1 - beta2
  float mean_correction, variance_correction;  // 1 / (1 - beta^step)

  // Advances the running means of one parameter's gradient and of its square, and returns its new value.
  HOST_DEVICE float apply(float weight, float gradient, float& mean, float& variance, bool decayed) const {
    mean += mean_gain * (gradient - mean);
    variance += variance_gain * (gradient * gradient - variance);
    const float direction = mean * mean_correction / (sqrtf(variance * variance_correction) + epsilon);
    return weight - rate * (direction + (decayed ? decay : 0) * weight);
  }
};

// The whole update in one pass over memory: scale the gradient, advance the moments, and move the weights.
// bf16 is too coarse to register a small update, so `weights` are rounded at random, which is right on average
// (stochastic rounding). The update goes to an fp32 `master` copy if there is one, and otherwise to `weights` directly.
//
// Rounding the master to nearest would not do. A pretrained model's weights are exact in bf16, so none would move
// until its master had gone half way to the next value, and a fine-tune would lag behind its own updates.
struct AdamW {
  Tensor weights;         // (n)
  Tensor master;          // (n) fp32, or none
  Tensor mean, variance;  // (n) fp32
  Tensor gradient;        // (n) fp32 with master weights, otherwise of the weights' type
  const float* scale;     // From ClipScale.
  i64 decayed;            // Weight decay applies to the elements before this one.
  AdamRule rule;
  Noise noise;
};

// Any one operation. A backend visits this variant, so it does not compile until it implements them all.
using Op = std::variant<Embedding, EmbeddingBackward, Norm, NormBackward, Linear, LinearBackward, Multiply, Gelu,
                        GeluBackward, Swiglu, SwigluBackward, Rotary, RotaryBackward, Attention, AttentionBackward,
                        CrossEntropy, AddGradients, SumSquares, ClipScale, AdamW, Dequantize>;

// For traces and benchmarks.
inline const char* name_of(const Op& op) {
  constexpr const char* names[] = {"embedding",
                                   "embedding backward",
                                   "layernorm",
                                   "layernorm backward",
                                   "linear",
                                   "linear backward",
                                   "multiply",
                                   "gelu",
                                   "gelu backward",
                                   "swiglu",
                                   "swiglu backward",
                                   "rotary",
                                   "rotary backward",
                                   "attention",
                                   "attention backward",
                                   "cross-entropy",
                                   "add gradients",
                                   "sum of squares",
                                   "clip scale",
                                   "adamw",
                                   "dequantize"};
  static_assert(sizeof names / sizeof *names == std::variant_size_v<Op>);
  return names[op.index()];
}
