#include "src/data/loader.h"

#include <algorithm>
#include <bit>
#include <numeric>

// A random permutation of [0, count) that needs no table. A Feistel network permutes the numbers below
// the next power of four; applying it again until the result is in range keeps it a permutation.
static i64 permute(i64 index, i64 count, Random key) {
  const int half = (static_cast<int>(std::bit_width(static_cast<u64>(count - 1))) + 1) / 2;
  const u64 mask = (u64{1} << half) - 1;
  u64 value = index;
  do {
    u64 left = value >> half, right = value & mask;
    for (int round = 0; round < 8; ++round) {
      left ^= key.at(round).at(right).bits & mask;
      std::swap(left, right);
    }
    value = left << half | right;
  } while (value >= static_cast<u64>(count));
  return static_cast<i64>(value);
}

// A counting sort, which keeps equal tokens in the order of their rows.
static void sort_rows_by_token(int* order, std::span<const int> tokens) {
  std::vector<int> starts(*std::max_element(tokens.begin(), tokens.end()) + 2);
  for (const int token : tokens) ++starts[token + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int row = 0; row < std::ssize(tokens); ++row) order[starts[tokens[row]]++] = row;
}

i64 Loader::window_of(i64 sequence) const {
  const i64 epoch = sequence / windows(), index = sequence % windows();
  return seed_ ? permute(index, windows(), Random::of(*seed_, Purpose::data_order).at(epoch)) : index;
}

i64 Loader::fill(int* batch, i64 micro_batch, bool one_epoch) const {
  int *tokens = batch, *targets = tokens + B_ * T_, *order = targets + B_ * T_;
  const bool has_rows = corpus_.row_length() > 0;
  std::vector<int> window(T_ + 1);
  for (i64 b = 0; b < B_; ++b) {
    const i64 sequence = std::max<i64>(0, micro_batch * B_ + b + shift_);
    corpus_.read(window_of(sequence) * (has_rows ? T_ + 1 : T_), window, vocab_);
    for (i64 t = 0; t < T_; ++t) {
      const bool counts = (!has_rows || window[t + 1] < 0) && (!one_epoch || sequence < windows());
      tokens[b * T_ + t] = window[t] & INT32_MAX;
      targets[b * T_ + t] = counts ? window[t + 1] & INT32_MAX : -1;
    }
  }
  sort_rows_by_token(order, {tokens, targets});
  return std::count(targets, order, -1);
}
