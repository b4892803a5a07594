// Every operation that a backend implements, as a struct of named arguments, outputs first.
//
//   B sequences   T positions   M = B * T rows   C width   H heads   D = C / H   V vocabulary, padded
//
// Tensors are fp32 or bf16, all of one type unless marked; arithmetic is always fp32. d_x is the gradient
// of the loss with respect to x. Gradients of parameters are added to; other outputs are overwritten.
// Every operation is deterministic: its bits depend on its inputs and their shapes alone.
#pragma once

#include <variant>

#include "kernels/numerics.h"
#include "kernels/tensor.h"

// out[b, t] = token_table[tokens[b, t]] + position_table[t]
struct Embedding {
  Tensor out;             // (M, C)
  Tensor tokens;          // (B, T) int32
  Tensor token_table;     // (V, C)
  Tensor position_table;  // (T or more, C)
};

struct EmbeddingBackward {
  Tensor d_token_table, d_position_table;
  Tensor d_out, tokens;
  Tensor order;  // (B, T) int32: the rows 0..M-1 sorted by token, so each token's rows are summed by one thread
};

constexpr float layernorm_epsilon = 1e-5F;

// x = in + branch, kept in `sum`; without a branch, x = in. out = (x - mean) / deviation * weight + bias.
struct LayerNorm {
  Tensor out;           // (M, C)
  Tensor stats;         // (M, 2) fp32: each row's mean and 1 / deviation
  Tensor sum = {};      // (M, C)
  Tensor in;            // (M, C)
  Tensor branch = {};   // (M, C)
  Tensor weight, bias;  // (C)
};

struct LayerNormBackward {
  Tensor d_x;  // Added to: x also flows past the norm, along the residual stream.
  Tensor d_weight, d_bias;
  Tensor d_out, x, stats, weight;
};

// out = in * transpose(weight) + bias
struct Linear {
  Tensor out;        // (M, outputs)
  Tensor gelu = {};  // (M, outputs): receives GELU(out), in the same pass where the backend can
  Tensor in;         // (M, inputs)
  Tensor weight;     // (outputs, inputs)
  Tensor bias = {};  // (outputs)
};

struct LinearBackward {
  Tensor d_in, d_weight;
  Tensor d_bias = {};
  Tensor d_out, in, weight;
};

// GPT-2's GELU is x (1 + tanh u) / 2 with u = sqrt(2 / pi) (x + 0.044715 x^3).
// That equals x sigmoid(z) with z = 2 u = x (gelu_linear + gelu_cubic x^2), which costs one exp.
constexpr float gelu_linear = 1.5957691216057308F;
constexpr float gelu_cubic = gelu_linear * 0.044715F;

struct Gelu {
  Tensor out, in;
};

struct GeluBackward {
  Tensor gradient;  // d_out before, d_in after
  Tensor in;
};

struct AttentionShape {
  i64 B, T, H, D;
};

// Causal attention: for each head, out = softmax(mask(Q transpose(K) / sqrt(D))) V.
struct Attention {
  Tensor out;       // (M, C)
  Tensor log_sums;  // (B * H, T) fp32: the log of each softmax's denominator, from which backward rebuilds it
  Tensor qkv;       // (M, 3 C), a row being (3, H, D)
  AttentionShape shape;
};

struct AttentionBackward {
  Tensor d_qkv;
  Tensor d_out, out, log_sums, qkv;
  AttentionShape shape;
};

// Softmax and cross-entropy over the first `vocab` columns. Unless gradient_scale is 0, the logits are
// replaced by gradient_scale * (probabilities - one-hot target), and their padding columns by 0.
struct CrossEntropy {
  Tensor logits;   // (rows, V)
  ExactSum* loss;  // Each row's loss is added to it, unless it is null.
  Tensor targets;  // (rows) int32
  i64 vocab;
  float gradient_scale;
};

// Random rounding for a run of a unit's elements: element i of a kernel is element first + i of the unit.
struct Noise {
  Random random;
  i64 first = 0;
};

// The operations from here on work on whole chunks.

// sum += parts[0], then sum += parts[1], and so on. A bf16 sum is rounded after each part, with the noise
// of micro-batch first_part + row, so its bits do not depend on how the parts are grouped into calls.
struct AddGradients {
  Tensor sum;    // (n) fp32 or bf16
  Tensor parts;  // (count, n) fp32 or bf16
  bool from_zero;
  i64 first_part;
  Noise noise;
};

// Squares and sums each chunk in a fixed order, and adds the results to `total`.
struct SumSquares {
  ExactSum* total;
  Tensor values;
};

// The scalars of a step. They are integers, so one all-reduce sums them exactly.
struct Totals {
  ExactSum loss;
  ExactSum squares;  // Of the gradient.
  i64 failures;      // Nonzero if a rank could not read its data.
  i64 stops;         // Nonzero if a rank was asked to stop.

  HOST_DEVICE bool usable() const { return loss.finite() && squares.finite() && failures == 0; }

  // What the gradient is multiplied by to bring its norm down to max_norm (0: no limit).
  // A negative result tells AdamW to leave everything as it is.
  HOST_DEVICE float clip_scale(float max_norm) const {
    if (!usable()) return -1;
    const double norm = sqrt(squares.value());
    return max_norm > 0 && norm > max_norm ? static_cast<float>(max_norm / norm) : 1;
  }
};

// *scale = totals->clip_scale(max_norm), on the device, so that the update need not wait for the host.
struct ClipScale {
  float* scale;
  const Totals* totals;
  float max_norm;
};

struct AdamRule {
  static constexpr float epsilon = 1e-8F;
  float rate, decay;
  float mean_gain, variance_gain;              // 1 - beta1 and 1 - beta2
  float mean_correction, variance_correction;  // 1 / (1 - beta^step)

  // Advances one parameter's moments and returns its new value.
  HOST_DEVICE float apply(float weight, float gradient, float& mean, float& variance, bool decayed) const {
    mean += mean_gain * (gradient - mean);
    variance += variance_gain * (gradient * gradient - variance);
    const float direction = mean * mean_correction / (sqrtf(variance * variance_correction) + epsilon);
    return weight - rate * (direction + (decayed ? decay : 0) * weight);
  }
};

// The whole update in one pass: clip, moments, decay, master weights, and the cast to the weights' type.
// Without master weights, `weights` are updated directly, and rounded randomly if they are bf16.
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

using Op =
    std::variant<Embedding, EmbeddingBackward, LayerNorm, LayerNormBackward, Linear, LinearBackward, Gelu, GeluBackward,
                 Attention, AttentionBackward, CrossEntropy, AddGradients, SumSquares, ClipScale, AdamW>;

inline const char* name_of(const Op& op) {
  constexpr const char* names[] = {"embedding",      "embedding backward", "layernorm",     "layernorm backward",
                                   "linear",         "linear backward",    "gelu",          "gelu backward",
                                   "attention",      "attention backward", "cross-entropy", "add gradients",
                                   "sum of squares", "clip scale",         "adamw"};
  static_assert(sizeof names / sizeof *names == std::variant_size_v<Op>);
  return names[op.index()];
}
