#include "src/model/batch.h"

#include <algorithm>
#include <numeric>

namespace {

constexpr i64 gpu_tile = 128;

// A counting sort, which keeps equal keys in the order of their rows.
void sort_rows(const Tensor& order, const Tensor& by) {
  const int* keys = by.as<int>();
  std::vector<int> starts(*std::max_element(keys, keys + by.size()) + 2);
  for (i64 row = 0; row < by.size(); ++row) ++starts[keys[row] + 1];
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (int row = 0; row < by.size(); ++row) order.as<int>()[starts[keys[row]]++] = row;
}

// 128, 256, 384, 512, 768, 1024, 1536 and so on, and then the longest.
std::vector<i64> gpu_pass_lengths(const TrainingConfig& config) {
  std::vector<i64> lengths;
  for (i64 power = gpu_tile; config.data.has_rows && power < config.longest_pass(); power *= 2) {
    lengths.push_back(power);
    if (const i64 between = power * 3 / 2; power > gpu_tile && between < config.longest_pass())
      lengths.push_back(between);
  }
  lengths.push_back(config.longest_pass());
  return lengths;
}

// Attention is causal, so the tokens after the last target that counts change no loss. The pass ends there.
i64 needed_length(const Sequences& sequences, i64 seq_len) {
  i64 T = 1;
  for (i64 i = 0; i < std::ssize(sequences.targets); ++i) {
    if (sequences.targets[i] >= 0) T = std::max(T, i % seq_len + 1);
  }
  return T;
}

// For the same reason, a row's first conversation needs no mask. Only its tokens have their own place as their
// position.
bool needs_mask(const Sequences& sequences, i64 seq_len) {
  for (i64 i = 0; i < std::ssize(sequences.targets); ++i) {
    if (sequences.targets[i] >= 0 && sequences.positions[i] != i % seq_len) return true;
  }
  return false;
}

BatchShape trimmed_shape(const Sequences& sequences, const TrainingConfig& config) {
  const DataConfig& data = config.data;
  // Even with nothing to count, one row goes through the head, since that is what overwrites the head's gradient.
  i64 head_rows = std::max<i64>(std::ssize(sequences.targets) - sequences.ignored(), 1);
  if (config.device.is_gpu()) head_rows = round_up(head_rows, gpu_tile);
  // A mask slows cuDNN down. The CPU's attention skips what is masked, so it always takes the positions.
  const PassKind pass = config.device.is_gpu() ? gpu_pass_kind(sequences, config)
                                               : PassKind{needed_length(sequences, data.seq_len), data.packed};
  const i64 B = data.micro_batch;
  return {
      .B = B, .T = pass.T, .head_rows = std::min(head_rows, B * pass.T), .packed = data.packed, .masked = pass.masked};
}

// Copies (B, seq_len) values to a (B, T) array. A sequence is cut, or filled up with `padding`.
void copy_sequences(int* to, const std::vector<int>& from, const BatchShape& shape, int padding) {
  const i64 seq_len = std::ssize(from) / shape.B;
  std::fill_n(to, shape.B * shape.T, padding);
  for (i64 b = 0; b < shape.B; ++b) std::copy_n(&from[b * seq_len], std::min(seq_len, shape.T), to + b * shape.T);
}

// Lists the rows that have a target. Places that are left over repeat row 0, without a target.
void choose_head_rows(const Batch& batch, const std::vector<int>& targets) {
  const auto count = static_cast<int>(batch.head_rows.size());
  std::fill_n(batch.head_rows.as<int>(), count, 0);
  std::fill_n(batch.targets.as<int>(), count, -1);
  std::fill_n(batch.head_places.as<int>(), targets.size(), count);
  int place = 0;
  for (int row = 0; row < std::ssize(targets); ++row) {
    if (targets[row] < 0) continue;
    batch.head_rows.as<int>()[place] = row;
    batch.targets.as<int>()[place] = targets[row];
    batch.head_places.as<int>()[row] = place;
    ++place;
  }
}

}  // namespace

Batch::Batch(const Tensor& all, const BatchShape& shape) : masked(shape.masked) {
  const auto array = [&](i64 index) { return all.view(index * shape.B * shape.T, shape.B, shape.T); };
  tokens = array(0);
  targets = array(1).slice(0, shape.head_rows);
  order = array(2);
  if (shape.packed) {
    positions = array(3);
    position_order = array(4);
  }
  if (shape.head_rows < tokens.size()) {
    head_rows = array(5).slice(0, shape.head_rows);
    head_places = array(6);
  }
}

i64 Batch::most_integers(const TrainingConfig& config) {
  return (config.data.has_rows ? 7 : 3) * config.data.micro_batch * config.longest_pass();
}

BatchShape lay_out_batch(int* memory, const Sequences& sequences, const TrainingConfig& config) {
  const DataConfig& data = config.data;
  const BatchShape shape =
      data.has_rows ? trimmed_shape(sequences, config) : BatchShape{data.micro_batch, data.seq_len};
  const Batch batch({memory, Type::int32}, shape);
  copy_sequences(batch.tokens.as<int>(), sequences.tokens, shape, 0);
  sort_rows(batch.order, batch.tokens);
  if (batch.positions) {
    copy_sequences(batch.positions.as<int>(), sequences.positions, shape, 0);
    sort_rows(batch.position_order, batch.positions);
  }
  if (batch.head_rows) {
    std::vector<int> targets(batch.tokens.size());
    copy_sequences(targets.data(), sequences.targets, shape, -1);
    choose_head_rows(batch, targets);
  } else {
    copy_sequences(batch.targets.as<int>(), sequences.targets, shape, -1);
  }
  return shape;
}

PassKind gpu_pass_kind(const Sequences& sequences, const TrainingConfig& config) {
  const std::vector<i64> lengths = gpu_pass_lengths(config);
  return {.T = *std::ranges::lower_bound(lengths, needed_length(sequences, config.data.seq_len)),
          .masked = needs_mask(sequences, config.data.seq_len)};
}

std::set<PassKind> gpu_pass_kinds(const TrainingConfig& config) {
  const DataConfig& data = config.data;
  std::set<PassKind> kinds;
  // What is known of the rows does not hold for a plan that tries a shorter --seq-len.
  const auto fits = [&](const PassKind& kind) { return kind.T <= config.longest_pass(); };
  if (!data.row_kinds || !std::ranges::all_of(*data.row_kinds, fits)) {
    for (const i64 T : gpu_pass_lengths(config)) {
      kinds.insert({T, false});
      if (data.packed) kinds.insert({T, true});
    }
    return kinds;
  }
  if (data.micro_batch == 1) return *data.row_kinds;

  // Rows that share a pass give it the greatest of their lengths, and a mask if any of them needs one.
  for (const PassKind& one : *data.row_kinds) {
    for (const PassKind& other : *data.row_kinds) kinds.insert({std::max(one.T, other.T), one.masked || other.masked});
  }
  return kinds;
}
