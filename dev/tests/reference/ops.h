// The forward operations in float64, written as plainly as possible. Tests take their derivatives by finite
// differences, so no backward formula is shared with the code under test.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/ops.h"

namespace reference {

using Values = std::vector<double>;

inline Values add(Values a, const Values& b) {
  for (size_t i = 0; i < a.size(); ++i) a[i] += b[i];
  return a;
}

// An empty position table is none.
inline Values embedding(const std::vector<int>& tokens, const Values& token_table, const Values& position_table, i64 T,
                        i64 C) {
  Values out;
  for (i64 row = 0; row < std::ssize(tokens); ++row) {
    for (i64 c = 0; c < C; ++c)
      out.push_back(token_table[tokens[row] * C + c] + (position_table.empty() ? 0 : position_table[row % T * C + c]));
  }
  return out;
}

// An empty bias is none.
inline Values layernorm(Values x, const Values& weight, const Values& bias, double epsilon = 1e-5) {
  const i64 C = std::ssize(weight);
  for (double* row = x.data(); row < x.data() + x.size(); row += C) {
    double mean = 0, variance = 0;
    for (i64 c = 0; c < C; ++c) mean += row[c] / C;
    for (i64 c = 0; c < C; ++c) variance += (row[c] - mean) * (row[c] - mean) / C;
    for (i64 c = 0; c < C; ++c)
      row[c] = (row[c] - mean) / std::sqrt(variance + epsilon) * weight[c] + (bias.empty() ? 0 : bias[c]);
  }
  return x;
}

inline Values rmsnorm(Values x, const Values& weight, double epsilon) {
  const i64 C = std::ssize(weight);
  for (double* row = x.data(); row < x.data() + x.size(); row += C) {
    double mean_square = 0;
    for (i64 c = 0; c < C; ++c) mean_square += row[c] * row[c] / C;
    for (i64 c = 0; c < C; ++c) row[c] = row[c] / std::sqrt(mean_square + epsilon) * weight[c];
  }
  return x;
}

// `sums` plus the sum of the rows of `matrix`, which is as wide.
inline Values add_rows(Values sums, const Values& matrix) {
  for (size_t i = 0; i < matrix.size(); ++i) sums[i % sums.size()] += matrix[i];
  return sums;
}

// An empty bias is none.
inline Values linear(const Values& in, const Values& weight, const Values& bias, i64 inputs) {
  const i64 rows = std::ssize(in) / inputs, outputs = std::ssize(weight) / inputs;
  Values out(rows * outputs);
  for (i64 row = 0; row < rows; ++row) {
    for (i64 o = 0; o < outputs; ++o) {
      double sum = bias.empty() ? 0 : bias[o];
      for (i64 i = 0; i < inputs; ++i) sum += in[row * inputs + i] * weight[o * inputs + i];
      out[row * outputs + o] = sum;
    }
  }
  return out;
}

inline Values gelu(Values values) {
  for (double& x : values) x = 0.5 * x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x)));
  return values;
}

// A row of `in` is F gates, then F values.
inline Values swiglu(const Values& in, i64 F) {
  Values out;
  for (const double* row = in.data(); row < in.data() + in.size(); row += 2 * F) {
    for (i64 f = 0; f < F; ++f) out.push_back(row[f] / (1 + std::exp(-row[f])) * row[F + f]);
  }
  return out;
}

// The table that Rotary takes, for the default kind of rotary positions.
inline Values rope_table(i64 T, i64 D, double theta) {
  Values table(T * D);
  for (i64 t = 0; t < T; ++t) {
    for (i64 i = 0; i < D / 2; ++i) {
      const double angle = t * std::pow(theta, -2.0 * i / D);
      table[t * D + i] = std::cos(angle);
      table[t * D + D / 2 + i] = std::sin(angle);
    }
  }
  return table;
}

