#include "src/data/loader.h"

#include <algorithm>
#include <bit>

#include "src/base/hash.h"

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

static i64 window_in_order(i64 sequence, i64 windows, std::optional<u64> seed) {
  const i64 epoch = sequence / windows, index = sequence % windows;
  return seed ? permute(index, windows, Random::of(*seed, Purpose::data_order).at(epoch)) : index;
}

i64 Loader::window_of(i64 sequence) const {
  // The data is cut into equal parts, and each gives the window in its middle.
  if (is_spread()) return (2 * sequence + 1) * windows() / (2 * spread_count_);
  return window_in_order(sequence, windows(), seed_);
}

// Where a sequence lies in the corpus: its first token, or its row.
i64 Loader::start_of(i64 sequence) const {
  const i64 stride = corpus_.row_length() > 0 ? 1 : T_;
  if (!mixture_) return window_of(sequence) * stride;

  // A source's order follows from its name, so it stays the same in another mixture.
  const auto [source, place] = mixture_->draw(sequence);
  std::optional<u64> seed;
  if (seed_) seed = XXH3_64bits_withSeed(source.name.data(), source.name.size(), *seed_);
  return source.first + window_in_order(place, windows_in(source.extent), seed) * stride;
}

// A packed row may be shorter than T + 1. Its padding is token 0 at position 0, so that it sees only itself.
// Only a row of --watch-data can be longer, and it is cut.
static void take_row(Sequences& sequences, i64 start, i64 T, const std::vector<int>& row, bool is_packed) {
  const auto begins = [&](i64 t) { return t == 0 || (is_packed && (row[t] & first_token_bit) != 0); };
  for (i64 t = 0; t < std::min<i64>(T, std::ssize(row) - 1); ++t) {
    const bool counts = (row[t + 1] & counted_bit) != 0 && !begins(t + 1);
    sequences.tokens[start + t] = row[t] & token_bits;
    sequences.targets[start + t] = counts ? row[t + 1] & token_bits : -1;
    sequences.positions[start + t] = begins(t) ? 0 : sequences.positions[start + t - 1] + 1;
  }
}

Sequences Loader::read(i64 micro_batch, bool one_epoch) const {
  Sequences sequences(B_ * T_);
  std::vector<int> window(T_ + 1);
  for (i64 b = 0; b < B_; ++b) {
    const i64 sequence = std::max<i64>(0, micro_batch * B_ + b + shift_);
    if (one_epoch && sequence >= windows()) break;
    if (corpus_.row_length() > 0) {
      take_row(sequences, b * T_, T_, corpus_.read_row(start_of(sequence), vocab_), corpus_.is_packed());
      continue;
    }
    corpus_.read(start_of(sequence), window, vocab_);
    for (i64 t = 0; t < T_; ++t) {
      sequences.tokens[b * T_ + t] = window[t];
      sequences.targets[b * T_ + t] = window[t + 1];
      sequences.positions[b * T_ + t] = static_cast<int>(t);
    }
  }
  return sequences;
}