// With empty weights, the heads are not normalised.
inline Values rotary(Values qkv, const Values& rope_table, const AttentionShape& s, const Values& q_weight = {},
                     const Values& k_weight = {}, double epsilon = 0) {
  for (i64 row = 0; row < s.B * s.T; ++row) {
    const double *cos = &rope_table[row % s.T * s.D], *sin = cos + s.D / 2;
    for (i64 h = 0; h < s.H + s.K; ++h) {
      double* head = &qkv[(row * (s.H + 2 * s.K) + h) * s.D];
      Values x(head, head + s.D);
      if (!q_weight.empty()) x = rmsnorm(x, h < s.H ? q_weight : k_weight, epsilon);
      for (i64 i = 0; i < s.D / 2; ++i) {
        head[i] = x[i] * cos[i] - x[i + s.D / 2] * sin[i];
        head[i + s.D / 2] = x[i + s.D / 2] * cos[i] + x[i] * sin[i];
      }
    }
  }
  return qkv;
}

inline double log_sum_exp(const double* values, i64 count) {
  const double largest = *std::max_element(values, values + count);
  double sum = 0;
  for (i64 i = 0; i < count; ++i) sum += std::exp(values[i] - largest);
  return largest + std::log(sum);
}

inline Values attention(const Values& qkv, const AttentionShape& s, Values* logsumexp = nullptr) {
  const i64 C = s.H * s.D;
  Values out(s.B * s.T * C), scores(s.T);
  for (i64 b = 0; b < s.B; ++b) {
    for (i64 h = 0; h < s.H; ++h) {
      const i64 shared = h / (s.H / s.K), heads[] = {h, s.H + shared, s.H + s.K + shared};  // Of q, k and v.
      const auto part = [&](i64 which, i64 t) { return &qkv[((b * s.T + t) * (s.H + 2 * s.K) + heads[which]) * s.D]; };
      for (i64 t = 0; t < s.T; ++t) {
        for (i64 u = 0; u <= t; ++u) {
          scores[u] = 0;
          for (i64 d = 0; d < s.D; ++d) scores[u] += part(0, t)[d] * part(1, u)[d];
          scores[u] /= std::sqrt(s.D);
        }
        const double log_sum = log_sum_exp(scores.data(), t + 1);
        if (logsumexp) logsumexp->push_back(log_sum);
        for (i64 u = 0; u <= t; ++u) {
          const double weight = std::exp(scores[u] - log_sum);
          for (i64 d = 0; d < s.D; ++d) out[(b * s.T + t) * C + h * s.D + d] += weight * part(2, u)[d];
        }
      }
    }
  }
  return out;
}

// Summed over the rows whose target is not negative.
inline double cross_entropy(const Values& logits, const std::vector<int>& targets, i64 vocab) {
  const i64 stride = std::ssize(logits) / std::ssize(targets);
  double sum = 0;
  for (i64 row = 0; row < std::ssize(targets); ++row) {
    if (targets[row] >= 0) sum += log_sum_exp(&logits[row * stride], vocab) - logits[row * stride + targets[row]];
  }
  return sum;
}

// The derivative of f() with respect to x, which f must read.
template <class Function>
double slope(double& x, const Function& f) {
  constexpr double step = 1e-5;
  const double at = x;
  x = at + step;
  const double above = f();
  x = at - step;
  const double below = f();
  x = at;
  return (above - below) / (2 * step);
}

// The largest error, each taken relative to its own value plus the typical value. NaN counts as infinite.
template <class Actual>
double error(const Actual& actual, const Values& expected) {
  if (actual.size() != expected.size()) return INFINITY;
  double squares = 0, worst = 0;
  for (const double value : expected) squares += value * value;
  const double typical = std::sqrt(squares / std::ssize(expected));
  for (size_t i = 0; i < expected.size(); ++i) {
    if (actual[i] == expected[i]) continue;
    const double relative = std::abs(actual[i] - expected[i]) / (std::abs(expected[i]) + typical);
    worst = std::isnan(relative) ? INFINITY : std::max(worst, relative);
  }
  return worst;
}

}  // namespace reference
